"""transformers fetches no kernel, which would be code from the Hub."""

import importlib.util

import pytest
from cards import needs_cuda_build, run

pytestmark = [needs_cuda_build, pytest.mark.skipif(not importlib.util.find_spec("kernels"), reason="needs kernels")]

MOVING_EACH_TO_THE_CARD = """
import json, os, pathlib, transformers
from lockstep.nets.classifiers import build_classifier, find_architecture
from lockstep.nets.user_code import copy_of
from lockstep.tasks.grounding.refclip import open_detector

def saved(model, name):
    model.save_pretrained(name)
    file = pathlib.Path(name, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attn_implementation": "kernels-community/flash-attn3"}))
    return name

config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28)
dinov2 = saved(transformers.Dinov2Model(config), "dinov2")
backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
config = transformers.DetrConfig(backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1)
detr = saved(transformers.DetrForObjectDetection(config), "detr")
callers = transformers.Dinov2Model.from_pretrained(dinov2, attn_implementation="sdpa")

def refuse(*_, **__):
    raise SystemExit("A kernel was asked for.")

transformers.modeling_utils.kernelize = refuse
for network in (build_classifier(find_architecture(dinov2), 2, True), open_detector(detr, 32)[0], copy_of(callers)):
    network.cuda().train().eval()
assert "USE_HUB_KERNELS" not in os.environ
"""


def test_no_model_asks_for_one_even_if_its_config_does():
    run("--version", prelude=MOVING_EACH_TO_THE_CARD, env={"HF_HUB_OFFLINE": "1"}).ok()

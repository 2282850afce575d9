"""Folders in transformers' format, against transformers' own processors and models."""

import copy
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
import yaml
from jobs import assert_same_run, run, signal_at
from PIL import Image

import lockstep
from lockstep.config.commands import EmbedSettings, InferenceSettings
from lockstep.config.settings import TrainSettings
from lockstep.data.decode import read_picture
from lockstep.data.preprocessing import Preprocessing
from lockstep.nets.classifiers import build_classifier, find_architecture
from lockstep.nets.library_view import LibraryView, read_weights, write_weights
from lockstep.support.errors import UsageError
from lockstep.support.sizes import Size
from lockstep.tasks.images.network import configure_architecture
from lockstep.tasks.images.setup import create_task
from lockstep.tasks.registry import open_model

SMALL = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
CROP = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}
STATISTICS = {"image_mean": [0.3, 0.4, 0.5], "image_std": [0.2, 0.25, 0.3]}


def made(kind):
    """The model, its processor, and a function that gives what a new head should be given."""
    if kind == "dinov2":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**VISION))

        def joined(pixels):
            tokens = model(pixels).last_hidden_state
            return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

        return model, transformers.BitImageProcessor(**CROP, **STATISTICS), joined
    if kind == "vit":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION, num_labels=5))
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **STATISTICS)
        return model, processor, lambda pixels: model.vit(pixels).last_hidden_state[:, 0]
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=5)
        model = transformers.ResNetForImageClassification(config)
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875, **STATISTICS)
        return model, processor, lambda pixels: model.resnet(pixels).pooler_output.flatten(1)
    model = transformers.CLIPModel(transformers.CLIPConfig(vision_config=VISION, text_config=SMALL | {"vocab_size": 9}))
    processor = transformers.CLIPImageProcessor(**CROP, **STATISTICS)
    return model, processor, lambda pixels: model.vision_model(pixels).pooler_output


def saved(kind, folder):
    torch.manual_seed(0)
    model, processor, features_of = made(kind)
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor, features_of


@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet", "clip"])
def test_the_pixels_and_features_are_the_librarys_own(kind, tmp_path):
    _, processor, features_of = saved(kind, tmp_path)
    blotches = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8))
    photo = blotches.resize((96, 72), Image.Resampling.BICUBIC)
    expected = processor(photo, return_tensors="pt")["pixel_values"]
    architecture = find_architecture(str(tmp_path))
    preprocessing = Preprocessing.from_timm(architecture.data_config)
    pixels = preprocessing.crop(read_picture(lambda _: np.asarray(photo), 0))
    assert (preprocessing.normalize(torch.from_numpy(pixels[None].copy())) - expected).abs().mean() < 0.01

    network = build_classifier(architecture, 3, pretrained=True).eval()
    with torch.no_grad():
        assert torch.allclose(network(expected), network.get_classifier()(features_of(expected)), atol=1e-5)
        assert network(torch.zeros(1, 3, 48, 24)).shape == (1, 3)


@pytest.mark.parametrize("kind", ["dinov2", "vit", "clip"])
@pytest.mark.parametrize("size", [(48, 24), (16, 16)])
def test_positions_are_resampled_as_the_library_does_with_no_bicubic_backward_pass(kind, size, tmp_path):
    saved(kind, tmp_path)
    network = build_classifier(find_architecture(str(tmp_path)), 3, pretrained=True).double()
    theirs = copy.deepcopy(network)
    for module in theirs.modules():
        vars(module).pop("interpolate_pos_encoding", None)
    pixels = torch.randn(2, 3, *size, dtype=torch.float64)
    found = []
    for each in (network, theirs):
        (positions,) = [value for name, value in each.named_parameters() if "position_embedding" in name]
        with torch.profiler.profile() as profile:
            (logits := each(pixels)).sum().backward()
        is_bicubic = any(event.name == "UpsampleBicubic2DBackward0" for event in profile.events())
        assert is_bicubic == (each is theirs)
        found.append((logits, positions.grad))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)


def test_a_published_head_is_kept(tmp_path):
    model, _, _ = saved("vit", tmp_path)
    architecture = find_architecture(str(tmp_path))
    network = build_classifier(architecture, architecture.num_classes, pretrained=True, whole=True).eval()
    pixels = torch.randn(2, 3, 32, 32)
    assert torch.allclose(network(pixels), model(pixels).logits, atol=1e-6)


def classifier_saved(kind, folder, has_own_head=False):
    """Its classes are those of `photos` in another order, and one more."""
    labels = {"id2label": dict(enumerate(["red", "grey", "blue", "green"]))}
    torch.manual_seed(0)
    if kind == "ViT":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION, **labels))
    else:
        config = getattr(transformers, f"{kind}Config")(vision_config=VISION, text_config=SMALL, **labels)
        model = getattr(transformers, f"{kind}ForImageClassification")(config)
    if has_own_head:
        model.classifier = torch.nn.Sequential(model.classifier)
    model.save_pretrained(folder)
    transformers.CLIPImageProcessor(**CROP, **STATISTICS).save_pretrained(folder)
    return model.eval(), {"model": str(folder), "pretrained": True}


def network_to_train(photos, **settings):
    asked = TrainSettings(data=str(photos), cache="off", max_samples=6, **settings)
    return create_task(asked, on_gpu=False, resuming=False).network.eval()


@pytest.mark.parametrize("kind", ["Siglip", "CLIP"])
def test_a_classifier_on_a_tower_keeps_its_head_to_score_and_to_train(kind, photos, tmp_path):
    model, named = classifier_saved(kind, tmp_path)
    pixels = torch.randn(2, 3, 32, 32)
    expected = model(pixel_values=pixels).logits
    assert torch.allclose(open_model(InferenceSettings(**named), None).model.network(pixels), expected, atol=1e-5)
    assert torch.allclose(network_to_train(photos, **named)(pixels), expected[:, [2, 3, 0]], atol=1e-5)

    def pooling(**stored):
        fitted = configure_architecture(architecture, TrainSettings(**stored), Size(32, 32), resuming=True)
        return fitted.arguments.get("global_pool")

    architecture = find_architecture(str(tmp_path))
    assert (pooling(), pooling(gp="avg")) == (None, "avg")  # a resumed run keeps the one that it stored


@pytest.mark.parametrize("kind", ["ViT", "CLIP"])
def test_a_head_that_cannot_be_loaded_is_never_a_random_one(kind, photos, tmp_path):
    _, named = classifier_saved(kind, tmp_path, has_own_head=True)
    for use in (
        lambda: open_model(InferenceSettings(**named), None),
        lambda: network_to_train(photos, **named),
        lambda: network_to_train(photos, model="test_resnet", kd_model_name=(str(tmp_path),)),
    ):
        with pytest.raises(UsageError, match=r"cannot use the head .* --head-fit"):
            use()
    assert network_to_train(photos, **named, head_fit=True) and open_model(EmbedSettings(**named), None)


def test_it_trains_with_layer_decay_resumes_and_ships_without_its_source(photos, tmp_path):
    saved("dinov2", tmp_path / "source")
    flags = ["train.py", "--config", "finetune-best", "--model", tmp_path / "source", "--data", photos]
    flags += ["--epochs", "2", "--threads", "1", "--no-report", "--resume", "auto", "--output"]
    offline = {"env": {"HF_HUB_OFFLINE": "1"}}
    run(*flags, tmp_path / "whole", **offline).ok()
    assert run(*flags, tmp_path / "parts", prelude=signal_at(4), **offline).code == 143
    run(*flags, tmp_path / "parts", **offline).ok()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert yaml.safe_load((tmp_path / "whole/config.yaml").read_text())["layer_decay"] < 1
    assert json.loads((tmp_path / "whole/best/config.json").read_text())["format_version"] == 4

    shutil.rmtree(tmp_path / "source")
    run("export", "--checkpoint", tmp_path / "whole", "--end-to-end", **offline).ok()
    photo = photos / "val/green/1.png"
    session = onnxruntime.InferenceSession(tmp_path / "whole/model.onnx")
    (said,) = lockstep.load(tmp_path / "whole").predict([photo])
    found = session.run(None, {"image": np.asarray(Image.open(photo))})[0][0]
    assert found == pytest.approx([share for _, share in sorted(said.top_k)], abs=0.02)

    file = tmp_path / "whole/last/model.safetensors"
    renamed = {name.replace("layer.", "layers."): value for name, value in read_weights(file).items()}
    write_weights(file, renamed, LibraryView("model."))
    with pytest.raises(UsageError, match=f"transformers=={transformers.__version__}"):
        lockstep.load(tmp_path / "whole/last")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "gpt2"}, "neither an image classifier nor"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "mine.Model"}}, "which Lockstep does not run"),
    ],
)
def test_a_folder_that_is_no_image_model_gets_a_true_message(config, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UsageError, match=words):
        find_architecture(str(tmp_path))


def test_weights_that_leave_a_part_of_the_body_random_are_refused(tmp_path):
    saved("dinov2", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    deeper = {key: value for key, value in config.items() if key not in ("out_features", "out_indices", "stage_names")}
    (tmp_path / "config.json").write_text(json.dumps(deeper | {"num_hidden_layers": 4}))
    with pytest.raises(UsageError, match="would be random"):
        build_classifier(find_architecture(str(tmp_path)), 3, pretrained=True)

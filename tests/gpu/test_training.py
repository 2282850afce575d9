"""Every command through its CUDA branches."""

import functools
import json
import tarfile

import numpy as np
import pytest
import torch
import yaml
from cards import HAS_BF16, HAS_CARD, NO_WAITS, needs_bf16, needs_card, needs_cuda_build, run
from jobs import USUAL_VIEWS, assert_same_run, records, signal_at, weights
from jobs import run as run_plainly
from safetensors.torch import load_file

pytestmark = needs_cuda_build
AUGMENTED = {
    "bf16": "--mixup 1 --cutmix 1 --color-jitter 0.4 --hue 0.1 --reprob 0.5 --recount 2 --class-weights balanced",
    "fp16": "--ricap 0.3 --reprob 0.5 --remode rand --cutout 8 --dual-cutout 0.1 --grad-accum-steps 2",
    "no": "--opt sgd --mixup 1 --reprob 0.5 --remode const --bce-loss",
}


def train_whole_and_in_parts(flags, folder, stop_at, **options):
    """Returns the output of the unbroken run, which is in `folder / "whole"`."""
    flags = [*flags, "--deterministic", "--resume", "auto", "--output"]
    prelude = options.pop("prelude", "")
    whole = run(*flags, folder / "whole", prelude=prelude, **options).ok()
    stopped = run(*flags, folder / "parts", prelude=prelude + signal_at(stop_at), **options)
    assert stopped.code == 143, stopped.text
    assert f"at step {stop_at} of" in run(*flags, folder / "parts", prelude=prelude, **options).ok().out
    assert_same_run(folder / "whole", folder / "parts")
    assert "warning" not in whole.text.lower(), whole.text
    return whole.out


@pytest.mark.parametrize(
    ("precision", "graphs"), [pytest.param("bf16", True, marks=needs_bf16), ("fp16", True), ("no", False)]
)
def test_a_classifier_resumes_exactly_and_never_waits(quick, photos, tmp_path, precision, graphs):
    flags = [*quick, *AUGMENTED[precision].split(), "--model-ema", "--clip-grad", "1", "--workers", "1"]
    flags += ["--cuda-graphs"] if graphs else []
    out = train_whole_and_in_parts([*flags, "--mixed-precision", precision], tmp_path, stop_at=5, prelude=NO_WAITS)
    assert (torch.cuda.get_device_name() if HAS_CARD else "Stand-in GPU") in out
    assert f"precision  {precision.replace('no', 'tf32' if HAS_BF16 else 'fp32')}" in out
    assert ("with CUDA graphs" in out) == graphs

    last = tmp_path / "whole/last"
    run("evaluate.py", "--checkpoint", last, "--data", photos, "--workers", "1", "--json", tmp_path / "j").ok()
    logged = json.loads((last / "config.json").read_text())["scores"]
    assert json.loads((tmp_path / "j").read_text())["loss"] == pytest.approx(logged["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("multilabel", "--bce-pos-weight balanced --cutmix 1 --cuda-graphs"),
        ("multilabel", "--loss asl --bce-pos-weight 2 --sampler balanced"),
        ("regression", "--loss huber --mixup 1 --cuda-graphs"),
    ],
)
def test_tags_and_numbers_resume_exactly_and_never_wait(on_patches, patches, tmp_path, task, flags):
    flags = [*on_patches(task), *flags.split(), "--mixed-precision", "fp16", "--group-column", "patient"]
    train_whole_and_in_parts(flags, tmp_path, stop_at=6, prelude=NO_WAITS)
    models = [tmp_path / "whole/last", tmp_path / "parts/last"]  # twice the same, as an ensemble
    run("evaluate.py", "--checkpoint", *models, "--data", patches / "train.csv", "--json", tmp_path / "j").ok()
    logged = json.loads((models[0] / "config.json").read_text())["scores"]
    assert json.loads((tmp_path / "j").read_text())["loss"] == pytest.approx(logged["loss"], rel=1e-4)


def test_a_fitted_head_and_a_teacher_resume_exactly_and_never_wait(quick, body, trained, photos, tmp_path):
    flags = [*quick, "--model", body, "--pretrained", "--kd-model-name", trained, "--mixed-precision", "fp16"]
    flags += ["--unlabelled", photos / "train/red", "--cuda-graphs"]
    assert "Fitted the head" in train_whole_and_in_parts(flags, tmp_path, stop_at=6, prelude=NO_WAITS)
    model = ["--checkpoint", tmp_path / "whole", photos / "val/red"]
    run("predict", *model, "--unknown", "--explain", tmp_path / "heat").ok()
    assert len(list((tmp_path / "heat").iterdir())) == 33


def test_timms_features_resume_exactly_and_never_wait_and_a_dry_run_gives_the_cards_memory(quick, tmp_path):
    flags = "--aug-splits 2 --jsd-loss --split-bn --resplit --reprob 0.5 --color-jitter 0.4 --color-jitter-prob 0.5"
    flags += " --clip-grad 0.02 --clip-mode agc --mixed-precision fp16"
    train_whole_and_in_parts([*quick, *flags.split()], tmp_path, stop_at=5, prelude=NO_WAITS)
    assert "GB of each GPU" in run(*quick, "--dry-run").ok().out


def test_a_card_predicts_and_exports_as_a_cpu_does(quick, photos, tmp_path):
    def predicted(name, runner, *flags, **options):
        output = ["--output", tmp_path / name, *flags]
        runner("predict", "--checkpoint", tmp_path / "run", photos / "val/red", *output, **options).ok()
        rows = map(json.loads, (tmp_path / name).read_text().splitlines())
        return [row["probability"] for row in rows]

    run(*quick, "--output", tmp_path / "run").ok()
    on_cpu = predicted("cpu.jsonl", run_plainly, env={"ACCELERATE_USE_CPU": "true"})
    assert predicted("card.jsonl", run) == pytest.approx(on_cpu, abs=1e-4)
    for precision in ("bf16", "fp16") if HAS_BF16 else ("fp16",):
        assert predicted(f"{precision}.jsonl", run, "--mixed-precision", precision) == pytest.approx(on_cpu, abs=0.03)
    api = f"import lockstep; print(lockstep.load({str(tmp_path / 'run')!r}).predict({str(photos / 'val/red')!r})[0])"
    assert f"probability={on_cpu[0]:.6f}"[:16] in run("--version", prelude=api).ok().out
    pytest.importorskip("onnxscript")
    assert "its logits are within" in run("export", "--checkpoint", tmp_path / "run").ok().out


@pytest.mark.parametrize(
    ("precision", "graphs"), [pytest.param("bf16", "--no-cuda-graphs", marks=needs_bf16), ("fp16", "--cuda-graphs")]
)
def test_grounding_resumes_exactly_and_never_waits(grounding, scenes, tmp_path, precision, graphs):
    flags = [*grounding, "--mixed-precision", precision, "--workers", "1", "--max-samples", "96", "--mask-same-image"]
    # With no cache to fill, which takes a wait.
    train_whole_and_in_parts([*flags, graphs, "--detector-cache-gb", "0"], tmp_path, stop_at=4, prelude=NO_WAITS)
    saved = weights(tmp_path / "whole", "checkpoints/step-00000006")
    assert len([name for name in saved if ".gru." in name]) == 4

    model = ["--checkpoint", tmp_path / "whole/last", *grounding[grounding.index("--model-code") :][:2]]
    data = ["--data", scenes / "refs.json", "--max-samples", "96"]
    run("evaluate.py", *model, *data, "--json", tmp_path / "j").ok()
    logged = json.loads((tmp_path / "whole/last/config.json").read_text())["scores"]
    assert json.loads((tmp_path / "j").read_text())["acc_iou50"] == logged["acc_iou50"]
    found = run("predict", *model, scenes / "val-0.png", "--text", "the red disc").ok()
    entries = json.loads((scenes / "refs.json").read_text())["val"]
    assert json.loads(found.out)["bbox"] in [entry["bbox"] for entry in entries if entry["file_name"] == "val-0.png"]


def test_two_processes_resume_exactly_with_graphs_and_without(quick, tmp_path):
    flags = [*quick, "--model-ema", "--workers", "0", "--grad-accum-steps", "2"]
    assert "with CUDA graphs" in train_whole_and_in_parts([*flags, "--cuda-graphs"], tmp_path, stop_at=5, processes=2)
    assert "CUDA graphs" not in run(*flags, "--deterministic", "--output", tmp_path / "plain", processes=2).ok().out
    assert_same_run(tmp_path / "whole", tmp_path / "plain")


def test_adahessian_resumes_exactly_on_attention(photos, tmp_path):
    flags = "--model test_vit --img-size 32 --epochs 1 --batch-size 24 --opt adahessian --workers 0 --no-report"
    flags = ["train.py", *flags.split(), "--data", photos]
    train_whole_and_in_parts(flags, tmp_path, stop_at=2)


@pytest.mark.parametrize("size", ["--img-size 42", "--input-size 3 28 56"])
def test_a_transformers_model_trains_its_positions_resumes_exactly_and_never_waits(photos, tmp_path, size):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=518)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dinov2")
    transformers.BitImageProcessor(size={"shortest_edge": 256}).save_pretrained(tmp_path / "dinov2")
    flags = f"--config finetune-best --lr 1e-4 --epochs 1 --batch-size 24 --workers 0 --no-report {size} {USUAL_VIEWS}"
    flags = ["train.py", *flags.split(), "--mixed-precision", "fp16", "--model", tmp_path / "dinov2", "--data", photos]
    train_whole_and_in_parts(flags, tmp_path, stop_at=2, prelude=NO_WAITS)
    published = load_file(tmp_path / "dinov2/model.safetensors")["embeddings.position_embeddings"]
    assert not torch.equal(weights(tmp_path / "whole")["dinov2.embeddings.position_embeddings"], published)
    run("predict", "--checkpoint", tmp_path / "whole", photos / "val/red").ok()


def test_a_card_embeds_and_reviews_labels_as_a_cpu_does(body, photos, tmp_path):
    on_cpu = functools.partial(run_plainly, env={"ACCELERATE_USE_CPU": "true"})
    for name, runner in (("cpu", on_cpu), ("card", run)):
        flags = ["--model", body, "--cache-dir", tmp_path / name]
        runner("embed", photos / "val", *flags, "--output", tmp_path / f"{name}.npy").ok()
        runner("check", "--data", photos, *flags, "--labels", "--json", tmp_path / f"{name}.json").ok()
    ours, theirs = (np.load(tmp_path / f"{name}.npy") for name in ("card", "cpu"))
    assert np.allclose(ours, theirs, atol=1e-3)
    ours, theirs = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("card", "cpu"))
    assert ours == theirs


def test_the_main_command_trains_on_cifar_10(shared, tmp_path):
    with tarfile.open(shared / "data/cifar10.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    # bf16 convolutions are slow on a CPU, so the stand-in gets a few updates.
    length = ["--epochs", "5"] if HAS_CARD else ["--epochs", "1", "--max-samples", "40", "--batch-size", "8"]
    flags = ["--model", "efficientnet_b0", "--data", tmp_path / "cifar10", *length, "--output", tmp_path / "run"]
    result = run("train.py", *flags, "--no-report", prelude=NO_WAITS).ok()
    assert "warning" not in result.text.lower(), result.text
    settings = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (settings["cuda_graphs"], settings["img_size"]) == (False, 32)
    assert (settings["mixed_precision"] == "bf16") == HAS_BF16
    if HAS_CARD:
        assert records(tmp_path / "run", "val")[-1]["top1"] > 30


@needs_card
def test_a_compiled_run_resumes_exactly_and_saves_plain_names(quick, photos, tmp_path):
    flags = [*quick, "--model", "test_resnet", "--compile", "--cuda-graphs", "--class-weights", "balanced"]
    assert "with CUDA graphs" in train_whole_and_in_parts(flags, tmp_path, stop_at=5, prelude=NO_WAITS)
    run("evaluate.py", "--checkpoint", tmp_path / "whole", "--data", photos).ok()
    assert b"_orig_mod" not in (tmp_path / "whole/checkpoints/step-00000008/model.safetensors").read_bytes()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_synchronized_norms_match_one_process(quick, tmp_path):
    flags = [*quick, "--drop", "0", "--drop-path", "0", "--sync-bn", "--mixed-precision", "no", "--opt", "sgd"]
    run(*flags, "--output", tmp_path / "a").ok()
    run(*flags, "--output", tmp_path / "b", processes=2).ok()
    assert records(tmp_path / "b")[0]["loss"] == pytest.approx(records(tmp_path / "a")[0]["loss"], rel=1e-2)

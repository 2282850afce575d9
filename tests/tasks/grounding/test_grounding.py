import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import ROOT, assert_same_run, records, run, signal_at, weights
from PIL import Image
from torchvision.ops import box_iou

import lockstep
from lockstep.support.errors import UsageError
from lockstep.tasks.grounding.data import Annotations, Vocabulary, read_word_vectors
from lockstep.tasks.grounding.evaluation import overlap
from lockstep.tasks.grounding.refclip import TextEncoder, contrastive_loss, open_detector
from lockstep.tasks.grounding.yolo import Letterbox

CODE = ["--model-code", ROOT / "tests/scenes.py"]


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "reference/refclip-expected.json").read_text())


@pytest.fixture(scope="module")
def yolo_file(expected, fill, tmp_path_factory):
    path = tmp_path_factory.mktemp("yolo") / "yolov3_coco.pth"
    torch.save(fill.filled_state_dict(expected["shapes"], expected["gain"]), path)
    return path


def test_the_detector_gives_the_expected_outputs(expected, fill, yolo_file):
    detector, _ = open_detector(str(yolo_file), 96)
    maps, boxes = detector.train()(fill.noise("input", expected["input"]))  # it must ignore train()
    for stride, values in expected["features_first_8_channels_at_cell_1_1"].items():
        torch.testing.assert_close(maps[int(stride)][0, :8, 1, 1], torch.tensor(values), atol=1e-4, rtol=0)
    wanted = torch.tensor(expected["stride_32_boxes_cell_anchor_cx_cy_w_h_objectness"])
    torch.testing.assert_close(boxes[0], wanted, atol=0.01, rtol=0)


def test_the_loss_gives_the_expected_value(expected, fill):
    case = expected["contrastive_loss"]
    loss = contrastive_loss(fill.noise("anchors", case["anchors"]), fill.noise("text", case["text"])[:, 0])
    assert float(loss) == pytest.approx(case["value"], abs=1e-5)


def test_masking_leaves_out_the_same_photo():
    candidates, phrases = torch.zeros(3, 2, 4), torch.zeros(3, 4)  # every logit equal: the loss counts them
    assert float(contrastive_loss(candidates, phrases)) == pytest.approx(math.log(5))
    assert float(contrastive_loss(candidates, phrases, torch.tensor([7, 7, 1]))) == pytest.approx(
        math.log(3 * 3 * 5) / 3
    )


@given(st.integers(1, 3000), st.integers(1, 3000), st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_boxes_survive_letterboxing(width, height, shares):
    letterbox, whole = Letterbox(width, height, 416), torch.tensor([0.0, 0, width, height])
    box = torch.tensor(shares) * torch.tensor([width, height] * 2)
    torch.testing.assert_close(letterbox.to_photo(letterbox.to_square(box.double())), box.double())
    ys, xs = np.nonzero(letterbox.apply(np.zeros((height, width, 3), np.uint8))[..., 0] != 127)
    assert letterbox.to_square(whole).tolist() == pytest.approx(
        [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1e-3
    )


def test_overlap_is_torchvisions():
    corners = torch.rand(2, 50, 2, 2, generator=torch.Generator().manual_seed(0)).sort(2).values.flatten(2)
    torch.testing.assert_close(overlap(*corners), box_iou(*corners).diagonal())


def test_tokens_and_padding():
    vocabulary = Vocabulary.of(["Man's hat (left)", "red/blue T-shirt"], 3)
    assert vocabulary.words == ["PAD", "UNK", "CLS", "blue", "hat", "left", "mans", "red", "shirt", "t"]
    tokens = torch.from_numpy(vocabulary.encode(["HAT?", "red zebra t-shirt"]))
    assert tokens.tolist() == [[4, 0, 0], [7, 1, 9]]
    encoder = TextEncoder(10, 8, 16, 2).eval()
    torch.testing.assert_close(encoder(tokens)[:1], encoder(tokens[:1, :1]))


def test_word_vectors(tmp_path):
    (tmp_path / "v.txt").write_text("3 2\n, 9 9\nat name@domain.com 8 8\nat 1 2\nPAD 7 7\nat 5 5\ndog -3e-1 4 \r\n")
    vectors, lacking = read_word_vectors(tmp_path / "v.txt", Vocabulary.of(["at dog yak"], 5).words)
    assert (vectors.tolist(), lacking) == ([[0, 0]] * 3 + [[1, 2], [pytest.approx(-0.3), 4], [0, 0]], ["yak"])
    (tmp_path / "v.txt").write_text("at 1 2\ndog 3")
    with pytest.raises(UsageError, match="line 2"):
        read_word_vectors(tmp_path / "v.txt", ["dog"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"iid": 6}, "COCO_train2014_000000000006.jpg"),
        ({"refs": ["?!"]}, "empty phrase"),
        ({"refs": "dog"}, "refs"),
        ({"bbox": [1, 2]}, "bbox"),
        ({"iid": "5"}, "iid"),
    ],
)
def test_a_bad_entry_is_named_by_split_and_position(tmp_path, change, words):
    (tmp_path / "5.jpg").touch()
    good = {"iid": 5, "bbox": [1, 2, 3, 4], "refs": ["dog"]}
    (tmp_path / "r.json").write_text(json.dumps({"a": [good], "b": [good, good | change]}))
    annotations = Annotations(tmp_path / "r.json", None)
    assert annotations.read("a+a", "--split", True).boxes.tolist() == [[1, 2, 4, 6]] * 2
    with pytest.raises(UsageError, match=rf"b\[1\].*{words}"):
        annotations.read("a+b", "--split", True)


def test_it_learns_from_phrases_alone(grounded):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    last = records(grounded, "val")[-1]
    assert last["acc_iou50"] >= 85
    assert (last["random_iou50"], last["confident_iou50"], last["oracle_iou50"]) == (25, 25, 100)
    assert "val/boxes" in EventAccumulator(str(grounded / "tensorboard")).Reload().Tags()["images"]


def test_neither_training_boxes_nor_the_cache_change_the_weights(grounding, scenes, tmp_path):
    content = json.loads((scenes / "refs.json").read_text())
    for entry in content["train"]:
        del entry["bbox"]
    (tmp_path / "boxless.json").write_text(json.dumps(content))
    run(*grounding, "--output", tmp_path / "a", "--cache-dir", tmp_path / "whole").ok()
    run(*grounding, "--output", tmp_path / "b", "--data", tmp_path / "boxless.json", "--image-root", scenes).ok()
    run(*grounding, "--output", tmp_path / "c", "--cache-dir", tmp_path / "part", "--detector-cache-gb", "1e-6").ok()
    cached = sorted(tmp_path.glob("whole/detections/*/*"))
    assert (len(cached), len(list(tmp_path.glob("part/detections/*/*")))) == (145, 10)
    cached[0].write_bytes(cached[0].read_bytes()[:-20] + bytes(20))
    count = f"""
from lockstep.tasks.grounding.refclip import GroundingModel as M
detect = M.detect
M.detect = lambda *args: (open({str(tmp_path / "calls")!r}, "a").write("x"), detect(*args))[1]
"""
    run(*grounding, "--output", tmp_path / "d", "--cache-dir", tmp_path / "whole", prelude=count).ok()
    assert (tmp_path / "calls").read_text() == "xx"  # once to measure its outputs, and once for the damaged file
    for other in "bcd":
        assert_same_run(tmp_path / "a", tmp_path / other)


def test_negatives_are_gathered_and_two_processes_resume_exactly(grounding, tmp_path):
    flags = [*grounding, "--mask-same-image", "--resume", "auto", "--output"]
    run(*flags, tmp_path / "a", processes=2).ok()
    assert run(*flags, tmp_path / "b", processes=2, prelude=signal_at(20)).code == 143
    run(*flags, tmp_path / "b", processes=2).ok()
    assert_same_run(tmp_path / "a", tmp_path / "b")
    plain = [
        "--attention-layers",
        "0",
        "--opt",
        "sgd",
        "--lr",
        "0.05",
        "--epochs",
        "1",
        "--clip-grad",
        "1e9",
    ]  # no dropout
    run(*flags, tmp_path / "one", *plain).ok()
    run(*flags, tmp_path / "two", *plain, processes=2).ok()
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-4, rtol=0)


def test_evaluate_is_exact_for_each_split(grounded, scenes, tmp_path):
    flags = ["evaluate.py", "--checkpoint", grounded, "--data", scenes / "refs.json", "--split", "val", "testA", *CODE]
    run(*flags, "--val-batch-size", "7", "--json", tmp_path / "j", processes=2).ok()
    found = json.loads((tmp_path / "j").read_text())
    assert found["acc_iou50"] == json.loads((grounded / "best/config.json").read_text())["scores"]["acc_iou50"]
    assert {split: scores["samples"] for split, scores in found["splits"].items()} == {"val": 100, "testA": 20}


def test_predict_and_pseudo_labels(grounded, scenes, tmp_path):
    predict, truth = ["predict", "--checkpoint", grounded, *CODE], json.loads((scenes / "refs.json").read_text())
    run(*predict, scenes / "refs.json", "--output", tmp_path / "pseudo.json").ok()
    pseudo = json.loads((tmp_path / "pseudo.json").read_text())
    assert [len(pseudo[split]) for split in truth] == [960, 100, 20]
    right = [entry for entry, true in zip(pseudo["val"], truth["val"], strict=True) if entry == true]
    assert len(right) >= 85
    photo, phrase, box = scenes / right[0]["file_name"], right[0]["refs"][0], right[0]["bbox"]
    assert json.loads(run(*predict, photo, "--text", phrase, "--draw", tmp_path / "d.png").ok().out)["bbox"] == box
    assert Image.open(tmp_path / "d.png").getpixel((box[0], box[1] + box[3])) == (232, 89, 12)
    assert lockstep.load(grounded, model_code=CODE[1]).predict(photo, phrase) == [box]
    run(*predict, photo).refused("--text")
    run("export", "--checkpoint", grounded, *CODE).refused("only classifiers")


def test_a_detector_without_weights_is_refused(grounding, tmp_path):
    run(*grounding, "--detector", "yolov3_coco.pth").refused("without weights")
    torch.save({"module_list.0.conv.weight": torch.zeros(32, 3, 3, 3)}, tmp_path / "partial.pth")
    run(*grounding, "--detector", tmp_path / "partial.pth").refused("no weights for module_list.0.batch_norm")


def evaluated(folder, data, tmp_path):
    flags = ["--max-samples", "4", "--cache-dir", tmp_path / "empty", "--json", tmp_path / "j"]
    run("evaluate.py", "--checkpoint", folder, "--data", data, *flags).ok()
    found, logged = (
        json.loads((tmp_path / "j").read_text()),
        json.loads((folder / "best/config.json").read_text())["scores"],
    )
    assert {name: found[name] for name in logged} == logged


def test_the_papers_recipe_trains_around_a_frozen_detector(yolo_file, scenes, tmp_path):
    (tmp_path / "glove.txt").write_text(
        "".join(f"{word} {' '.join(['0.5'] * 300)}\n" for word in ("the", "red", "disc"))
    )
    flags = [
        "--data",
        scenes / "refs.json",
        "--image-root",
        scenes,
        "--detector",
        yolo_file,
        "--word-vectors",
        tmp_path / "glove.txt",
    ]
    shrunk = ["--img-size", "160", "--batch-size", "2", "--max-samples", "4", "--epochs", "1", "--no-report"]
    run("train.py", "--config", "refclip-refcoco", *flags, *shrunk, "--output", tmp_path / "run").ok()
    best, original = weights(tmp_path / "run", "best"), torch.load(yolo_file)
    frozen = {key.removeprefix("detector."): value for key, value in best.items() if key.startswith("detector.")}
    assert len(frozen) > 400 and all(torch.equal(value, original[key]) for key, value in frozen.items())
    assert best["text.embedding.weight"].unique().tolist() == [0, 0.5]
    assert not any("detector" in key for key in weights(tmp_path / "run", "checkpoints/step-00000002"))
    evaluated(tmp_path / "run", scenes / "refs.json", tmp_path)


def test_detr_by_name_and_its_best_needs_no_hub(scenes, tmp_path):
    shrunk = ["--img-size", "64", "--batch-size", "2", "--max-samples", "4", "--epochs", "1", "--no-report"]
    run(
        "train.py", "--config", "refclip-detr", "--data", scenes / "refs.json", *shrunk, "--output", tmp_path / "run"
    ).ok()
    evaluated(tmp_path / "run", scenes / "refs.json", tmp_path)


def test_detr_candidates_are_those_of_its_own_processor(imagenet):
    from transformers import AutoImageProcessor

    photo = Image.open(sorted((imagenet / "images").iterdir())[1]).convert("RGB")
    detector, _ = open_detector("facebook/detr-resnet-50", 300)
    processor = AutoImageProcessor.from_pretrained(
        "facebook/detr-resnet-50", size={"shortest_edge": 300, "longest_edge": 500}
    )
    output = detector.model(**processor(photo, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(output, 0.0, [photo.size[::-1]])
    ours = detector.detect(np.asarray(photo), 17)
    assert ours["features"].shape == (17, 256)
    torch.testing.assert_close(ours["boxes"][0], theirs["boxes"][theirs["scores"].argmax()], atol=1.5, rtol=0)

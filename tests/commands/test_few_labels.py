"""`pick`, and unlabelled images with no teacher."""

import json
from pathlib import Path

import numpy as np
import pytest
from jobs import records, run
from patches import read_csv, write_csv
from PIL import Image
from sklearn.datasets import make_moons

from lockstep.tasks.images.objectives.propagation import build_graph, propagate
from lockstep.tasks.images.use.picking import choose_typical

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "white": (220, 220, 220)}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """24, 18, 12 and 6 images."""
    folder = tmp_path_factory.mktemp("pool")
    generator = np.random.default_rng(0)
    for place, (name, colour) in enumerate(COLOURS.items()):
        for index in range(24 - 6 * place):
            pixels = colour + generator.integers(-8, 8, 3) + generator.integers(-20, 20, (32, 32, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{name}-{index}.png")
    return folder


def colour_of(path):
    return Path(path).name.partition("-")[0]


def test_the_picks_are_the_centres_of_the_largest_clusters_with_no_label():
    centres = np.array([[0, 0], [50, 0], [0, 50]])
    clusters = [centre + np.linspace(-1, 1, size)[:, None] for centre, size in zip(centres, (5, 9, 7), strict=True)]
    points = np.concatenate(clusters)
    assert choose_typical(points, np.zeros(21, bool), 3, 0).tolist() == [9, 17, 2]
    assert choose_typical(points, np.arange(21) == 5, 2, 0).tolist() == [17, 2]
    assert len(set(choose_typical(np.zeros((6, 2)), np.arange(6) == 0, 5, 0)) - {0}) == 5


def test_labels_spread_along_a_shape_that_the_nearest_label_would_cut():
    points, truth = make_moons(400, noise=0.04, random_state=0)
    lifted = np.column_stack([points, np.full(400, 20)])
    features = np.concatenate([lifted, -lifted])  # so that centring leaves the plane's distances as angles
    rows = np.array(
        [np.flatnonzero(truth == own)[np.argsort(points[truth == own, 0])[20::40]] for own in (0, 1)]
    ).ravel()
    graph = build_graph(features)[:400, :400]
    shares = propagate(graph, rows, truth[rows], 3)
    assert np.mean(shares.argmax(1) == truth) > 0.98
    assert shares.sum(1) == pytest.approx(1, abs=1e-5) and not shares[:, 2].any()


def test_picks_once_filled_in_train_a_model_and_the_next_picks_are_of_what_it_lacks(body, pool, tmp_path):
    flags = ["pick", "--data", pool, "--output", tmp_path / "picks.csv"]
    run(*flags, "--model", body, "--count", "4").ok()
    picks = read_csv(tmp_path / "picks.csv")
    assert [colour_of(row["image"]) for row in picks] == list(COLOURS) and {row["label"] for row in picks} == {""}
    assert (tmp_path / "picks.html").read_text().count("<figure") == 4
    run(*flags, "--model", body, "--count", "61").refused("only 60 different images")

    filled = [[row["image"], colour_of(row["image"])] for row in picks[:3]]
    filled += [[str(pool / f"{name}-{index}.png"), name] for name in list(COLOURS)[:3] for index in (0, 1)]
    filled = list(map(list, dict(filled).items()))
    write_csv(tmp_path / "picks.csv", [["image", "label"], *filled, [picks[3]["image"], ""]])
    run(*flags, "--model", body, "--count", "4").refused("may hold your labels")
    train = ["train.py", "--config", "probe", "--model", body, "--data", tmp_path / "picks.csv", "--no-report"]
    out = run(*train, "--unlabelled", pool, "--output", tmp_path / "run").ok().out
    assert f"and of {60 - len(filled)} unlabelled ones" in out
    assert records(tmp_path / "run", "val")[-1]["samples"] == len(filled)

    run("pick", "--data", pool, "--checkpoint", tmp_path / "run", "--count", "8", "--output", tmp_path / "2.csv").ok()
    second = [row["image"] for row in read_csv(tmp_path / "2.csv")]
    assert "white" in map(colour_of, second) and not set(second) & set(dict(filled))

    whole = write_csv(tmp_path / "all.csv", [["image", "label"], *([own, "red"] for own in pool.glob("red*"))])
    run("evaluate", "--checkpoint", tmp_path / "run", "--data", whole, "--json", tmp_path / "j.json").ok()
    assert json.loads((tmp_path / "j.json").read_text())["train_overlap"] == 24


def test_images_with_no_files_of_their_own_are_written_out(body, pool, tmp_path):
    pixels = np.stack([np.asarray(Image.open(file)) for file in sorted(pool.iterdir())])
    np.savez(tmp_path / "set.npz", images=pixels, labels=np.arange(60) % 2)
    run("pick", "--data", tmp_path / "set.npz", "--model", body, "--count", "3", "--output", tmp_path / "p.csv").ok()
    picked = [np.asarray(Image.open(row["image"])) for row in read_csv(tmp_path / "p.csv")]
    assert len(picked) == 3 and all((pixels == own).all((1, 2, 3)).any() for own in picked)


def test_validation_images_among_the_unlabelled_are_left_out_and_a_run_with_no_head_fit_refuses_them(
    body, quick, photos, tmp_path
):
    flags = ["--config", "probe", "--model", body, "--data", photos, "--no-report", "--output", tmp_path / "probe"]
    out = run("train.py", *flags, "--unlabelled", photos / "val").ok().out
    assert "101 unlabelled images" in out and "unlabelled ones" not in out
    run(*quick, "--unlabelled", photos / "val", "--output", tmp_path / "plain").refused("--config probe")

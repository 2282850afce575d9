"""Writes half-finished folders with a release's code, and what that code makes of them: `write.py COMMIT NAME KIND...`.

Run it once for a new release, in an empty folder whose path may be published, and copy NAME here. Never write a stored
folder again: it stands for what users have on their disks.
"""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STORED = Path(__file__).resolve().parent
TINY = "--model preact_resnet20 --model-kwargs blocks=1 base_width=4 --img-size 8 --batch-size 9 --epochs 4"
TINY += " --keep-checkpoints 1 --mixed-precision no --threads 1 --workers 0 --no-report"
# The command, and the run in it that is stopped at its first checkpoint.
KINDS = {
    "run": ("train --data images/plain.csv --val-fraction 0.25", "."),
    "run-on-is-valid": ("train --data images/is_valid.csv --val-fraction 0.25", "."),
    "run-on-tags": ("train --data images/plain.csv --val-fraction 0.25 --task multilabel", "."),
    "folds": ("train --data images/plain.csv --folds 2", "fold-1"),
    "sweep": ("sweep --data images/plain.csv --val-fraction 0.25 --trials 2 --search lr=0.001,0.01", "trial-1"),
}


def start(tree, *words):
    environment = os.environ | {"PYTHONPATH": f"{tree}/src", "LOCKSTEP_CACHE": f"{tree}/cache"}
    environment["ONEDNN_MAX_CPU_ISA"] = "SSE41"  # some releases corrupt the heap with so narrow a network
    return subprocess.Popen([sys.executable, "-m", "lockstep", *map(str, words)], env=environment)


def evaluate(tree, run, data):
    outputs = ["--json", "scores.json", "--predictions", "rows.csv"]
    assert start(tree, "evaluate", "--checkpoint", run, "--data", data, *outputs).wait() == 0
    scores = json.loads(Path("scores.json").read_text())
    with open("rows.csv") as file:
        held = sorted(Path(row["path"]).name for row in csv.DictReader(file))
    os.remove("scores.json")
    os.remove("rows.csv")
    return {"loss": scores["loss"], "held_out": held}


def write(tree, kind, folder):
    command, stopped = KINDS[kind]
    words = [*command.split(), *TINY.split(), "--output", folder]
    job = start(tree, *words)
    while not list((folder / stopped).glob("checkpoints/step-????????")):
        assert job.poll() is None
        time.sleep(0.001)
    job.send_signal(signal.SIGTERM)
    job.wait()
    facts = {"run": stopped, "half": evaluate(tree, folder / stopped / "last", words[2])}
    half = shutil.copytree(folder, "half")
    assert start(tree, *words, *([] if kind == "sweep" else ["--resume", "auto"])).wait() == 0
    facts["whole"] = evaluate(tree, folder / stopped / "last", words[2])
    shutil.rmtree(folder)
    Path(half).rename(folder)
    return facts


def main(commit, name, *kinds):
    shutil.copytree(STORED / "images", "images", dirs_exist_ok=True)
    with tempfile.TemporaryDirectory() as tree:
        archive = subprocess.run(["git", "archive", commit], cwd=STORED.parents[1], stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
        facts = {kind: write(tree, kind, Path(name, kind)) for kind in kinds}
    Path(name, "expected.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

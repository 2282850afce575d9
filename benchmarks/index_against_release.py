"""Time and peak memory to index 1.28 million rows: this checkout's over a release's, in turns.

"index" reads the file alone. "open" does all that training does before it looks at an image: it reads a validation list
too, and matches the classes. Each turn is a process of its own. Memory is the rise of its peak over the work.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from against_release import RELEASE, unpacked
from harness import ROOT, finish, median_ratio, parser

ROWS = 1_280_000
FORMS = {
    "list": ("", "{path} {label}"),
    "csv": ("path,label", "{path},n{label:08d}"),
    "quoted_csv": ('"path","label"', '"{path}","n{label:08d}"'),
}
# The release keeps these functions in other modules.
TURN = """
import json, sys, time
from pathlib import Path
from lockstep.config.settings import TrainSettings
from lockstep.data.classes import matched_splits
if sys.argv[1] == "release":
    from lockstep.data.sources import open_training_data
    from lockstep.data.tables import table_splits
else:
    from lockstep.data.sources.tables import table_splits
    from lockstep.data.sources.training import open_training_data
work, train, val = sys.argv[2:]
def peak_mb():  # getrusage would give the parent's
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
before_mb = peak_mb()
started = time.perf_counter()
if work == "index":
    table_splits(Path(train), None, None, None)["all"]()
else:
    settings = TrainSettings(data=train, val_data=val)
    data = open_training_data(settings, settings, 0)
    matched_splits(data.train, data.val, None, None)
print(json.dumps({"time": time.perf_counter() - started, "memory": peak_mb() - before_mb}))
"""


def write_table(path: Path, form: str, numbers: range) -> Path:
    header, row = FORMS[form]
    with open(path, "w") as file:
        print(header, file=file)
        for number in numbers:
            label = number % 1000
            print(row.format(path=f"n{label:08d}/n{label:08d}_{number}.JPEG", label=label), file=file)
    first = path.parent / f"n00000000/n00000000_{numbers[0]}.JPEG"
    first.parent.mkdir(exist_ok=True)
    first.touch()
    return path


def turn(tree: Path, *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-P", "-c", TURN, "now" if tree == ROOT else "release", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--release", default=RELEASE, help="a commit")
    flags.add_argument("--rounds", type=int, default=5)
    args = flags.parse_args()
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        release = unpacked(args.release, scratch / "release")
        for work, form in (("index", "list"), ("index", "csv"), ("index", "quoted_csv"), ("open", "list")):
            train = write_table(scratch / "train.txt", form, range(ROWS))
            val = write_table(scratch / "val.txt", form, range(ROWS, ROWS + 50_000))
            rounds = [[turn(tree, work, train, val) for tree in (ROOT, release)] for _ in range(args.rounds)]
            for measure in ("time", "memory"):
                pairs = [(now[measure], old[measure]) for now, old in rounds]
                print(work, form, measure, "now/release:", *(f"{now:.1f}/{old:.1f}" for now, old in pairs), flush=True)
                figures[f"{work}_{form}_{measure}"] = median_ratio(*zip(*pairs, strict=True))
    finish(figures, args.json)


if __name__ == "__main__":
    main()

"""Small runs and commands in this process, and files of somebody else's to plant around them."""

import contextlib
import io
import json
from importlib import import_module
from pathlib import Path

from jobs import Result

TINY = "--model test_resnet --img-size 32 --batch-size 8 --max-samples 8 --workers 0 --threads 1 --mixed-precision no"
TINY += " --keep-checkpoints 2"


def command(name, *argv):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            import_module(f"lockstep.{name}").main([str(word) for word in argv])
        except SystemExit as ended:
            return Result(ended.code, out.getvalue(), err.getvalue())


def train(data, *argv):
    """One update an epoch."""
    return command("train", *TINY.split(), "--epochs", "2", "--no-report", "--data", data, *argv)


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"somebody's {name}")
    return {folder / name: (folder / name).read_bytes() for name in names}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def changed(expected):
    return [str(path) for path, content in expected.items() if not path.is_file() or path.read_bytes() != content]


def whole_steps(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("checkpoints/step-????????/manifest.json"))


def step_of_model(folder):
    return json.loads((folder / "config.json").read_text())["step"]

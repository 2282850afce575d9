"""Runs the real scripts in child processes.

Most are forked from a server that has imported torch, which saves seven seconds each. `launch` goes through
`accelerate launch` itself.
"""

import importlib.util
import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[1]
TIMEOUT_S = 300
TIMINGS = ("images_per_s", "data_wait", "seconds")
# What a run would choose for the tests' images. Asking the images takes longer than training on them.
USUAL_VIEWS = "--hflip 0.5 --crop-mode center"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    def ok(self):
        assert self.code == 0, self.text
        return self

    def refused(self, *words, code=2):
        assert self.code == code, self.text
        assert "Traceback" not in self.text, self.text
        for word in words:
            assert str(word) in self.err, self.text
        return self


def _child(argv, environment, prelude, folder, cwd):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    exec(prelude, {})
    if argv[0].endswith(".py"):
        sys.argv = argv
        runpy.run_path(str(ROOT / argv[0]), run_name="__main__")
    else:
        sys.argv = ["lockstep", *argv]
        runpy.run_module("lockstep", run_name="__main__")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """`argv` starts with a script or a `lockstep` command. `prelude` is code that each process runs first.

    With `nodes`, each process is a node of its own, and gets those extra flags.
    """

    def __init__(self, *argv, processes=1, nodes=None, prelude="", env=None, cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self.processes, count, port = [], len(nodes) if nodes else processes, free_port()
        for rank in range(count):
            environment = os.environ | (env or {})
            if count > 1:
                group = {"RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
                group |= {"LOCAL_RANK": 0 if nodes else rank, "LOCAL_WORLD_SIZE": 1 if nodes else count}
                environment |= {name: str(value) for name, value in group.items()}
            words = [str(word) for word in (*argv, *(nodes[rank] if nodes else ()))]
            arguments = (words, environment, prelude, self._folder.name, str(cwd or self._folder.name))
            self.processes.append(_context.Process(target=_child, args=arguments))
            self.processes[-1].start()

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert self.processes[0].is_alive() and time.monotonic() < deadline, self.wait(0).text
            time.sleep(0.01)

    def signal(self, number):
        """To each process and its workers, as launchers do."""
        for process in self.processes:
            os.killpg(process.pid, number)

    def wait(self, timeout=TIMEOUT_S):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
            if process.is_alive():
                process.kill()
                process.join()
        self.codes = [process.exitcode for process in self.processes]
        out, err = (Path(self._folder.name, name).read_text(errors="replace") for name in ("out", "err"))
        self._folder.cleanup()
        return Result(next(filter(None, self.codes), 0), out, err)


def run(*argv, **options):
    return Job(*argv, **options).wait()


def shell(*argv, env=None, cwd=ROOT):
    environment = os.environ | (env or {})
    done = subprocess.run(
        list(map(str, argv)), env=environment, cwd=cwd, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    return Result(done.returncode, done.stdout, done.stderr)


def launch(*argv, config="cpu"):
    file = ROOT / "accelerate_configs" / f"{config}.yaml"
    launcher = importlib.util.find_spec("accelerate.commands.launch").origin
    return run(launcher, "--config_file", file, "--main_process_port", free_port(), *argv, cwd=ROOT)


def signal_at(step, name="SIGTERM", where="update", rank=0):
    """A prelude: `rank` signals itself as the update after `step` begins, or as the validation at `step` does."""
    method, now = ("_validate", "self.state.step") if where == "validation" else ("update", "args[0]")
    return f"""
import os, signal
from lockstep.engine.loop import Learner, Trainer
owner = Trainer if {where == "validation"} else Learner
original = owner.{method}
def hooked(self, *args):
    if {now} == {step} and int(os.environ.get("RANK", 0)) == {rank}:
        if "{name}" == "SIGKILL":
            import time; time.sleep(1)  # lets the last checkpoint land
        os.killpg(0, signal.{name})
    return original(self, *args)
owner.{method} = hooked
"""


def records(folder, split=None, timings=False):
    rows = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [
        {k: v for k, v in row.items() if timings or k not in TIMINGS} for row in rows if split in (None, row["split"])
    ]


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("checkpoints/step-????????"))


def weights(folder, which="last"):
    return load_file(Path(folder) / which / "model.safetensors")


def assert_same_run(first, second):
    assert records(first) == records(second)
    final = f"checkpoints/step-{saved_steps(first)[-1]:08d}"
    for which in ("best", "last", final):
        ours, theirs = weights(first, which), weights(second, which)
        assert ours.keys() == theirs.keys()
        assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == []
    assert (first / "best/config.json").read_text() == (second / "best/config.json").read_text()

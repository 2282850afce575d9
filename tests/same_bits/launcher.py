"""Runs a command of any source tree, from a process that has imported the libraries and nothing of Lockstep.

The server of `jobs` will not do: it has imported the working tree, whose import-time effects would reach both sides.
Run as a script, this file is the server. It reads one job a line, and answers each with the exit codes.
"""

import importlib
import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIBRARIES = ("torch", "torch._dynamo", "accelerate", "timm", "timm.data", "scipy.special", "sklearn.metrics", "tyro")
TIMEOUT_S = 300


class Launcher:
    def __init__(self):
        # -P keeps this folder's modules from hiding a library's.
        command = [sys.executable, "-P", __file__]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def close(self):
        self._server.communicate()

    def run(self, tree, words, *, cache, processes=1):
        """Runs `lockstep` with `words`, and requires that it succeeds with no code but that of `tree`."""
        with tempfile.TemporaryDirectory() as scratch:
            job = {
                "tree": str(tree),
                "words": [str(word) for word in words],
                "environments": _environments(tree, cache, processes),
                "scratch": scratch,
            }
            print(json.dumps(job), file=self._server.stdin, flush=True)
            codes = json.loads(self._server.stdout.readline())
            assert codes == [0] * processes, Path(scratch, "output").read_text(errors="replace")
            for rank in range(processes):
                files = json.loads(Path(scratch, f"imported-{rank}.json").read_text())
                assert files, f"{tree} imported nothing of Lockstep"
                foreign = [file for file in files if not Path(file).is_relative_to(tree / "src")]
                assert not foreign, f"{tree} imported another tree's {foreign[0]}"


def _environments(tree, cache, processes):
    common = {
        "PYTHONPATH": str(tree / "src"),  # for workers that start an interpreter of their own
        "LOCKSTEP_CACHE": str(cache),
        "ACCELERATE_USE_CPU": "true",  # a GPU's kernels are not reproducible by default
    }
    if processes == 1:
        return [common]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    common |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def _run_script(job, rank):
    os.setsid()
    os.chdir(job["scratch"])
    os.environ.update(job["environments"][rank])
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    sys.path.insert(0, f"{job['tree']}/src")
    sys.argv = ["lockstep", *job["words"]]
    try:
        runpy.run_module("lockstep", run_name="__main__")
    finally:
        files = [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "lockstep"]
        Path(job["scratch"], f"imported-{rank}.json").write_text(json.dumps(files))


def _run_job(job):
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=_run_script, args=(job, rank)) for rank in range(len(job["environments"]))]
    for child in children:
        child.start()
    deadline = time.monotonic() + TIMEOUT_S
    for child in children:
        child.join(max(deadline - time.monotonic(), 0))
        if child.is_alive():
            os.killpg(child.pid, signal.SIGKILL)
            child.join()
    return [child.exitcode for child in children]


def _serve():
    for library in LIBRARIES:
        importlib.import_module(library)
    for line in sys.stdin:
        print(json.dumps(_run_job(json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()

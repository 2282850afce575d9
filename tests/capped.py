"""Runs many commands, one after another in a forked process, each under a cap on memory and time and with no network.

As a script, it is that process: `capped.py COMMANDS.json RESULTS.jsonl`.
"""

import contextlib
import json
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil
from jobs import Job, Result

SPARE_BYTES = 2 << 30  # of address space, beyond what the process has when a command starts
TIME_LIMIT_S = 40
TIMED_OUT = "timed out"
_COMMANDS_A_PROCESS = 50  # freed memory is kept, so a process grows


def cap_memory():
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES, hard))


def _refuse_network(event, arguments):
    """Before the call is made. SystemExit passes through every library's retries."""
    is_remote_socket = event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    if is_remote_socket or event in ("socket.getaddrinfo", "socket.gethostbyname"):
        raise SystemExit(f"tried to use the network: {arguments}")


def _exit_code(argv):
    from lockstep.cli import main

    try:
        main(argv)
    except SystemExit as stop:
        return stop.code
    except BaseException:
        traceback.print_exc()
    return 1


def _run_here(argv, folder):
    os.chdir(folder)
    os.environ.update(HOME=str(folder / "home"), LOCKSTEP_CACHE=str(folder / "cache"))
    (folder / "home").mkdir()
    for descriptor, name in ((1, "out"), (2, "err")):
        with open(folder / name, "w") as file:
            os.dup2(file.fileno(), descriptor)
    cap_memory()
    code = _exit_code(argv)
    sys.stdout.flush()
    sys.stderr.flush()
    return code


def _serve(commands, results):
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = True  # it read its variable when it was imported
    sys.addaudithook(_refuse_network)
    for number, argv in enumerate(json.loads(commands.read_text())):
        (folder := results.parent / str(number)).mkdir()
        code = _run_here(argv, folder)
        with open(results, "a") as file:
            print(json.dumps(code), file=file)


def _wait(process, results):
    """Until it ends, or one command has had its time. Returns whether that happened."""
    size = 0
    deadline = time.monotonic() + TIME_LIMIT_S
    while process.is_alive() and time.monotonic() < deadline:
        process.join(0.2)
        if size < (size := results.stat().st_size):
            deadline = time.monotonic() + TIME_LIMIT_S
    return process.is_alive()


def _printed(path):
    return path.read_text(errors="replace") if path.exists() else ""


def _run_in_one_process(commands):
    """The results up to the first command that timed out or ended the process."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "commands.json").write_text(json.dumps([list(map(str, argv)) for argv in commands]))
        (results := folder / "results.jsonl").touch()
        job = Job("tests/capped.py", folder / "commands.json", results, env={"HF_HUB_OFFLINE": "1"})
        timed_out = _wait(job.processes[0], results)
        with contextlib.suppress(ProcessLookupError):
            job.signal(signal.SIGKILL)
        ended = job.wait()
        codes = [json.loads(line) for line in results.read_text().splitlines()]
        if len(codes) < len(commands):
            codes.append(TIMED_OUT if timed_out else f"crashed with {ended.code}: {ended.err}")
        return [
            Result(code, _printed(folder / str(number) / "out"), _printed(folder / str(number) / "err"))
            for number, code in enumerate(codes)
        ]


def run_capped(commands):
    """Yields a Result for each. Each starts in an empty folder, with an empty home."""
    done = 0
    while done < len(commands):
        results = _run_in_one_process(commands[done : done + _COMMANDS_A_PROCESS])
        done += len(results)
        yield from results


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), Path(sys.argv[2]))

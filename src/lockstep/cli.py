"""The `lockstep` command, and the exit codes that every script shares."""

import atexit
import contextlib
import errno
import gc
import io
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from lockstep import __version__
from lockstep.support.console import printable
from lockstep.support.errors import LockstepError, suggestion

COMMANDS = {
    "train": "Train a model",
    "evaluate": "Score a trained or pretrained model",
    "compare": "Tell whether one model is better than another",
    "predict": "Label images, or find the object that a phrase refers to",
    "embed": "Write the features of images",
    "check": "Look for faults in a data set",
    "pick": "Choose the images that are best to label",
    "report": "Write an HTML report on one run or several",
    "export": "Write an image model as ONNX",
    "push": "Upload a model to the Hugging Face Hub",
    "models": "List the models, with their sizes and weights",
    "from-timm": "Turn a command of timm's train.py into a recipe",
    "sweep": "Search for the best values of some flags",
    "pack": "Write a data set as WebDataset shards",
    "cache": "List or remove caches",
}
_ECHO_LATER = 'while kill -0 "$1"; do sleep 0.05; done; sleep 0.2; printf "\\n%s\\n" "$2"'
_FAILED_WRITES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def _print_error(message: object) -> None:
    sys.stderr.write(printable(f"error: {message}") + "\n")  # in one piece, as several processes may print it
    sys.stderr.flush()


def _repeat_below_the_launchers_traceback(error: LockstepError) -> None:
    """The launcher prints one as soon as this process has gone, and then takes a while to exit."""
    from lockstep.support.machine import find_launcher

    line = printable(f"error: {error}")
    with contextlib.suppress(OSError):
        if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # the summary of several processes ends with it
            report = {"message": line, "extraInfo": {"py_callstack": line, "timestamp": str(int(time.time()))}}
            Path(file).write_text(json.dumps({"message": report}))
        elif (launcher := find_launcher()) and {"-q", "--quiet"}.isdisjoint(launcher.cmdline()):
            # Our own stderr is a pipe to the launcher, which waits for as long as anything holds it.
            with open(f"/proc/{launcher.pid}/fd/2", "a") as screen:
                command = ["sh", "-c", _ECHO_LATER, "sh", str(os.getpid()), line]
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=screen, stderr=subprocess.DEVNULL)


def _after_last_output(code: int) -> int:
    """Python flushes the stream at exit, where a write that has failed would fail again and print a traceback."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if code == 0 and not isinstance(error, BrokenPipeError):
            _print_error(f"Could not write standard output: {error.strerror}. Make room, or send it elsewhere.")
            return 1
    return code


def run_command(command: Callable[[Sequence[str]], int], argv: Sequence[str] | None) -> NoReturn:
    # DDP otherwise warns on every launch about a setting that exact resume depends on.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Importing torch makes a million objects that never die. Full collections would walk them again and again.
    gc.set_threshold(10_000, 10, 100)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names in any script, under any locale
    if argv is None:
        argv = sys.argv[1:]
    try:
        code = command(argv)
    except LockstepError as error:
        _print_error(error)
        _repeat_below_the_launchers_traceback(error)
        code = error.exit_code
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:  # `lockstep predict ... | head`
        code = 128 + signal.SIGPIPE
    except OSError as error:  # a write in another library, such as to its own cache
        if error.errno not in _FAILED_WRITES:
            raise
        _print_error(f"Could not write {error.filename or 'the output'}: {error.strerror}. Make room, and try again.")
        code = 1
    sys.exit(_after_last_output(code))


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None:
        argv = sys.argv[1:]
    name, *rest = argv or ["--help"]
    if name in COMMANDS:
        import_module(f"lockstep.{name.replace('-', '_')}").main(rest)
    elif name == "--version":
        print(f"lockstep {__version__}")
    elif name in ("-h", "--help"):
        print("usage: lockstep COMMAND [--help]\n")
        print("\n".join(f"  {command:<11}{purpose}" for command, purpose in COMMANDS.items()))
    else:
        print(f"error: Unknown command {name!r}.{suggestion(name, COMMANDS)} See lockstep --help.", file=sys.stderr)
        sys.exit(2)

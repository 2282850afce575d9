"""Runs the GPU tests and gpu_speed.py's comparison, with no network, and writes one JSON file that names the card.

With no card it runs both on the tests' stand-in, and reports no speed.
"""

import argparse
import ast
import contextlib
import importlib.metadata
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = [ROOT / name for name in ("src", "tests", "benchmarks")]
FORMAT_VERSION = 1
ROUNDS = 3
AIMED_AT_S = 450  # a slow card gets fewer rounds
# Of all that the code imports, a card's tests do without these. Some are extras, whose tests skip.
OPTIONAL = {"datasets", "llvmlite", "numba", "onnx", "onnxruntime", "onnxscript", "optuna", "pyarrow", "transformers"}
OPTIONAL |= {"wandb"}
CODE = ("src/**/*.py", "tests/gpu/*.py", "tests/stand_in/*.py", "tests/conftest.py", "benchmarks/gpu_speed.py")
PACKAGES = {"PIL": "pillow", "cv2": "opencv-python-headless", "sklearn": "scikit-learn", "yaml": "pyyaml"}
PACKAGES |= {"xdist": "pytest-xdist"}
STAND_IN = "import stand_in; stand_in.install(); import torch; torch.cuda.synchronize = lambda: None"


def list_imports() -> set[str]:
    """The other people's packages that the check's code imports, anywhere in a file."""
    names = {"xdist"}  # which pytest loads
    for file in itertools.chain.from_iterable(map(ROOT.glob, CODE)):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.add(node.module)
    own = {path.stem for folder in FOLDERS for path in folder.iterdir()}
    return {name.partition(".")[0] for name in names} - own - sys.stdlib_module_names


def require_packages() -> None:
    missing = [name for name in list_imports() - OPTIONAL if importlib.util.find_spec(name) is None]
    if packages := sorted(PACKAGES.get(name, name) for name in missing):
        sys.exit(f"error: install these, or bring their wheels (pip download): {' '.join(packages)}")


def run_tests(processes: int, selection: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", f"-n={processes}"]
        code = subprocess.run([*command, *selection], cwd=ROOT, check=False).returncode
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    outcomes = {outcome: {} for outcome in ("failure", "error", "skipped")}
    for case in cases:
        for outcome in case:
            if outcome.tag in outcomes:
                outcomes[outcome.tag][case.get("name")] = outcome.get("message", "")[-2000:]
    return {
        "tests_exit_code": code,
        "tests_passed": len(cases) - sum(map(len, outcomes.values())),
        "tests_failed": outcomes["failure"] | outcomes["error"],
        "tests_skipped": outcomes["skipped"],
    }


@contextlib.contextmanager
def compiling_meanwhile(setups: dict[str, Any], figures: dict[str, Any]) -> Iterator[None]:
    """Fills torch.compile's cache for every case at once, which takes the host minutes and the card next to nothing."""
    from gpu_speed import started

    with contextlib.ExitStack() as stack:
        compilers = {case: stack.enter_context(started("compiled", setup)) for case, setup in setups.items()}
        for compiler in compilers.values():
            compiler.order(goes_on=True)
        yield
        for case, compiler in compilers.items():
            compiler.answer()
            if seconds := compiler.answer():  # a failure comes again in the comparison, which reports it
                figures[f"{case}_first_compilation_s"] = round(seconds)


def check(args: argparse.Namespace, figures: dict[str, Any], deadline: float) -> None:
    import torch
    from gpu_speed import CASES, OURS, compare, default_batch_size, prepared

    from lockstep.engine.hardware.runtime import has_usable_card
    from lockstep.support.machine import usable_cores

    has_card = has_usable_card()
    figures["card"] = torch.cuda.get_device_name() if has_card else "none: the stand-in, on a CPU"
    figures["cores"] = usable_cores()
    figures |= {name: importlib.metadata.version(name) for name in ("torch", "accelerate", "timm")}
    test_processes = min(usable_cores() // 2, 8) if usable_cores() > 2 else 0  # 0 is pytest's own process
    if not has_card:
        figures |= run_tests(test_processes, args.tests)
        with prepared("b0_32", args.data, batch_size=4, rounds=1, brief=True) as setup:
            measured = compare("b0_32", setup, ["graphs"], rounds=1, prelude=STAND_IN)
        figures |= {name: value for name, value in measured.items() if name.endswith("_error")}
        figures["speed"] = "not measured: the comparison ran to its end, but the stand-in has no kernels"
        return
    figures["images"] = "ImageNet photos and CIFAR-10" if args.data else "generated"
    with contextlib.ExitStack() as stack:
        figures["batch_size"] = default_batch_size()
        sizes = {"batch_size": figures["batch_size"], "rounds": ROUNDS}
        setups = {case: stack.enter_context(prepared(case, args.data, **sizes)) for case in CASES}
        with compiling_meanwhile(setups, figures):
            figures |= run_tests(test_processes, args.tests)
        for done, (case, setup) in enumerate(setups.items()):
            own_seconds = (deadline - time.monotonic()) / (len(setups) - done)
            measured = compare(case, setup, list(OURS), rounds=ROUNDS, deadline=time.monotonic() + own_seconds)
            print(measured, flush=True)
            figures |= measured


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--data", type=Path, help="a folder with the imagenet and cifar10 sets; default: generated")
    flags.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    flags.add_argument("--tests", nargs="+", default=["tests/gpu"], help="what pytest is given")
    args = flags.parse_args()
    require_packages()
    # The checkout is used as it is, so nothing has to be installed.
    folders = list(map(str, FOLDERS))
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    os.environ["HF_HUB_OFFLINE"] = "1"
    from lockstep.support.errors import LockstepError

    started = time.monotonic()
    figures: dict[str, Any] = {"format_version": FORMAT_VERSION}
    try:
        check(args, figures, deadline=started + AIMED_AT_S)
    except LockstepError as error:  # a card that torch cannot use
        figures["error"] = str(error)
        sys.exit(f"error: {error}")
    except Exception as error:
        figures["error"] = f"{type(error).__name__}: {error}"
        raise
    finally:
        figures["seconds"] = round(time.monotonic() - started)
        args.json.write_text(json.dumps(figures, indent=1) + "\n")
        print(f"{json.dumps(figures, indent=1)}\nWrote {args.json}.")
    sys.exit(figures["tests_exit_code"] or any(name.endswith("_error") for name in figures))


if __name__ == "__main__":
    main()

import json
import sys

import pytest
from cards import HAS_CARD, needs_cuda_build, stand_in
from gpu_check import OPTIONAL
from jobs import ROOT, shell

ONE_TEST = "tests/gpu/test_graphs.py::test_inputs_are_told_apart_by_name"


@needs_cuda_build
@pytest.mark.skipif(HAS_CARD, reason="with a card, `make gpu-check` is the test")
@pytest.mark.slow
def test_on_the_stand_in_it_runs_to_its_end_and_reports_no_speed(tmp_path):
    shell(sys.executable, "benchmarks/gpu_check.py", "--tests", ONE_TEST, "--json", tmp_path / "j").ok()
    figures = json.loads((tmp_path / "j").read_text())
    assert (figures["tests_passed"], figures["tests_failed"]) == (1, {})
    assert "stand-in" in figures["card"] and figures["speed"].startswith("not measured")
    assert not [name for name in figures if name.startswith(("b0_", "resnet50_"))]


def test_it_names_the_wheels_to_bring(tmp_path):
    without_packages = [sys.executable, "-S", ROOT / "benchmarks/gpu_check.py"]
    shell(*without_packages, cwd=tmp_path).refused("braceexpand", "opencv-python-headless", "xxhash", code=1)


@needs_cuda_build
@pytest.mark.slow
def test_a_run_on_a_card_needs_none_of_the_packages_that_it_calls_optional(quick, tmp_path):
    program = f"""
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {OPTIONAL} else find(name, *rest)
{"" if HAS_CARD else stand_in()}
from lockstep.train import main
main()
"""
    shell(sys.executable, "-c", program, *quick[1:], "--epochs", "1", "--report", "--output", tmp_path).ok()
    assert (tmp_path / "report.html").exists()

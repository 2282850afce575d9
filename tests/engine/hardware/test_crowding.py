import os
import sys
from types import SimpleNamespace

import pytest
from jobs import shell

from lockstep.engine.hardware import runtime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP's switch is used on Linux alone")

# The load of other programs is made up, since other tests run beside this one.
CODE = """
import os, time, psutil, torch
from lockstep.engine.hardware import runtime
del os.environ["OMP_WAIT_POLICY"]
cores = len(os.sched_getaffinity(0))
runtime._INTERVAL_S = 0.01
load = 0
runtime._seconds_used_by_others = lambda: load * time.monotonic()

def comes_to(count):
    deadline = time.monotonic() + 60
    while psutil.Process().num_threads() != count:
        assert time.monotonic() < deadline, (psutil.Process().num_threads(), count)
        time.sleep(0.01)

torch.set_num_threads(2)
matrix = torch.randn(500, 500)
product = matrix @ matrix
before = psutil.Process().num_threads()
with runtime.sharing_cores(threads=2):
    for _ in range(2):
        load = cores
        comes_to(before + 1 + cores + 1)  # the watcher, and a team of one more than the cores
        assert torch.equal(matrix @ matrix, product) and torch.get_num_threads() == 2
        load = cores - 2
        comes_to(before + 1)
    load = cores
    comes_to(before + 1 + cores + 1)
comes_to(before)
"""


@pytest.mark.skipif(os.cpu_count() < 2, reason="one thread never spins")
def test_a_sleeping_team_exists_just_while_others_want_the_cores():
    shell(sys.executable, "-c", CODE).ok()


def test_a_process_does_not_count_its_own_work_as_load(monkeypatch):
    cores = [SimpleNamespace(user=10.0 * number, nice=1.0, system=2.0) for number in range(4)]
    monkeypatch.setattr(runtime.psutil, "cpu_times", lambda percpu: cores)
    monkeypatch.setattr(runtime.os, "sched_getaffinity", lambda _: {1, 3})
    monkeypatch.setattr(runtime.time, "process_time", lambda: 5.0)
    assert runtime._seconds_used_by_others() == 13 + 33 - 5

import re

import pytest
from jobs import ROOT

PACKAGE = ROOT / "src/lockstep"
BASICS = {"config", "console", "errors", "files", "kernels", "machine", "resources", "tensors"}
ALLOWED = {
    "config": set(),
    "storage": set(),
    "nets": set(),
    "reporting": set(),
    "data": {"storage"},
    "tasks": {"data", "nets", "storage"},
    "engine": {"tasks.protocol", "data.draws", "storage"},
}


@pytest.mark.parametrize("part", ALLOWED)
def test_imports_point_one_way(part):
    text = "".join(path.read_text() for path in (PACKAGE / part).glob("*.py"))
    imported = {name or bare for name, bare in re.findall(r"from lockstep(?:\.([\w.]+) import| import (\w+))", text)}
    allowed = BASICS | ALLOWED[part] | {part}
    assert imported
    assert {name for name in imported if name not in allowed and name.partition(".")[0] not in allowed} == set()


def test_the_engine_has_no_branch_on_the_task():
    for path in (PACKAGE / "engine").glob("*.py"):
        assert not re.search(r"grounding|classification|refclip", path.read_text(), re.IGNORECASE), path

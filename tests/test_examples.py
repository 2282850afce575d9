import pytest
from jobs import ROOT, run

SHORT = {"epochs": 1, "max_samples": 12, "batch_size": 4, "report": False}
SHORT_FIT = f"import lockstep; fit = lockstep.fit; lockstep.fit = lambda **given: fit(**given | {SHORT})"


# commands/test_shipping.py runs the one that serves, and data/sources/test_published.py those that convert.
ELSEWHERE = {"serve_onnx.py", "arrays_from_csv.py", "table_from_coco.py", "table_from_matlab.py", "two_images.py"}


@pytest.mark.parametrize("script", sorted({path.name for path in (ROOT / "examples").glob("*.py")} - ELSEWHERE))
def test_an_example_trains_and_predicts(script, photos, tmp_path):
    (tmp_path / "photos").symlink_to(photos)
    assert "said" in run(f"examples/{script}", prelude=SHORT_FIT, cwd=tmp_path).ok().out
    assert len(list(tmp_path.glob("runs/*/best/model.safetensors"))) == 1

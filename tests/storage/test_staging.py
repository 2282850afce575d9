"""Copies from a store that tells nothing of a file but its size."""

import io
import zipfile
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from lockstep.config.settings import SourceSettings
from lockstep.storage.staging import stage_locally


def sizes_only(info):
    return {key: info[key] for key in ("name", "size", "type")}


class Terse(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("terse://"))

    def info(self, path, **options):
        return sizes_only(super().info(path, **options))

    def find(self, path, **options):
        return {name: sizes_only(info) for name, info in super().find(path, **options).items()}


def zipped(content):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(zipfile.ZipInfo("list.txt"), content)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("location", "key", "encoded", "inside"),
    [
        ("one.txt", "one.txt", bytes, ""),
        ("set", "set/list.txt", bytes, "list.txt"),
        ("set.zip", "set.zip", zipped, "list.txt"),
    ],
)
def test_an_edit_that_keeps_the_size_is_copied_and_nothing_else_is(tmp_path, location, key, encoded, inside):
    fsspec.register_implementation("terse", Terse, clobber=True)

    def copy_of(content):
        Terse().pipe_file(f"/terse/{key}", encoded(content))
        path = Path(stage_locally(f"terse://terse/{location}", SourceSettings(cache_dir=str(tmp_path))), inside)
        assert path.read_bytes() == content
        return path, path.stat().st_ctime_ns

    copy_of(b"a.png 0")
    assert copy_of(b"a.png 1") == copy_of(b"a.png 1")
    assert len(list(tmp_path.rglob("*.txt")) + list(tmp_path.rglob("*.zip"))) == 1

"""A local or remote file system that can be listed and read in parts, from any process."""

import os
from dataclasses import dataclass
from typing import Any

import xxhash

from lockstep.storage.remote import is_url, lacks_credentials, open_url, with_retries
from lockstep.storage.staging import change_mark

_filesystems: dict[tuple[int, "Place"], Any] = {}  # by process, since a forked one cannot use its parent's


@dataclass(frozen=True)
class Place:
    url: str  # any on that file system
    endpoint_url: str | None = None
    anonymous: bool = False

    @classmethod
    def of(cls, location: str, endpoint_url: str | None) -> tuple["Place", str]:
        """And the location's path in it."""
        if not is_url(location) or location.startswith("file://"):
            return cls("file:///"), os.path.abspath(location.removeprefix("file://"))
        filesystem, path = open_url(location, endpoint_url)
        try:
            with_retries(lambda: filesystem.info(path))
        except FileNotFoundError:
            pass  # as a pattern is
        except Exception as error:
            if not lacks_credentials(error):
                raise
            return cls(location, endpoint_url, anonymous=True), path
        return cls(location, endpoint_url), path

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file://")

    @property
    def filesystem(self) -> Any:
        key = (os.getpid(), self)
        if key not in _filesystems:
            _filesystems[key], _ = open_url(self.url, self.endpoint_url, anonymous=self.anonymous)
        return _filesystems[key]

    def details(self, path: str) -> dict[str, Any] | None:
        """None if there is nothing at `path`."""
        try:
            return with_retries(lambda: self.filesystem.info(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def children(self, folder: str) -> dict[str, dict[str, Any]]:
        """Their details by name, without the hidden ones."""
        listed = with_retries(lambda: self.filesystem.ls(folder, detail=True))
        named = {info["name"].rstrip("/").rpartition("/")[2]: info for info in listed if info["name"] != f"{folder}/"}
        return {name: self._followed(named[name]) for name in sorted(named) if not name.startswith(".")}

    def _followed(self, info: dict[str, Any]) -> dict[str, Any]:
        is_link = self.is_local and info.get("islink") and os.path.exists(info["name"])
        return info | {"type": "directory" if os.path.isdir(info["name"]) else "file"} if is_link else info

    def file(self, info: dict[str, Any]) -> "PlacedFile":
        size = os.path.getsize(info["name"]) if self.is_local else info["size"]
        return PlacedFile(self, info["name"], size=size, version=str(change_mark(self.filesystem, info)))


@dataclass(frozen=True)
class PlacedFile:
    place: Place
    path: str
    size: int
    version: str

    @property
    def name(self) -> str:
        """For messages."""
        return (
            self.path if self.place.is_local or is_url(self.path) else f"{self.place.url.split(':')[0]}://{self.path}"
        )

    @property
    def key(self) -> str:
        """Changes when the file does."""
        return xxhash.xxh3_128_hexdigest(ascii((self.name, self.place.endpoint_url, self.size, self.version)).encode())

"""A stand-in for the Hugging Face Hub on loopback, and what a process that is its client is asked to do."""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if (found := re.fullmatch(r"/datasets/(\w+/\w+)/resolve/\w+/(.+)", path)) or (
            found := re.fullmatch(r"/(\w+/\w+)/resolve/\w+/(.+)", path)
        ):
            self._file(*found.groups())
        elif found := re.fullmatch(r"/api/(?:datasets|models)/(\w+/\w+)/tree/\w+/?(.*)", path):
            self._tree(*found.groups())
        elif found := re.fullmatch(r"/api/datasets/(\w+/\w+)(?:/revision/\w+)?", path):
            self._send(200, json.dumps({"id": found[1], "sha": COMMIT}).encode())
        elif found := re.fullmatch(r"/api/models/(\w+/\w+)", path):
            self._send(200, json.dumps({"id": found[1], "private": self.server.is_private[found[1]]}).encode())
        else:
            self._missing()

    do_HEAD = do_GET

    def do_POST(self):
        """Every file comes inside the commit, as a small one does."""
        body = self.rfile.read(int(self.headers["Content-Length"]))
        address = f"http://127.0.0.1:{self.server.server_port}"
        answer = {}
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            (self.server.root / asked["organization"] / asked["name"]).mkdir(parents=True, exist_ok=True)
            is_private = bool(asked.get("private") or asked.get("visibility") == "private")
            self.server.is_private.setdefault(f"{asked['organization']}/{asked['name']}", is_private)
            answer = {"url": f"{address}/{asked['organization']}/{asked['name']}"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [{"path": own["path"], "uploadMode": "regular", "shouldIgnore": False} for own in files]}
        elif found := re.match(r"/api/models/(\w+/\w+)/commit/", self.path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    file = self.server.root / found[1] / line["value"]["path"]
                    file.write_bytes(base64.b64decode(line["value"]["content"]))
            answer = {"commitUrl": f"{address}/{found[1]}/commit/{COMMIT}", "commitOid": COMMIT}
        self._send(200, json.dumps(answer).encode())

    def _send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in (("Content-Length", len(body)), ("X-Repo-Commit", COMMIT), *headers):
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _missing(self):
        self._send(404, b"", [("X-Error-Code", "EntryNotFound")])

    def _file(self, repository, name):
        file = self.server.root / repository / name
        if not file.is_file():
            return self._missing()
        content = file.read_bytes()
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, content[int(part[1]) : int(part[2]) + 1])
        if self.command == "GET" and name != "README.md":
            self.server.downloads.append(name)
        self._send(200, content, [("ETag", f'"{hashlib.sha1(content).hexdigest()}"')])

    def _tree(self, repository, name):
        root = self.server.root / repository
        if not (root / name).is_dir():
            return self._missing()
        pattern = "**/*" if "recursive=true" in self.path.lower() else "*"
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(root)),
                "size": path.stat().st_size,
                "oid": COMMIT,
            }
            for path in sorted((root / name).glob(pattern))
        ]
        self._send(200, json.dumps(entries).encode())

    def log_message(self, *arguments):
        pass


def serve(root):
    """Each folder `root/OWNER/NAME` is a repository. `downloads` lists the files that were fetched whole."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root = root
    server.downloads = []
    server.is_private = {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


def become_client(endpoint, home):
    """In a new process, since the libraries read these variables as they are imported."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING")) or name == "LOCKSTEP_CACHE"]:
        del os.environ[name]
    os.environ.update(
        HF_ENDPOINT=endpoint,
        HF_HOME=str(home),
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
        XDG_CACHE_HOME=str(home),
    )
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # or it looks up a host name of its own
    assert endpoint == datasets.config.HF_ENDPOINT


def _summary(samples):
    return samples.fingerprint, samples.classes, [samples.name(index) for index in range(len(samples))]


def read_splits(name, wanted, cache_dir=None, offline=False):
    """The names of all splits, and what Lockstep reads of those wanted."""
    from unittest import mock

    import datasets
    from huggingface_hub import constants

    from lockstep.config.settings import SourceSettings
    from lockstep.data.sources.opening import open_source

    before = constants.HF_HUB_CACHE
    with (
        mock.patch.object(constants, "HF_HUB_OFFLINE", offline),
        mock.patch.object(datasets.config, "HF_HUB_OFFLINE", offline),
    ):
        splits = open_source(f"hf:{name}", SourceSettings(cache_dir=cache_dir and str(cache_dir)))
        found = [_summary(splits[split]()) for split in wanted]
    assert before == constants.HF_HUB_CACHE  # models stay where they were
    return list(splits), found


def read_whole(name, wanted):
    """The same, by way of `load_dataset`, into Hugging Face's own cache."""
    import datasets

    from lockstep.config.settings import SourceSettings
    from lockstep.data.sources.arrow import arrow_samples as _samples

    loaded = datasets.load_dataset(*name.split(":"))
    found = [_samples(loaded[split], ".", f"hf:{name}/{split}", SourceSettings()) for split in wanted]
    return list(loaded), [_summary(samples) for samples in found]

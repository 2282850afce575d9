"""W&B's mode and host, for a user who is logged in to a stand-in server on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from jobs import run

KEY = "0" * 40
PROJECT = {"name": "lockstep", "entity": {"name": "team"}}
ANSWER = {"data": {"upsertBucket": {"bucket": {"id": "1", "name": "id", "displayName": "n", "project": PROJECT}}}}

# The tracker alone: test_tracking.py has it in a training.
ONE_RECORD = """
from pathlib import Path
from accelerate import PartialState
from lockstep.support import console
from lockstep.config.settings import TrainSettings
from lockstep.engine.saving.tracking import Trackers
console.configure()
PartialState()
folder = Path("run").resolve()
folder.mkdir()
(folder / "metrics.jsonl").touch()
trackers = Trackers()
trackers.start(TrainSettings(log_with=("wandb",)), folder, "id", 0)
trackers.record({"split": "train", "step": 1, "epoch": 1, "loss": 0.125})
trackers.close(0)
"""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers.get("Authorization"), body))
        answer = json.dumps(ANSWER).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def do_CONNECT(self):
        self.server.requests.append((self.path, None, b""))
        self.send_error(403)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(tmp_path):
    """It is the proxy as well, and forwards nothing, so a request for any other host ends here too."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests = []
    server.url = f"http://127.0.0.1:{server.server_port}"
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:{server.server_port}\n  login user\n  password {KEY}\n")
    server.environment = {"NETRC": str(tmp_path / "netrc"), "WANDB_CONFIG_DIR": str(tmp_path), "WANDB_SILENT": "true"}
    for name, value in {"http_proxy": server.url, "https_proxy": server.url, "no_proxy": "127.0.0.1"}.items():
        server.environment |= {name: value, name.upper(): value}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def after(command):
    """A prelude: one of wandb's own commands, which then leaves nothing but its files."""
    return f"""
import wandb, wandb.cli.cli
wandb.cli.cli.cli({command!r}, standalone_mode=False)
wandb.teardown()
"""


def track(host, folder, before, **environment):
    prelude = f"import os; del os.environ['WANDB_MODE']\n{before}{ONE_RECORD}"
    return run("--version", prelude=prelude, env=host.environment | environment, cwd=folder).ok()


@pytest.mark.parametrize("has_wandb_dir", [False, True])
def test_after_wandb_offline_nothing_is_uploaded(host, tmp_path, has_wandb_dir):
    (tmp_path / "scratch").mkdir()
    environment = {"WANDB_DIR": str(tmp_path / "scratch")} if has_wandb_dir else {}
    result = track(host, tmp_path, after(["offline"]), WANDB_BASE_URL=host.url, **environment)
    assert host.requests == []
    assert "wandb sync" in result.out and list(tmp_path.glob("run/wandb/offline-run-*"))


def test_after_wandb_disabled_nothing_is_logged(host, tmp_path):
    result = track(host, tmp_path, after(["disabled"]), WANDB_BASE_URL=host.url)
    assert host.requests == []
    assert "wandb enabled" in result.out and not (tmp_path / "run/wandb").exists()


def test_a_mode_that_is_set_between_two_fits_counts(host, tmp_path):
    before = "import wandb; wandb.setup(); os.environ['WANDB_MODE'] = 'dryrun'"
    result = track(host, tmp_path, before, WANDB_BASE_URL=host.url)
    assert host.requests == []
    assert "wandb sync" in result.out


def test_a_login_to_ones_own_host_is_found(host, tmp_path):
    (tmp_path / "netrc").unlink()
    result = track(host, tmp_path, after(["login", "--no-verify", "--host", host.url, KEY]))
    assert f"W&B: {host.url}/team/lockstep/runs/id" in result.out
    assert all(path.startswith("/") for path, _, _ in host.requests)
    keys = {authorization for path, authorization, _ in host.requests if path.endswith("/file_stream")}
    assert keys == {"Basic " + base64.b64encode(f"api:{KEY}".encode()).decode()}

"""moto's S3 server, on loopback."""

import itertools
import logging
import socket
import threading
import uuid
from pathlib import Path

import boto3
from jobs import free_port
from moto.server import create_backend_app
from werkzeug.serving import make_server

from lockstep.config.settings import SourceSettings
from lockstep.storage.staging import stage_locally


class Store:
    """A server that can go away and come back, refuse or drop requests, and tell what it got and sent."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.port, self.bucket = free_port(), f"b{uuid.uuid4().hex}"
        self.endpoint, self.url = f"http://127.0.0.1:{self.port}", f"s3://{self.bucket}"
        self.requests, self.refuses = [], lambda method, path: False
        self.sent_bytes = self.drops_every = self.dropped = 0
        self._parts, self._counting = itertools.count(), threading.Lock()
        self._moto = create_backend_app("s3")
        self.start()
        self.client = boto3.client("s3", endpoint_url=self.endpoint)
        self.client.create_bucket(Bucket=self.bucket)
        self.flags = ["--endpoint-url", self.endpoint]

    def _serve(self, environ, respond):
        request = (environ["REQUEST_METHOD"], environ["PATH_INFO"])
        if self.refuses(*request):
            respond("503 Slow Down", [])
            return [b"<Error><Code>SlowDown</Code><Message>key dummy-key-id is throttled</Message></Error>"]
        self.requests.append(request)
        return self._counted(environ, respond) if request[0] == "GET" else self._moto(environ, respond)

    def _counted(self, environ, respond):
        body = b"".join(self._moto(environ, respond))
        is_part = "HTTP_RANGE" in environ
        if is_part and self.drops_every and next(self._parts) % self.drops_every == 0:
            self.dropped += 1
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        with self._counting:
            self.sent_bytes += len(body) * (is_part or not environ["QUERY_STRING"])  # a listing is no data
        return [body]

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def put(self, key, content):
        from moto.s3.models import s3_backends

        s3_backends["123456789012"]["aws"].put_object(self.bucket, key, content)

    def keys(self, prefix):
        return [
            item["Key"] for item in self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix).get("Contents", [])
        ]

    def stage(self, key, cache):
        return Path(
            stage_locally(f"{self.url}/{key}", SourceSettings(cache_dir=str(cache), endpoint_url=self.endpoint))
        )

"""Opens a URL's file system, retries, and keeps credentials out of messages."""

import os
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from lockstep.support.errors import UsageError, brief, missing_extra

T = TypeVar("T")
RETRY_DELAYS_S = (0.5, 1.0, 2.0, 4.0, 8.0)
CREDENTIALS_REMEDY = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# An AWS key id, or the credential or signature of a signed request.
_SECRET_PATTERN = re.compile(r"\b(AKIA|ASIA)[A-Z0-9]{12,}|(?<=Credential=)[^&\s]+|(?<=Signature=)[^&\s]+")
_LONGEST_DESCRIPTION = 300


def lacks_credentials(error: BaseException) -> bool:
    return type(error).__name__ == "NoCredentialsError"  # by name, since botocore is optional


def _s3_options(endpoint_url: str | None, anonymous: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"endpoint_url": endpoint_url, "use_listings_cache": False}
    if anonymous:  # otherwise fsspec's own configuration decides
        options["anon"] = True
    options["config_kwargs"] = {
        # Retries are ours, so that they can be counted and cut short.
        "retries": {"total_max_attempts": 1},
        # Many S3-compatible stores reject the checksum headers that boto sends unasked.
        "request_checksum_calculation": "when_required",
    }
    return options


def open_url(url: str, endpoint_url: str | None, *, anonymous: bool = False) -> tuple[Any, str]:
    """The file system, and the path in it. `anonymous` sends S3 requests unsigned, as a public bucket allows."""
    import fsspec

    scheme, _, rest = url.partition("://")
    options: dict[str, Any] = {"skip_instance_cache": True}
    if scheme in ("s3", "s3a", "obs"):
        if scheme == "obs" and not (endpoint_url or os.environ.get("AWS_ENDPOINT_URL")):
            raise UsageError(f"{url} needs --endpoint-url, the address of the bucket's region.")
        url = f"s3://{rest}"
        options |= _s3_options(endpoint_url, anonymous)
    elif scheme == "file":
        options["auto_mkdir"] = True
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        if url.startswith("s3://"):
            raise missing_extra(url, "s3") from error
        raise UsageError(f"Cannot open {url}: {brief(error)}.") from error
    except ValueError as error:
        raise UsageError(f"Cannot open {url}: {brief(error)}. Use s3://, file:// or another fsspec scheme.") from error
    if url.startswith("s3://"):
        filesystem.retries = 1
    return filesystem, path.rstrip("/")


def describe(error: BaseException) -> str:
    """An error's text with no credentials: servers quote the key id in some answers."""
    if lacks_credentials(error):
        return f"there are no credentials. {CREDENTIALS_REMEDY}"
    text = f"{type(error).__name__}: {error}"
    for variable in _SECRET_VARIABLES:
        if secret := os.environ.get(variable):
            text = text.replace(secret, "***")
    text = _SECRET_PATTERN.sub("***", text)
    return text.splitlines()[0][:_LONGEST_DESCRIPTION]


def with_retries(action: Callable[[], T]) -> T:
    for delay in RETRY_DELAYS_S:
        try:
            return action()
        except (FileNotFoundError, PermissionError):
            raise
        except Exception as error:
            if "Credentials" in type(error).__name__:
                raise
            time.sleep(delay)
    return action()


def list_files(filesystem: Any, path: str) -> dict[str, dict[str, Any]]:
    """The files under `path`, by their path from there."""
    try:
        found = filesystem.find(path, detail=True)
    except FileNotFoundError:
        return {}
    prefix = path + "/"
    return {
        name.removeprefix(prefix): info
        for name, info in sorted(found.items())
        if name.startswith(prefix) and info["type"] == "file" and not name.endswith("/")
    }

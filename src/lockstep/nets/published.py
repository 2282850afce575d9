"""Model folders on the Hugging Face Hub and in W&B."""

import atexit
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from lockstep.formats.ownership import CARD, LAYERS, MODEL_CONFIG, PROCESSOR, WEIGHTS
from lockstep.support.errors import RunError, UsageError, brief
from lockstep.support.files import read_json, write_json

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_ARTIFACT = re.compile(r"(?:wandb:(.+))|((?:[\w.-]+/){1,2}[\w.-]+:[\w.-]+)")  # [ENTITY/]PROJECT/NAME:ALIAS
_OF_THE_DATA = ("holdout", "splits")  # in config.json: hashes of images and of their paths


def fetch_from_hub(spec: str) -> Path:
    from timm.models._hub import download_from_hf

    try:
        download_from_hf(spec.partition(":")[2], MODEL_CONFIG)
        return Path(download_from_hf(spec.partition(":")[2], WEIGHTS)).parent
    except Exception as error:
        raise UsageError(f"Cannot download {spec}: {brief(error)}. Check the name and the network.") from error


def _fetch_artifact(name: str) -> Path:
    import wandb

    folder = tempfile.mkdtemp(prefix="lockstep-")  # W&B has a cache of its own
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        return Path(wandb.Api().artifact(name, type="model").download(folder))
    except Exception as error:
        raise UsageError(
            f"Cannot download the W&B artifact {name}: {brief(error)}. Check the name, and run `wandb login`."
        ) from error


def fetch_model(location: str) -> Path:
    """A local path stays as it is."""
    if not os.path.exists(location):
        if location.startswith(HUB_PREFIXES):
            return fetch_from_hub(location)
        if match := _ARTIFACT.fullmatch(location):
            return _fetch_artifact(match[1] or match[2])
    return Path(location)


def push_model(folder: Path, repository: str, *, is_public: bool) -> str:
    """Returns the repository's address, and who can see it. The features of training images stay behind too."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
    from huggingface_hub.errors import HFValidationError

    api = HfApi()
    config = {key: value for key, value in read_json(folder / MODEL_CONFIG).items() if key not in _OF_THE_DATA}
    with tempfile.TemporaryDirectory() as scratch:
        write_json(Path(scratch, MODEL_CONFIG), config)
        files = {name: folder / name for name in (WEIGHTS, CARD, LAYERS, PROCESSOR) if (folder / name).is_file()}
        files[MODEL_CONFIG] = Path(scratch, MODEL_CONFIG)
        try:
            url = api.create_repo(repository, private=not is_public, exist_ok=True)
            is_private = api.model_info(url.repo_id).private
            if not (is_private or is_public):
                raise UsageError(f"{repository} exists, and is public. Give --public, or another --repo.")
            stale = {LAYERS, PROCESSOR}.intersection(api.list_repo_files(url.repo_id)) - files.keys()
            changes: list[Any] = [
                *(CommitOperationAdd(*pair) for pair in files.items()),
                *map(CommitOperationDelete, stale),
            ]
            api.create_commit(url.repo_id, changes, commit_message="Upload a model trained with Lockstep")
        except UsageError:
            raise
        except HFValidationError as error:
            raise UsageError(f"--repo {repository} is no name for the Hub: {brief(error)} Give USER/NAME.") from error
        except Exception as error:
            raise RunError(
                f"Cannot upload to {repository}: {brief(error)}. Check the network, and run `hf auth login` with a "
                "token that may write there."
            ) from error
    return f"{url}, which is {'private' if is_private else 'public'}"

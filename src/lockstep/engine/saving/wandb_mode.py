"""Whether W&B uploads, logs offline or is off, by wandb's own settings and login."""

import configparser
import os

_ALIASES = {"run": "online", "dryrun": "offline"}
_LOCAL_MODES = ("offline", "disabled")


def _asked_mode() -> str:
    import wandb

    settings = wandb.setup().settings
    # wandb reads the environment once a process, and a caller may change it between two fits.
    if mode := os.environ.get("WANDB_MODE"):
        return mode
    # `wandb offline` writes under $WANDB_DIR, but wandb reads its files before it looks at that variable.
    workspace = configparser.ConfigParser()
    workspace.read(settings.settings_workspace)
    written = workspace.get("default", "mode", fallback="")
    return written if written in _LOCAL_MODES else settings.mode


def wandb_mode() -> str:
    """A `mode` for `wandb.init`, under which it never prompts."""
    import wandb

    asked = _asked_mode()
    mode = _ALIASES.get(asked, asked)
    if mode in _LOCAL_MODES:
        return mode
    # Online with no login, wandb would wait at a prompt for ever.
    return mode if wandb.login(prompt=False, verify=False) else "offline"

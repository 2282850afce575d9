"""`lockstep push`."""

from collections.abc import Sequence

from lockstep.cli import run_command
from lockstep.config.commands import PushSettings
from lockstep.config.parsing import parse_flags
from lockstep.config.task_kinds import task_kind
from lockstep.support.errors import UsageError


def _command(argv: Sequence[str]) -> int:
    settings = PushSettings(**parse_flags(PushSettings, argv, "push"))
    if not (settings.checkpoint and settings.repo) or settings.more_checkpoints:
        raise UsageError("Give one run or model folder as --checkpoint, and USER/NAME as --repo.")
    from lockstep.nets.folder import find_model_folder, read_config
    from lockstep.nets.published import push_model

    folder = find_model_folder(settings.checkpoint)
    if not task_kind(task := read_config(folder)["task"]).takes("model"):
        raise UsageError(f"{folder} holds a {task} model, with words of its training data. Upload it with `hf upload`.")
    print(f"Uploaded {folder} to {push_model(folder, settings.repo, is_public=settings.public)}")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()

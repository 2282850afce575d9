"""The recipe that a conversion builds, and its account of each of timm's flags."""

from collections.abc import Iterator, Mapping
from typing import Any

from lockstep.config.fields import flag, settings_of
from lockstep.config.settings import TrainSettings
from lockstep.migration.timm_flags import FLAGS, Fate


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return " ".join(map(_shown, value)) if isinstance(value, tuple) else str(value)


class Ledger:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        self.recipe: dict[str, Any] = {}
        self.fates: dict[str, tuple[Fate, str]] = {}
        self.written_defaults: list[str] = []

    def __getitem__(self, name: str) -> Any:
        """The value that timm's script would use."""
        return self.given.get(name, FLAGS[name].default)

    def _is_default(self, name: str) -> bool:
        return name in FLAGS and (self[name] or None) == (FLAGS[name].default or None)

    def carry(self, *names: str, note: str = "", **settings: Any) -> None:
        """`names` are timm's flags that gave these settings. The recipe leaves out what is Lockstep's default too."""
        known = settings_of(TrainSettings)
        settings = {name: value for name, value in settings.items() if value not in (None, "", ())}
        differing = {name: value for name, value in settings.items() if value != known[name].default}
        self.recipe |= differing
        described = ", ".join(f"{name}: {_shown(value)}" for name, value in settings.items())
        if asked := [name for name in names if name in self.given]:
            text = f"{described} ({note})" if note else described
            self.fates |= dict.fromkeys(asked, (Fate.CARRIED, text or "left open, as in timm"))
        else:
            self.written_defaults += [f"{name}: {_shown(value)}" for name, value in differing.items()]

    def carry_if(self, is_read: object, *names: str, otherwise: str) -> None:
        """Flags of the same name, which timm reads only beside another."""
        for name in names:
            if is_read:
                self.carry(name, **{name: self[name]})
            else:
                self.pass_over(name, why=f"timm does not read it {otherwise}")

    def pass_over(self, *names: str, why: str) -> None:
        self.fates |= {name: (Fate.NOT_NEEDED, why) for name in names if name in self.given}

    def refuse(self, name: str, why: str) -> None:
        if self._is_default(name):
            self.pass_over(name, why="it has timm's default, which asks for nothing")
        else:
            self.fates[name] = (Fate.UNSUPPORTED, why)

    def named(self, fate: Fate) -> list[str]:
        return [name for name, (own, _) in self.fates.items() if own is fate]

    def lines(self) -> Iterator[str]:
        """The three lists. Flags with one explanation share a line."""
        for fate in Fate:
            by_text: dict[str, list[str]] = {}
            for name in self.named(fate):
                by_text.setdefault(self.fates[name][1], []).append("DIR" if name == "data" else flag(name))
            joint = " -> " if fate is Fate.CARRIED else ": "
            entries = [f"{', '.join(flags)}{joint}{text}" for text, flags in by_text.items()]
            if fate is Fate.CARRIED and self.written_defaults:
                entries.append(f"timm's defaults{joint}{', '.join(self.written_defaults)}")
            yield f"{fate.value}:"
            yield from (f"  {entry}" for entry in entries or ["nothing"])

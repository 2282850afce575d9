"""Signals and time limits: every process stops at the same update, in time to save."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch import nn

from lockstep.engine.hardware.ranks import Ranks

OUT_OF_TIME = 75
# The one-process launcher kills 5 s after SIGTERM. An update gets this long to finish; the save gets the rest.
_PATIENCE_S = 1.0
_TICK_S = 0.1


class Stopped(BaseException):
    """Not an Exception, so that no library's `except Exception` swallows it."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code

    @property
    def reason(self) -> str:
        return "--max-time" if self.exit_code == OUT_OF_TIME else signal.Signals(self.exit_code - 128).name


def stopping_time(started: float, limit_s: float) -> float:
    """Leaves a tenth of the limit for the save and the exit: at least 4 s or half, and at most 2 minutes."""
    return started + limit_s - min(max(limit_s / 10, min(4, limit_s / 2)), 120)


class StopRequest:
    """Remembers a signal until `check` can act on it. Outside its `with` block it only keeps the deadline."""

    def __init__(self, ranks: Ranks, deadline: float | None = None) -> None:
        self._ranks, self._deadline = ranks, deadline
        self._code, self._since = 0, 0.0
        self._interruptible = False
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
                self._handlers[number] = signal.signal(number, self._on_signal)
            if self._deadline is not None:
                signal.setitimer(signal.ITIMER_REAL, max(self._deadline - time.monotonic(), _TICK_S), _TICK_S)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handlers:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _on_signal(self, number: int, _: object) -> None:
        if number != signal.SIGALRM and not self._code:
            self._code, self._since = 128 + number, time.monotonic()
            signal.setitimer(signal.ITIMER_REAL, _TICK_S, _TICK_S)
        if self._interruptible and self._urgency() == 2:
            self._interruptible = False
            raise Stopped(self._code)

    def _urgency(self) -> int:
        """0: go on. 1: stop after this update. 2: abandon it."""
        now = time.monotonic()
        if not self._code and self._deadline is not None and now >= self._deadline:
            self._code, self._since = OUT_OF_TIME, self._deadline
        return 0 if not self._code else 1 if now - self._since < _PATIENCE_S else 2

    def check(self) -> None:
        """Every process must call this at the same points."""
        urgency, code = self._ranks.largest(self._urgency(), self._code)
        if urgency:
            raise Stopped(code)

    def check_if_alone(self) -> None:
        if self._ranks.count == 1:
            self.check()

    @contextlib.contextmanager
    def voting(self, starts_update: bool) -> Iterator[None]:
        """The processes agree while the block runs, so that none waits for the votes. A stop comes at its end.

        Any request drops an update in its first pass. Later, and on a lone process, which looks before it starts one,
        only an urgent request does.
        """
        result = self._ranks.begin_largest(self._urgency(), self._code)
        yield
        urgency, code = result()
        if urgency == 2 or (urgency and starts_update and self._ranks.count > 1):
            raise Stopped(code)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Work that may be dropped at any line. Only a lone process may: others would wait for it in a collective."""
        self._interruptible = self._ranks.count == 1
        try:
            yield
        finally:
            self._interruptible = False

    def reach_into_backward(self, network: nn.Module) -> None:
        """Python runs signal handlers only between its own lines, so these hooks give a backward pass some."""
        for parameter in network.parameters():
            if parameter.requires_grad and parameter.ndim > 1 and parameter.is_cpu and self._ranks.count == 1:
                parameter.register_post_accumulate_grad_hook(lambda _: None)

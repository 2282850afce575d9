"""Signals and time limits: every process stops at the same update, in time to save."""

import contextlib
import enum
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch import nn

from lockstep.engine.hardware.ranks import Ranks

OUT_OF_TIME = 75
_SIGNAL_EXIT_BASE = 128  # as in a shell, the exit code is this plus the signal's number
# The one-process launcher kills 5 s after SIGTERM. An update gets this long to finish; the save gets the rest.
_PATIENCE_S = 1.0
_TICK_S = 0.1


class _Urgency(enum.IntEnum):
    """Ordered, since the processes act on the largest."""

    GO_ON = 0
    FINISH_UPDATE = 1
    ABANDON_UPDATE = 2


class Stopped(BaseException):
    """Not an Exception, so that no library's `except Exception` swallows it."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code

    @property
    def reason(self) -> str:
        if self.exit_code == OUT_OF_TIME:
            return "--max-time"
        return signal.Signals(self.exit_code - _SIGNAL_EXIT_BASE).name


def stopping_time(started: float, limit_s: float) -> float:
    """Leaves a tenth of the limit for the save and the exit: at least 4 s or half, and at most 2 minutes."""
    shortest_reserve_s = min(4, limit_s / 2)
    reserve_s = min(max(limit_s / 10, shortest_reserve_s), 120)
    return started + limit_s - reserve_s


class StopRequest:
    """Remembers a signal until `check` can act on it. Outside its `with` block it only keeps the deadline."""

    def __init__(self, ranks: Ranks, deadline: float | None = None) -> None:
        self._ranks = ranks
        self._deadline = deadline
        self._exit_code = 0  # until a stop is requested
        self._requested_at = 0.0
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
        """SIGALRM is the timer's tick, which brings a pending request back here until it has become urgent."""
        if number != signal.SIGALRM and not self._exit_code:
            # The time comes first: a handler that ran between these lines would take the request for an old one.
            self._requested_at = time.monotonic()
            self._exit_code = _SIGNAL_EXIT_BASE + number
            signal.setitimer(signal.ITIMER_REAL, _TICK_S, _TICK_S)
        if self._interruptible and self._urgency() == _Urgency.ABANDON_UPDATE:
            self._interruptible = False
            raise Stopped(self._exit_code)

    def _urgency(self) -> _Urgency:
        now = time.monotonic()
        if not self._exit_code and self._deadline is not None and now >= self._deadline:
            self._requested_at = self._deadline
            self._exit_code = OUT_OF_TIME
        if not self._exit_code:
            return _Urgency.GO_ON
        if now - self._requested_at < _PATIENCE_S:
            return _Urgency.FINISH_UPDATE
        return _Urgency.ABANDON_UPDATE

    def check(self) -> None:
        """Every process must call this at the same points."""
        urgency, exit_code = self._ranks.largest(self._urgency().value, self._exit_code)
        if urgency != _Urgency.GO_ON:
            raise Stopped(exit_code)

    def check_if_alone(self) -> None:
        if self._ranks.count == 1:
            self.check()

    @contextlib.contextmanager
    def voting(self, starts_update: bool) -> Iterator[None]:
        """The processes agree while the block runs, so that none waits for the votes. A stop comes at its end.

        An urgent request always drops the update. With several processes, any request drops it in its first pass.
        A lone process has no need of that, since it checks before it starts an update.
        """
        result = self._ranks.begin_largest(self._urgency().value, self._exit_code)
        yield
        urgency, exit_code = result()
        if urgency == _Urgency.ABANDON_UPDATE:
            raise Stopped(exit_code)
        if urgency == _Urgency.FINISH_UPDATE and starts_update and self._ranks.count > 1:
            raise Stopped(exit_code)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Work that may be dropped at any line. Only a lone process may: others would wait for it in a collective."""
        self._interruptible = self._ranks.count == 1
        try:
            yield
        finally:
            self._interruptible = False

    def reach_into_backward(self, network: nn.Module) -> None:
        """Python runs signal handlers only between its own lines, so empty hooks let them run in a backward pass."""
        for parameter in network.parameters():
            if parameter.requires_grad and parameter.ndim > 1 and parameter.is_cpu and self._ranks.count == 1:
                parameter.register_post_accumulate_grad_hook(lambda _: None)

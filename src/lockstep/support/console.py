"""Log lines and progress: a bar on a terminal, plain lines in a pipe."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

log = logging.getLogger("lockstep")
log.propagate = False
log.setLevel(logging.INFO)

_PLAIN_LINE_INTERVAL_S = 15.0
_REDRAW_INTERVAL_S = 0.1
_LONGEST_DURATION_S = timedelta(days=timedelta.max.days).total_seconds()
_PIPED_TABLE_WIDTH = 160


class _Output(logging.Handler):
    """Prints each record, and copies it to the run's log, including those from before that was open."""

    def __init__(self) -> None:
        super().__init__()
        self.to_stderr = False
        self.file: Path | None = None
        self.backlog: list[str] | None = None

    @property
    def stream(self) -> IO[str]:
        # Looked up each time: a live progress bar replaces the stream to keep lines above itself.
        return sys.stderr if self.to_stderr else sys.stdout

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if record.levelno == logging.WARNING:
            line = f"warning: {line}"
        line = printable(line)
        # A closed pipe or a full disk must not turn a log line into a crash.
        with contextlib.suppress(OSError):
            print(line, file=self.stream, flush=True)
        self.keep(line)

    def keep(self, line: str) -> None:
        if self.file is not None:
            with contextlib.suppress(OSError), open(self.file, "a", encoding="utf-8") as file:
                file.write(line + "\n")
        elif self.backlog is not None:
            self.backlog.append(line)


_output = _Output()
log.addHandler(_output)
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), 127) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """File and class names can hold terminal escapes, and bytes that are not UTF-8."""
    return text.translate(_ESCAPES).encode("utf-8", "backslashreplace").decode()


def configure(speak: bool = True, to_stderr: bool = False) -> None:
    """Starts a command's log. Only one process of a job speaks."""
    log.setLevel(logging.INFO if speak else logging.CRITICAL)
    _output.to_stderr = to_stderr
    _output.backlog = []


@contextlib.contextmanager
def copy_log_to(file: Path) -> Iterator[None]:
    _output.file = file
    for line in _output.backlog or ():
        _output.keep(line)
    _output.backlog = None
    try:
        yield
    except Exception as error:
        _output.keep(printable(f"error: {error}"))
        raise
    finally:
        _output.file = None


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, _LONGEST_DURATION_S))))


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1f}"
    return printable(str(value))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is text, and the rest are numbers."""
    from rich import box, console, table, text

    shown = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(columns):
        justify: console.JustifyMethod = "left" if index == 0 else "right"
        shown.add_column(text.Text(printable(name)), justify=justify, overflow="fold")
    for row in rows:
        shown.add_row(*(text.Text(_cell_text(cell)) for cell in row))
    width = None if _output.stream.isatty() else _PIPED_TABLE_WIDTH
    console.Console(file=_output.stream, width=width).print(shown)


class Progress:
    """Shows speed and time left. With `plain_lines` off, the caller's own log lines serve in a pipe."""

    def __init__(self, title: str, total: int, unit: str = "images", done: int = 0, plain_lines: bool = True) -> None:
        self.title = title
        self.total = total
        self.unit = unit
        self.done = done
        self._plain_lines = plain_lines
        self._done_at_start = done
        self._started_at = time.monotonic()
        self._shown_at = self._started_at
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        if _output.stream.isatty() and log.isEnabledFor(logging.INFO):
            from rich import console, progress

            # No refresh thread: one that held a lock while loader workers were forked would hang them.
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TextColumn("{task.fields[status]}", markup=False),
                console=console.Console(stderr=_output.to_stderr),
                auto_refresh=False,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task(self.title, total=self.total, completed=self.done, status="")
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    @property
    def _rate(self) -> float:
        return (self.done - self._done_at_start) / max(time.monotonic() - self._started_at, 1e-9)

    @property
    def time_left(self) -> str:
        if not self._rate:
            return "?"
        return duration((self.total - self.done) / self._rate)

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        interval = _PLAIN_LINE_INTERVAL_S if self._bar is None else _REDRAW_INTERVAL_S
        if now - self._shown_at < interval:
            return
        self._shown_at = now
        status = f"{self.done / max(self.total, 1):.0%}  {self._rate:,.0f} {self.unit}/s  {self.time_left} left"
        if self._bar is not None:
            self._bar.update(self._task, description=self.title, completed=self.done, status=status, refresh=True)
        elif self._plain_lines:
            log.info(f"{self.title}  {status}")

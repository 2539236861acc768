"""Progress on stderr: bars in a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import rich.console
import rich.live
import rich.progress
import rich.table

from ...base.digits import score_text
from ...plugin.listeners import ListenerRef, Listeners

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_UPDATES = 0.5


class Screen:
    """One display for all the runs of a command, and the plugins that it logs their epochs to."""

    def __init__(self, *, quiet: bool = False, log_to: ListenerRef = ()) -> None:
        self.listeners = Listeners(log_to)
        self.console = rich.console.Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self.bars = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TextColumn(
                "{task.description}", markup=False, table_column=rich.table.Column(overflow="fold")
            ),
            console=self.console,
        )
        self.has_bars = not quiet and sys.stderr.isatty()
        self.said: dict[str, object] = {}

    def say(self, message: str) -> None:
        self.console.print(message)

    def __enter__(self) -> Self:
        # A restarted `Live` would erase as many lines as it last showed, so make a new one.
        self.live = rich.live.Live(
            self.bars,
            console=self.console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        if self.has_bars:
            self.live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.live.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hide the bars while something goes to stdout, which may be the same terminal."""
        self.__exit__()
        yield
        self.__enter__()


class ProgressLine:
    """One run's messages and progress bar. It has a label if several runs share the screen."""

    def __init__(self, screen: Screen, label: str = "") -> None:
        self.screen, self.label = screen, label
        self.prefix = f"{label}: " if label else ""
        self.bar: rich.progress.TaskID | None = None
        self.last_said = time.monotonic()

    def say(self, message: str) -> None:
        self.screen.say(self.prefix + message)
        self.last_said = time.monotonic()

    def say_once(self, message: str) -> None:
        """Print a message that several runs share, unless one of them has."""
        if self.screen.said.setdefault(message, mark := object()) is mark:
            self.screen.say(message)

    def introduce(self, label: str, remark: str) -> None:
        if remark or not self.label:
            self.screen.say(": ".join(filter(None, [self.label or label, remark])))

    def log(self, message: str) -> None:
        """Print a routine message, unless the bars of several runs are on the screen."""
        if not self.screen.has_bars or not self.label:
            self.say(message)

    def tell_listeners(
        self, folder: Path, config: Mapping[str, Any], history: Sequence[Mapping[str, float]]
    ) -> None:
        self.screen.listeners.after_epoch(folder, config, history)

    def show(self, done: int, total: int, where: str) -> None:
        bars = self.screen.bars
        if self.screen.has_bars:
            self.bar = bars.add_task("") if self.bar is None else self.bar
            bars.update(self.bar, completed=done, total=total, description=self.prefix + where)
        elif time.monotonic() - self.last_said > _SECONDS_BETWEEN_LINES:
            self.say(where)

    def close(self) -> None:
        if self.bar is not None:
            self.screen.bars.remove_task(self.bar)
            self.bar = None


class Progress:
    """Counts a run's batches and reports them to its line, which may be in another process."""

    def __init__(
        self, line: ProgressLine | None = None, *, quiet: bool = False, log_to: ListenerRef = ()
    ) -> None:
        self.line = line or ProgressLine(Screen(quiet=quiet, log_to=log_to))
        self.own_screen = nullcontext() if line else self.line.screen

    def say(self, message: str) -> None:
        self.line.say(message)

    @contextmanager
    def training(self, epochs_done: int, epochs: int, batches: int) -> Iterator[None]:
        self.epochs, self.batches = epochs, batches
        self.first = self.done = epochs_done * batches
        self.started, self.last_shown = time.monotonic(), -_SECONDS_BETWEEN_UPDATES
        with self.own_screen, closing(self.line):
            yield

    def advance(self) -> None:
        epoch, batch = divmod(self.done, self.batches)
        self.done += 1
        if time.monotonic() - self.last_shown >= _SECONDS_BETWEEN_UPDATES:
            self.last_shown = time.monotonic()
            where = f"epoch {epoch + 1}/{self.epochs}  batch {batch + 1}/{self.batches}"
            self.line.show(self.done, self.epochs * self.batches, f"{where}  {self._time_left()}")

    def finish_epoch(self, row: Mapping[str, float], metric: str) -> None:
        self.done = int(row["epoch"]) * self.batches  # A solved epoch is a single step.
        self.line.log(
            f"epoch {row['epoch']}/{self.epochs}  loss {row['train_loss']:.4f}  "
            f"valid {metric} {score_text(row['valid'])}  {self._time_left()}"
        )

    def _time_left(self) -> str:
        pace = (time.monotonic() - self.started) / max(1, self.done - self.first)
        return f"{timedelta(seconds=round(pace * (self.epochs * self.batches - self.done)))} left"

"""Progress on stderr: a bar in a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import rich.console
import rich.progress

_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, *, quiet: bool = False) -> None:
        self.console = rich.console.Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self.bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=quiet or not sys.stderr.isatty(),
        )

    def say(self, message: str) -> None:
        self.console.print(message)
        self.last_line = time.monotonic()

    @contextmanager
    def training(self, epochs_done: int, epochs: int, batches: int) -> Iterator[None]:
        self.epochs, self.batches = epochs, batches
        self.first = self.done = epochs_done * batches
        self.started = self.last_line = time.monotonic()
        self.line = self.bar.add_task("", total=epochs * batches, completed=self.done)
        try:
            with self.bar:
                yield
        finally:
            self.bar.remove_task(self.line)

    def advance(self) -> None:
        epoch, batch = divmod(self.done, self.batches)
        self.done += 1
        where = f"epoch {epoch + 1}/{self.epochs}  batch {batch + 1}/{self.batches}  {self._left()}"
        if not self.bar.disable:
            self.bar.update(self.line, completed=self.done, description=where)
        elif time.monotonic() - self.last_line > _SECONDS_BETWEEN_LINES:
            self.say(where)

    def finish_epoch(self, row: Mapping[str, float], metric: str) -> None:
        self.say(
            f"epoch {row['epoch']}/{self.epochs}  loss {row['train_loss']:.4f}  "
            f"valid {metric} {row['valid']:.2f}  {self._left()}"
        )

    def _left(self) -> str:
        pace = (time.monotonic() - self.started) / max(1, self.done - self.first)
        return f"{timedelta(seconds=round(pace * (self.epochs * self.batches - self.done)))} left"

"""A pool that runs jobs on worker processes, and retries the job of a worker that dies."""

import collections
import contextlib
import functools
import io
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import cloudpickle
import torch

from ...base.errors import RunError, UserError
from ...base.sources import Source
from ...plugin.component import Component
from ...plugin.registry import installed
from ..store.files import FolderLocked
from .worker import CALL, RAISE, RETURN, WorkerLost, WorkerProcess, thread_limits, value_of

MOST_JOBS = 256
_ATTEMPTS = 3
T = TypeVar("T")


class Worker(Protocol):
    """A `WorkerProcess`, on this machine or behind a Ray actor."""

    def wait_until_ready(self) -> None: ...
    def exchange(self, message: bytes) -> bytes: ...
    def stop(self) -> None: ...


Slot = Callable[[], Worker]
"""A share of a machine. Calling it starts a worker there, and does not wait for it."""
Call = Callable[..., Any]
"""`call(work, *targets)` returns `work(*targets)`, run in a worker with proxies of the targets."""


@contextlib.contextmanager
def open_slots(
    devices: Sequence[str], jobs: int | None = None, ray: str | None = None
) -> Iterator[list[Slot]]:
    """Yield the slots for jobs on these devices. No slots means in this process."""
    if jobs is not None and not 0 <= jobs <= MOST_JOBS:
        raise UserError(f"jobs = {jobs}: expected 0 to {MOST_JOBS}.")
    if ray is not None:
        from .cluster import cluster_slots

        with cluster_slots(ray, jobs) as slots:
            yield slots
        return
    # A grid gets a worker even without `jobs`, so that a crash in one cell spares the others.
    count = int(len(devices) > 1) if jobs is None else min(jobs, len(devices))
    gpus = [] if count < 2 or any(":" in device for device in devices) else _visible_gpus()
    yield [
        functools.partial(
            WorkerProcess,
            thread_limits(torch.get_num_threads() // count)
            | ({"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]} if gpus else {}),
        )
        for number in range(count)
    ]


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else list(map(str, range(count)))


def run_in_pool(
    function: Callable[[int, Call], T], count: int, slots: Sequence[Slot], say: Callable[..., None]
) -> Generator[tuple[int, T | Exception], None, None]:
    """Run `function(number, call)` for each number below `count`, one on each slot at a time.

    Yields each number with its result or exception, in the order in which they end.
    `say(number, message)` reports a retry. Closing the generator stops the workers.
    """
    pool = _Pool(function, count, say)
    try:
        yield from pool.run_on_workers(slots) if slots else pool.run_in_process()
    finally:
        pool.stop()


class _Pool:
    """A queue of job numbers, and one thread for each slot that takes jobs from it."""

    def __init__(
        self, function: Callable[[int, Call], Any], count: int, say: Callable[..., None]
    ) -> None:
        self.function, self.count, self.say = function, count, say
        self.waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.ended: queue.SimpleQueue[tuple[int | None, Any]] = queue.SimpleQueue()
        self.losses: collections.Counter[int] = collections.Counter()
        self.locked: dict[int, FolderLocked] = {}
        self.stopping = threading.Event()
        self.threads: list[threading.Thread] = []
        self.workers: dict[threading.Thread, Worker] = {}
        for number in range(count):
            self.waiting.put(number)

    def run_in_process(self) -> Iterator[tuple[int, Any]]:
        while not self.waiting.empty():
            with contextlib.redirect_stdout(sys.stderr):  # Keep stdout for results.
                self._attempt_next(lambda work, *targets: work(*targets))
            if not self.ended.empty():
                yield self.ended.get()  # type: ignore[misc]

    def run_on_workers(self, slots: Sequence[Slot]) -> Iterator[tuple[int, Any]]:
        for slot in slots:
            thread = threading.Thread(target=self._serve, args=[slot], daemon=True)
            thread.start()
            self.threads.append(thread)
        left, alive = self.count, len(slots)
        while left:
            number, outcome = self.ended.get()
            if number is not None:
                left -= 1
                yield number, outcome
            elif not (alive := alive - 1):
                raise RunError(f"No worker is left: {outcome}. The same command resumes.")

    def stop(self) -> None:
        self.stopping.set()
        for _ in self.threads:
            self.waiting.put(None)
        for worker in list(self.workers.values()):
            worker.stop()
        # A thread may be writing a file, or waiting in Ray, which would crash at its shutdown.
        for thread in self.threads:
            thread.join()

    def _serve(self, slot: Slot) -> None:
        try:
            while not self.stopping.is_set():
                self._feed(slot())
        except Exception as error:
            self.ended.put((None, error))

    def _feed(self, worker: Worker) -> None:
        """Give a worker jobs until it is lost. One that never gets ready closes its slot."""
        self.workers[threading.current_thread()] = worker
        try:
            if not self.stopping.is_set():
                worker.wait_until_ready()
            with contextlib.suppress(WorkerLost):
                while not self.stopping.is_set():
                    self._attempt_next(functools.partial(_call, worker))
        finally:
            del self.workers[threading.current_thread()]
            worker.stop()

    def _attempt_next(self, call: Call) -> None:
        number = self.waiting.get()
        if number is None:
            return
        while number in self.locked and self.locked[number].is_still_locked():
            if self.stopping.wait(1):
                return
        try:
            self.ended.put((number, self.function(number, call)))
        except FolderLocked as locked:
            if self.count == 1:
                self.ended.put((number, locked))
                return
            self.say(number, f"{locked} Coming back to it later.")
            self.locked[number] = locked
            self.waiting.put(number)
        except WorkerLost as lost:
            self.losses[number] += 1
            if self.losses[number] == _ATTEMPTS:
                self.ended.put((number, RunError(f"{lost}, in the last of {_ATTEMPTS} attempts.")))
            elif not self.stopping.is_set():
                self.say(number, f"{lost}. Trying again later.")
                self.waiting.put(number)
            raise
        except Exception as error:
            self.ended.put((number, error))


def _call(worker: Worker, work: Callable[..., Any], *targets: Any) -> Any:
    """Run `work` in a worker, and serve the calls of its proxies until it ends."""
    packed = io.BytesIO()
    pickler = _PluginPickler(packed)
    pickler.dump((work, len(targets)))
    message = pickle.dumps((pickler.imported_sources, packed.getvalue()))
    kind, content = pickle.loads(worker.exchange(message))
    while kind == CALL:
        target, method, arguments = content
        try:
            answer = RETURN, getattr(targets[target], method)(*arguments)
        except (UserError, RunError) as error:
            answer = RAISE, error
        except Exception as error:  # The worker waits for an answer, whatever has happened.
            answer = RAISE, RunError(f"{type(error).__name__}: {error}")
        kind, content = pickle.loads(worker.exchange(pickle.dumps(answer)))
    return value_of(kind, content)


class _PluginPickler(cloudpickle.Pickler):
    """Pickles the components of uninstalled files by value, and collects their local imports."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.imported_sources: dict[str, Source] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, Component):
            module = sys.modules.get(value.__module__)
            is_installed = value in installed().components.values()
            if module and not module.__package__ and not is_installed:
                cloudpickle.register_pickle_by_value(module)
                self.imported_sources |= value.imported_sources
        return super().reducer_override(value)

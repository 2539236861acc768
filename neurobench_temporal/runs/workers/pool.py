"""Spreads work over worker processes, and goes on when one of them dies."""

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
from .worker import ASKS, RAISES, RETURNS, WorkerLost, WorkerProcess, thread_limits

MOST_JOBS = 256
_ATTEMPTS = 3
T = TypeVar("T")


class Worker(Protocol):
    def wait_until_ready(self) -> None: ...
    def exchange(self, message: bytes) -> bytes: ...
    def stop(self) -> None: ...


Slot = Callable[[], Worker]
"""A share of a machine. Calling it starts a worker there, and does not wait for it."""
Call = Callable[..., Any]
"""`call(work, *hosts)` gives `work(*hosts)`. `work` runs in a worker, and the hosts stay here."""


@contextlib.contextmanager
def open_slots(
    devices: Sequence[str], jobs: int | None = None, ray: str | None = None
) -> Iterator[list[Slot]]:
    """Where to do pieces of work that ask for these devices. No slots means in this process."""
    if jobs is not None and not 0 <= jobs <= MOST_JOBS:
        raise UserError(f"jobs = {jobs}: expected 0 to {MOST_JOBS}.")
    if ray is not None:
        from .cluster import cluster_slots

        with cluster_slots(ray, jobs) as slots:
            yield slots
        return
    # Even one at a time, a run that crashes must not take the others with it.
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
    """Yield each number below `count` with `function(number, call)` or its error, as they end.

    `say(number, message)` tells of a delay. Closing the generator stops the workers.
    """
    pool = _Pool(function, count, say)
    try:
        yield from pool.on_workers(slots) if slots else pool.here()
    finally:
        pool.stop()


class _Pool:
    def __init__(
        self, function: Callable[[int, Call], Any], count: int, say: Callable[..., None]
    ) -> None:
        self.function, self.count, self.say = function, count, say
        self.waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.ended: queue.SimpleQueue[tuple[int | None, Any]] = queue.SimpleQueue()
        self.losses: collections.Counter[int] = collections.Counter()
        self.busy: dict[int, FolderLocked] = {}
        self.stopping = threading.Event()
        self.threads: list[threading.Thread] = []
        self.workers: dict[threading.Thread, Worker] = {}
        for number in range(count):
            self.waiting.put(number)

    def here(self) -> Iterator[tuple[int, Any]]:
        while not self.waiting.empty():
            with contextlib.redirect_stdout(sys.stderr):  # What a plugin prints is no result.
                self._attempt_next(lambda work, *hosts: work(*hosts))
            if not self.ended.empty():
                yield self.ended.get()  # type: ignore[misc]

    def on_workers(self, slots: Sequence[Slot]) -> Iterator[tuple[int, Any]]:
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
        # A thread may be writing a file, or be in a call of Ray, which crashes if it is shut down.
        for thread in self.threads:
            thread.join()

    def _serve(self, slot: Slot) -> None:
        try:
            while not self.stopping.is_set():
                self._use(slot())
        except Exception as error:
            self.ended.put((None, error))

    def _use(self, worker: Worker) -> None:
        """Give the worker work until it is lost. One that never gets ready ends its slot."""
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
        while number in self.busy and self.busy[number].is_still_locked():
            if self.stopping.wait(1):
                return
        try:
            self.ended.put((number, self.function(number, call)))
        except FolderLocked as busy:
            if self.count == 1:
                self.ended.put((number, busy))
                return
            self.say(number, f"{busy} Coming back to it later.")
            self.busy[number] = busy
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


def _call(worker: Worker, work: Callable[..., Any], *hosts: Any) -> Any:
    packed = io.BytesIO()
    packer = _Packer(packed)
    packer.dump((work, len(hosts)))
    message = pickle.dumps((packer.imported_sources, packed.getvalue()))
    kind, content = pickle.loads(worker.exchange(message))
    while kind == ASKS:
        host, method, arguments = content
        try:
            answer = RETURNS, getattr(hosts[host], method)(*arguments)
        except (UserError, RunError) as error:
            answer = RAISES, error
        except Exception as error:  # The worker waits for an answer, whatever has happened.
            answer = RAISES, RunError(f"{type(error).__name__}: {error}")
        kind, content = pickle.loads(worker.exchange(pickle.dumps(answer)))
    if kind == RAISES:
        raise content
    return content


class _Packer(cloudpickle.Pickler):
    """Sends the code of a component from a lone file, as it was when it was loaded."""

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

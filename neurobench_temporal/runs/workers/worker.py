"""A worker process, which runs functions for a command and calls back to it through proxies.

Only the command touches `--out`, so a worker may be killed at any moment, or be on another machine.
Messages are pickles on the worker's stdin and stdout: it opens no socket, and exits when its stdin
closes. This module imports no PyTorch, because Ray's actors load it only to relay messages.
"""

import contextlib
import functools
import gc
import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from typing import Any

from ...base.errors import RunError, UserError
from ...base.sources import pin

CALL, RETURN, RAISE = "call", "return", "raise"
"""The kinds of message: a call of a proxy's method, a return value, and an exception."""


def value_of(kind: str, content: Any) -> Any:
    """Return the value in a reply, or raise its exception."""
    if kind == RAISE:
        raise content
    return content


def thread_limits(threads: int) -> dict[str, str]:
    """Return the environment variables that limit the numerical libraries' threads."""
    libraries = ("OMP", "MKL", "OPENBLAS", "NUMBA")
    return {f"{library}_NUM_THREADS": str(max(1, threads)) for library in libraries}


class WorkerLost(RunError):
    """A worker process or its machine has died."""


class WorkerProcess:
    """Starts a worker process, and exchanges messages with it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
            start_new_session=True,  # Ctrl-C is for the command, which then stops its workers.
        )

    def wait_until_ready(self) -> None:
        """Return at once: the pipe holds a message until the worker reads it."""

    def exchange(self, message: bytes) -> bytes:
        """Send a message, and wait for the worker's next."""
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.stop()
            status = self.process.returncode
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            raise WorkerLost(f"Its process {how}") from None

    def stop(self) -> None:
        self.process.kill()
        # The context manager closes the pipes, and waits for the process to end.
        with contextlib.suppress(BrokenPipeError), self.process:
            pass


class _Connection:
    """A worker's connection to the command that started it."""

    def __init__(self) -> None:
        # Move the pipes off stdin and stdout, where a plugin's prints would corrupt the messages.
        self.incoming, self.outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self.received: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            while True:
                self.received.put(pickle.load(self.incoming))
        finally:
            os._exit(0)  # The command has ended, perhaps by SIGKILL.

    def send(self, kind: str, content: Any) -> None:
        try:
            pickle.dump(pickle.dumps((kind, content)), self.outgoing)
            self.outgoing.flush()
        except BrokenPipeError:
            os._exit(0)

    def call(self, target: int, method: str, *arguments: Any) -> Any:
        self.send(CALL, (target, method, arguments))
        return value_of(*pickle.loads(self.received.get()))

    def run_next(self) -> None:
        try:
            sources, packed = pickle.loads(self.received.get())
            pin(sources)
            work, targets = pickle.loads(packed)
            self.send(RETURN, work(*(_Proxy(self, n) for n in range(targets))))
        except (UserError, RunError) as error:
            self.send(RAISE, error)
        except Exception:
            self.send(RAISE, RunError(traceback.format_exc().rstrip()))


class _Proxy:
    """Forwards method calls to an object in the command, given by its position."""

    def __init__(self, connection: _Connection, target: int) -> None:
        self._call = functools.partial(connection.call, target)

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)


if __name__ == "__main__":
    connection = _Connection()
    while True:
        connection.run_next()
        gc.collect()  # A network has cycles, which would keep its tensors into the next run.

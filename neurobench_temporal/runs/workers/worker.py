"""A process that does work for a command, and asks the command for files and for the screen.

Only the command touches `--out`. So a worker may be killed at any moment, or be on another machine.
This module imports no PyTorch, since Ray's actors load it only to pass messages on.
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

ASKS, RETURNS, RAISES = "asks", "returns", "raises"


def thread_limits(threads: int) -> dict[str, str]:
    libraries = ("OMP", "MKL", "OPENBLAS", "NUMBA")
    return {f"{library}_NUM_THREADS": str(max(1, threads)) for library in libraries}


class WorkerLost(RunError):
    """The process or its machine has gone."""


class WorkerProcess:
    """The command's end of the pipes."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
            start_new_session=True,  # Ctrl-C is for the command, which then stops its workers.
        )

    def wait_until_ready(self) -> None:
        """Its pipe takes a message at once."""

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
        # Leaving the process closes its pipes, and waits for it.
        with contextlib.suppress(BrokenPipeError), self.process:
            pass


class _Command:
    """The worker's end of the pipes."""

    def __init__(self) -> None:
        # What a plugin prints or reads must not get among the messages.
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

    def ask(self, host: int, method: str, *arguments: Any) -> Any:
        self.send(ASKS, (host, method, arguments))
        kind, content = pickle.loads(self.received.get())
        if kind == RAISES:
            raise content
        return content

    def do_next(self) -> None:
        try:
            sources, packed = pickle.loads(self.received.get())
            pin(sources)
            work, hosts = pickle.loads(packed)
            self.send(RETURNS, work(*(_StandIn(self, host) for host in range(hosts))))
        except (UserError, RunError) as error:
            self.send(RAISES, error)
        except Exception:
            self.send(RAISES, RunError(traceback.format_exc().rstrip()))


class _StandIn:
    """Passes the calls of its methods to an object of the command."""

    def __init__(self, command: _Command, host: int) -> None:
        self._ask = functools.partial(command.ask, host)

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._ask, method)


if __name__ == "__main__":
    command = _Command()
    while True:
        command.do_next()
        gc.collect()  # A network has cycles, which would keep its tensors into the next run.

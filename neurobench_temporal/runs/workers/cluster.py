"""Workers on the machines of a Ray cluster."""

import contextlib
import functools
import logging
import math
import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from ...base.errors import UserError
from .worker import WorkerLost, WorkerProcess, thread_limits

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise UserError('--ray needs Ray. From a clone of ntb: pip install ".[ray]"') from None

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.2


@contextlib.contextmanager
def cluster_slots(address: str, jobs: int | None) -> Iterator[list[Any]]:
    """Yield `jobs` slots on each machine: by default one for each GPU, or one if it has none."""
    if jobs == 0:
        raise UserError("--jobs 0 trains in this process, and --ray on a cluster. Choose one.")
    with contextlib.nullcontext() if ray.is_initialized() else _connected(address):
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise UserError(f"No machine of the cluster at {address} offers a CPU.")
        yield [
            functools.partial(_Actor, node, count)
            for node in nodes
            for count in [jobs or int(node["Resources"].get("GPU", 0)) or 1]
            for _ in range(count)
        ]


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    try:
        if address != "auto":
            _check_reachable(address)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ray.exceptions.AuthenticationError:
        raise UserError(
            f"The Ray cluster at {address!r} needs its token. Set RAY_AUTH_MODE=token, and copy "
            "~/.ray/auth_token from the machine that started the cluster."
        ) from None
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join a Ray cluster at {address!r}: {error}. Give the HOST:PORT that "
            "`ray start --head` printed, on a machine that is part of the cluster."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail early: Ray retries a dead address for minutes, and starts a cluster for "local"."""
    parts = urlsplit(f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError("it has no host or no port")
    socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


class _Actor:
    """A `WorkerProcess` on one machine of the cluster, reached through a Ray actor."""

    def __init__(self, node: Mapping[str, Any], count: int) -> None:
        cpus, gpus = (_share(node["Resources"].get(kind, 0), count) for kind in ("CPU", "GPU"))
        self.machine = node["NodeManagerAddress"]
        actor_class: Any = ray.remote(WorkerProcess)
        self.actor = actor_class.options(
            num_cpus=cpus,
            num_gpus=min(gpus, 1),  # Ray hands it over as CUDA_VISIBLE_DEVICES.
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote(thread_limits(int(cpus)))
        self.stopped = False

    def wait_until_ready(self) -> None:
        """Wait until Ray has placed the actor, which needs this share of the machine free."""
        self._wait_for(self.actor.__ray_ready__.remote())

    def exchange(self, message: bytes) -> bytes:
        return self._wait_for(self.actor.exchange.remote(message))

    def stop(self) -> None:
        self.stopped = True
        ray.kill(self.actor)

    def _wait_for(self, answer: Any) -> Any:
        # Poll, because `ray.kill` does not end a wait on a machine that has just died.
        while not ray.wait([answer], timeout=_POLL_SECONDS)[0]:
            if self.stopped:
                raise WorkerLost(f"Its worker was stopped on {self.machine}")
        try:
            return ray.get(answer)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            what = cause if isinstance(cause, WorkerLost) else "Its worker was lost"
            raise WorkerLost(
                f"{what} on {self.machine} ({type(cause or error).__name__})"
            ) from None


def _share(total: float, count: int) -> float:
    """Divide cores or GPUs. Ray takes whole numbers, or multiples of 0.0001 below 1."""
    if total >= count or not total:
        return total // count
    return 10_000 // math.ceil(count / total) / 10_000

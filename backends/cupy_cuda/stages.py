"""Cuts a program into kernel launches, and the products over all steps that PyTorch does."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from neurobench_temporal.compiler import Delay, Loop, Outer, Pass, Pointwise, Product, Program, Rank

from .driver import Driver, Limits
from .geometry import Geometry, ceil_div, choose_geometry
from .render import POINTWISE_THREADS, Rendered, Renderer

_SHOWN_BATCH = 256


class Launch:
    """Passes that share a kernel. With products among them, its layout depends on the batch."""

    def __init__(
        self, name: str, passes: list[Any], renderer: Callable[..., Renderer], limits: Limits
    ) -> None:
        self.name, self.limits = name, limits
        self.renderer = functools.partial(renderer, passes)
        self.optional = all(step.optional for step in passes)
        self.shapes = tuple(
            (step.left.buffer.width, step.out.buffer.width)
            for step in passes
            if isinstance(step, Product)
        )
        # A row is staged for its ranks as for a product with one column.
        self.shapes += tuple((s.left.buffer.width, 1) for s in passes if isinstance(s, Rank))
        if not self.shapes and any(isinstance(step, Delay) for step in passes):
            self.shapes = ((1, 1),)  # Only kernels in teams run passes that are not pointwise.
        self.widest = max((s.width for s in passes if isinstance(s, Pointwise)), default=0)
        self._rendered: dict[Geometry | None, Rendered] = {}

    def plan(self, batch: int) -> tuple[Rendered, int]:
        """Return the kernel for this batch size, and its number of blocks."""
        geometry = choose_geometry(self.shapes, batch, self.limits) if self.shapes else None
        if geometry not in self._rendered:
            renderer = self.renderer()
            self._rendered[geometry] = (
                renderer.in_teams(self.name, geometry)
                if geometry
                else renderer.per_neuron(self.name)
            )
        if geometry:
            return self._rendered[geometry], geometry.blocks(batch, self.limits)
        return self._rendered[None], ceil_div(batch * self.widest, POINTWISE_THREADS)


Stage = Launch | Product | Outer


class Compiled:
    """A program as the forward and backward stages for one device, with their CUDA `source`."""

    def __init__(self, program: Program, driver: Driver, device: torch.device) -> None:
        self.driver, self.limits, self.widest = driver, driver.limits(device), program.widest
        passes = [*program.forward.passes, *program.backward.passes]
        # One block may run ahead of another's reads, so the operands of products reuse no rows.
        self.kept = {step.left.buffer for step in passes if isinstance(step, Product | Rank)}
        self.kept |= {buffer for buffer in program.buffers if buffer.kept}
        self.forward = list(self._stages(program.forward, "forward"))
        self.backward = list(self._stages(program.backward, "backward"))
        with torch.inference_mode(False):
            self.constants = torch.tensor(program.constants, dtype=torch.float32, device=device)
        launches = [stage for stage in self.forward + self.backward if isinstance(stage, Launch)]
        self.source = "\n".join(launch.plan(_SHOWN_BATCH)[0].kernel.source for launch in launches)

    def _stages(self, loop: Loop, direction: str) -> Iterator[Stage]:
        numbers = itertools.count()
        renderer = functools.partial(
            Renderer, kept=self.kept, widest=self.widest, backward=direction == "backward"
        )

        def launch(passes: list[Pass]) -> Launch:
            return Launch(f"{direction}_{next(numbers)}", passes, renderer, self.limits)

        def alone(step: Pass) -> Stage:
            return step if isinstance(step, Product | Outer) else launch([step])

        yield from map(alone, loop.before)
        if loop.inside:
            yield launch(loop.inside)
        yield from map(alone, loop.after)

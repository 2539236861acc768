"""Cuts a program into kernel launches, and the products over all steps that PyTorch does."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from neurobench_temporal.compiler import Loop, Outer, Pass, Pointwise, Product, Program

from .driver import Driver
from .geometry import ceil_div, choose_geometry
from .render import POINTWISE_THREADS, Rendered, Renderer


class Launch(NamedTuple):
    rendered: Rendered
    blocks: Callable[[int], int]
    """For a batch size."""
    optional: bool


Stage = Launch | Product | Outer


class Compiled:
    """A program's stages on one device."""

    def __init__(self, program: Program, driver: Driver, device: torch.device) -> None:
        self.driver, self.limits, self.widest = driver, driver.limits(device), program.widest
        passes = [*program.forward.passes, *program.backward.passes]
        # One block may run ahead of another's reads, so the operands of products reuse no rows.
        self.kept = {step.left.buffer for step in passes if isinstance(step, Product)}
        self.kept |= {buffer for buffer in program.buffers if buffer.kept}
        self.forward = list(self._stages(program.forward, "forward"))
        self.backward = list(self._stages(program.backward, "backward"))
        with torch.inference_mode(False):
            self.constants = torch.tensor(program.constants, dtype=torch.float32, device=device)
        launches = [stage for stage in self.forward + self.backward if isinstance(stage, Launch)]
        self.kernels = [launch.rendered.kernel for launch in launches]
        self.source = "\n".join(kernel.source for kernel in self.kernels)

    def _stages(self, loop: Loop, direction: str) -> Iterator[Stage]:
        numbers = itertools.count()

        def launch(passes: list[Any]) -> Launch:
            name = f"{direction}_{next(numbers)}"
            renderer = Renderer(name, self.kept, self.widest, direction == "backward")
            optional = all(step.optional for step in passes)
            shapes = [
                (step.left.buffer.width, step.out.buffer.width)
                for step in passes
                if isinstance(step, Product)
            ]
            if shapes:
                geometry = choose_geometry(shapes, self.limits)
                rendered = renderer.in_teams(passes, geometry)
                return Launch(rendered, lambda batch: geometry.blocks(batch, self.limits), optional)
            widest = max(step.width for step in passes)
            rendered = renderer.per_neuron(passes)
            return Launch(rendered, lambda b: ceil_div(b * widest, POINTWISE_THREADS), optional)

        def alone(step: Pass) -> Stage:
            return launch([step]) if isinstance(step, Pointwise) else step

        yield from map(alone, loop.before)
        if loop.inside:
            yield launch(loop.inside)
        yield from map(alone, loop.after)

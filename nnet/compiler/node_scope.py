"""What a component sees while one node of a network is traced."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import numpy as np

from nnet.compiler.recurrences import Stepping, tap_rows
from nnet.model.frame_keys import Keys, lookup, pack, shift_time, union, unpack
from nnet.model.frames import NodePlan
from nnet.tensor.expression import Tensor, concatenate
from nnet.tensor.indexing import Lookup, look_up
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer
from nnet.tensor.windows import Block, Spliced, Window

if TYPE_CHECKING:
    from nnet.compiler.tracing import Trace

_log = logging.getLogger(__name__)

START = "start"  # the flag of a decoder's first run on some sequences


class Use:
    """One node's application of a component that is being trained. Its `parameters` have gradients of their own.

    If the component is affine, `affine` has the matrix that it multiplied and the result. Natural gradient
    learns from the range `frames` of them, or from all.
    `per_row` has the vector parameters that it broadcast over its rows, and `lookups` the rows read from tables.
    """

    def __init__(self) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.affine: tuple[Spliced, Tensor] | None = None
        self.frames: range | None = None
        self.per_row: dict[str, Tensor] = {}
        self.lookups: dict[str, Lookup] = {}


class NodeScope:
    """Implements `Scope`."""

    def __init__(
        self, trace: Trace, component: str, plan: NodePlan, number: int, stepping: Stepping | None = None
    ) -> None:
        self._trace, self._name, self._plan, self._number, self._stepping = trace, component, plan, number, stepping
        self._given: Tensor | None = None  # the input of a member
        self._component = trace.state.components[component]
        self.mode, self._use = trace.mode, Use()
        self._is_trained = trace.is_trained(component)
        trace.uses.setdefault(component, []).extend([self._use] * self._is_trained)

    def input(self, block_dim: int | None = None) -> Tensor:
        value = self._given or self._trace.evaluate(self._plan)
        if self._stepping and (taps := self._stepping.present.shape[1]) > 1:  # from side by side, to a row each
            frames, sequences, _ = value.shape
            value = (
                value.reshape(frames, sequences, taps, -1).transpose(0, 2, 1, 3).reshape(frames * taps, sequences, -1)
            )
        return value if block_dim in (None, value.shape[-1]) else value.reshape(*value.shape[:2], -1, block_dim)

    def taps(self) -> Array:
        if not self._stepping:
            return tap_rows(self._component, self._plan)
        present = self._stepping.present
        return np.where(present, np.arange(present.size).reshape(present.shape), -1)

    def window(self, *column_shape: int, frames: Keys | None = None) -> Block:
        plan, source = self._plan, self.input()
        if self._stepping:
            (count, taps), source = self._stepping.present.shape, source.reshape(*source.shape[:2], *column_shape)
            return Block(source, (Window(count, taps, step=taps), *map(Window, source.shape[1:-1])))
        frames = plan.frames if frames is None else frames
        rows = lookup(plan.input_frames, shift_time(frames[:, None], np.array(self._component.time_offsets)))
        if (rows < 0).any() and any(part.constant for part in plan.parts):
            # In Kaldi, a frame that is absent still holds the descriptor's Const terms.
            absent = np.repeat([part.constant for part in plan.parts], [part.dim for part in plan.parts])
            source = concatenate([source, source.constant(absent).broadcast((1, *source.shape[1:]))], axis=0)
            rows = np.where(rows < 0, len(plan.input_frames), rows)
        return Block.of_rows(source.reshape(*source.shape[:2], *column_shape), rows)

    def spliced(self) -> Spliced:
        if self._given:
            return Spliced([Block.of_rows(self._given)])
        if self._stepping or len(self._component.time_offsets) == 1:
            return self._trace.splice(self._plan)
        return Spliced([self.window(-1)])

    def affine(self, regular_frames: bool = False) -> Tensor:
        frames = self._plan.frames
        grid = _regular_grid(frames) if regular_frames and self._is_trained and not self._stepping else frames
        inputs = self.spliced() if len(grid) == len(frames) else Spliced([self.window(-1, frames=grid)])
        output = inputs.times(self.parameter("weights"))
        if "bias" in self._component.parameters():
            output += self.parameter("bias")
        self._use.affine = (inputs, output)
        if self._is_trained and not regular_frames:
            # Kaldi's backward pass leaves out the frames that have no derivative, except in a TDNN.
            kept = np.flatnonzero(
                self._trace.has_derivative(frames) & (self._stepping.needed if self._stepping else True)
            )
            self._use.frames = range(kept[0], kept[-1] + 1) if len(kept) else None
        return output if len(grid) == len(frames) else output.rows(lookup(grid, frames))

    def parameter(self, name: str) -> Tensor:
        value = Tensor.read(self._trace.graph, self._trace.state.parameter(self._name, name), self._is_trained)
        return self._use.parameters.setdefault(name, value)

    def times(self, value: Tensor, name: str) -> Tensor:
        inputs = Spliced([Block.of_rows(value)])
        self._use.affine = (inputs, inputs.times(self.parameter(name)))
        return self._use.affine[1]

    def per_row(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._use.per_row.setdefault(name, self.parameter(name).broadcast(shape))

    def lookup(self, name: str, numbers: Tensor) -> Tensor:
        self._use.lookups[name] = look_up(self.parameter(name), numbers, f"component '{self._name}'")
        return self._use.lookups[name].rows

    def statistic(self, name: str, *shape: int) -> tuple[Tensor, Buffer]:
        variable = self._trace.state.statistic(self._name, name, shape)
        return Tensor.read(self._trace.graph, variable), variable

    def counted(self, value: Tensor) -> Tensor:
        return value.rows(np.flatnonzero(self._stepping.needed)) if self._stepping else value

    def call_mean(self, value: Tensor) -> Tensor:
        if not self._stepping:
            return value.mean(0, 1)
        steps, (frames, sequences, *columns) = self._stepping.steps, value.shape
        needed = self._stepping.needed.reshape(steps, -1, 1, *(1,) * len(columns))
        weights = needed / np.maximum(needed.sum(1, keepdims=True) * sequences, 1)
        means = (value.reshape(steps, -1, sequences, *columns) * value.constant(weights)).sum(1, 2)
        return means.broadcast((steps, frames // steps, 1, *columns)).reshape(frames, 1, *columns)

    def apply(self, member: int, value: Tensor) -> Tensor:
        name = self._trace.state.member(self._name, member)
        scope = NodeScope(self._trace, name, self._plan, (self._number * 4099 + member + 1) % 2**24, self._stepping)
        scope._given = value
        with value.graph.within(f"{value.graph.origin.layer}/{member + 1}"):
            return self._trace.state.components[name].forward(scope).reshape(*value.shape[:2], -1)

    def random(self) -> Tensor:
        return Tensor.read(self._trace.graph, self._trace.state.seed).hash(self._number)

    def frame_indexes(self) -> tuple[Array, Array]:
        t, _, n = unpack(self._plan.frames[:, None])
        return t, n if n.any() else np.arange(self._trace.sequences)[None]

    def x_indexes(self) -> Array:
        return unpack(self._plan.frames)[1]

    def memory(self) -> tuple[Tensor, Array]:
        if not (plan := self._plan.memory):
            raise ValueError(f"the node of component {self._name} has no memory")
        return self._trace.appended(plan), unpack(plan.frames)[2]

    def expose(self, name: str, value: Tensor) -> None:
        self._trace.exposed[self._number, name] = value

    def carried(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        if self._trace.carried is None:
            return None
        variable = self._trace.carried[self._number, name] = Buffer(f"{self._name}.{name}", shape)
        return Tensor.read(self._trace.graph, variable)

    def unchanging(self, value: Tensor) -> Tensor:
        if self._trace.carried is None:
            return value
        variable = Buffer(f"{self._name}.unchanging", value.shape)
        value.store(variable, START)
        return Tensor.read(value.graph, variable)

    def warn(self, message: str) -> None:
        text = f"Component {self._name} {message}"
        if text not in self._trace.state.warnings:
            self._trace.state.warnings.add(text)
            _log.warning("%s", text)


def _regular_grid(frames: Keys) -> Keys:
    """Every t from the first to the last at their greatest common spacing, with every (x, n) that occurs."""
    t, x, n = unpack(frames)
    spacing = int(np.gcd.reduce(np.diff(t))) if t[-1] > t[0] else 1
    return shift_time(union([pack(0, x, n)])[None], np.arange(t[0], t[-1] + 1, spacing)[:, None]).ravel()

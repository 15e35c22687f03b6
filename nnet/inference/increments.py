"""The programs that advance a stream, each by some frames of output.

A frame of a node is computed by the first program that needs it, and kept for as long as a later one may read it. Such
a node gets a second source, an input that holds its kept frames, and is read as Failover(kept, node). The frame planner
then leaves those frames out, with all that is behind them. t counts from the last multiple of the network's period, so
a steady stream comes back to the same few situations, and t stays small.
"""

from collections.abc import Collection, Mapping
from copy import copy
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nnet.compiler.lowering import lower
from nnet.compiler.tracing import Request, Trace
from nnet.components.activations import NoOpComponent
from nnet.components.scope import TEST_MODE
from nnet.inference.forward import MOST_CACHED_PROGRAMS, ForwardPass
from nnet.inference.lookahead import Lookahead
from nnet.model.demand import NodeGraph
from nnet.model.descriptors import NODE, Descriptor
from nnet.model.frame_keys import NO_FRAMES, Keys, contains, pack, shift_time, times, union
from nnet.model.frames import NodePlan
from nnet.model.making import make_component
from nnet.model.network import ComponentNode, DimRangeNode, InputNode, Network, OutputNode
from nnet.model.reads import Demand, Frames, NodeReader
from nnet.tensor.expression import Tensor, concatenate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer, Program


class Situation(NamedTuple):
    """All that the next program depends on. `kept` has the bytes of each node's frames, so that it can be hashed."""

    next_output: int
    first_input: int  # that may still be read
    first_ivector: int  # likewise
    kept: tuple[tuple[str, bytes], ...] = ()

    @property
    def frames(self) -> dict[str, Keys]:
        return {name: np.frombuffer(keys, np.int64) for name, keys in self.kept}

    def holding(self, frames: Frames) -> "Situation":
        return self._replace(kept=tuple([(name, keys.tobytes()) for name, keys in frames.items() if len(keys)]))


class Increment(NamedTuple):
    """The programs run in turn. Each of `inputs` comes with the times of its rows, counted from the first output.

    The kept frames of all nodes are one flat array, which goes in through `recalled` and comes out of `remembered`.
    """

    programs: list[Program]
    inputs: dict[str, tuple[Buffer, Keys]]
    recalled: Buffer | None
    remembered: Buffer | None
    output: Buffer
    after: Situation


class Increments:
    """Any number of streams can share these. Together they give the result of one chunk of unbounded length."""

    def __init__(self, forward: ForwardPass) -> None:
        self.forward, self.lookahead = forward, Lookahead(forward.network)
        self._network, self._subsampling = self.lookahead.network, forward.options.frame_subsampling_factor
        self._horizon, self.furthest = self.lookahead.horizon(self._subsampling), max(self.lookahead.ahead)
        # Whether the last outputs would read frames beyond the padding if those existed.
        self.sees_end = self.furthest > forward.right_context
        first = -forward.left_context - max(forward.options.extra_left_context_initial, 0)
        self.start = Situation(0, first, first)
        self.compile = lru_cache(MOST_CACHED_PROGRAMS)(self._compile)

    def _compile(self, situation: Situation, count: int, is_last: bool, dtype: DTypeLike) -> Increment:
        kept, graph = situation.frames, Graph(dtype)
        demands = self._demands(situation, count, is_last)
        following = situation._replace(next_output=situation.next_output + count * self._subsampling, kept=())
        if not is_last:
            known = self._known(kept, demands)
            if self.lookahead.recurrent:
                known = self._with_whole_steps(following, known, demands)
            following = self._pruned(following.holding(known))
        network = self._reading_kept(kept, joined=kept.keys() - self.lookahead.recurrent)
        request = self._request(situation, count, is_last)
        inputs = {**request.inputs, "ivector": demands["ivector"].frames} if "ivector" in demands else request.inputs
        outputs = dict(request.outputs)
        for name, frames in following.frames.items():
            network.nodes[_to_keep(name)] = OutputNode(_either(name) if name in kept else _node(name), "linear")
            outputs[_to_keep(name)] = frames
        state = copy(self.forward.state)  # which shares the parameters
        state.network, state.components = network, network.components | state.components
        trace = _JoiningTrace(graph, state, Request(inputs, outputs), TEST_MODE)
        output = self.forward.finished(trace.outputs["output"])
        flat = [trace.outputs[_to_keep(name)].reshape(-1) for name, _ in following.kept]
        remembered = concatenate(flat).export("remembered") if flat else None
        programs, recalled = [lower(graph)], None
        if kept:
            sizes = {_kept(name): len(frames) * network.dim(name) for name, frames in kept.items()}
            recalled = Buffer("recalled", (sum(sizes.values()),))
            programs.insert(0, _unpacking(recalled, sizes, trace.inputs, dtype))
        read = {
            name: (trace.inputs[name], times(inputs[name]) - situation.next_output)
            for name in trace.inputs.keys() & {"input", "ivector"}
        }
        return Increment(programs, read, recalled, remembered, output, self._rebased(following))

    def _request(self, situation: Situation, count: int, is_last: bool) -> Request:
        t = situation.next_output + np.arange(count) * self._subsampling
        last_input = t[-1] + (self.forward.right_context if is_last else self.furthest)
        inputs = {_kept(name): frames for name, frames in situation.frames.items()}
        return Request(inputs | {"input": pack(np.arange(situation.first_input, last_input + 1))}, {"output": pack(t)})

    def _demands(self, situation: Situation, count: int, is_last: bool) -> dict[str, Demand]:
        """What the next outputs need. `ivector` exists wherever it is read."""
        request = self._request(situation, count, is_last)
        graph = NodeGraph(self._reading_kept(situation.frames), ["output"])
        supplied = dict.fromkeys(self._network.input_names, NO_FRAMES) | dict(request.inputs)
        if "ivector" in supplied:
            reach, end = self._horizon * self._subsampling, int(times(request.outputs["output"][-1]))
            supplied["ivector"] = pack(np.arange(min(situation.first_input, 0) - reach, end + reach))
        return graph.solve(supplied, request.outputs).demands

    def _known(self, kept: Frames, demands: Mapping[str, Demand]) -> dict[str, Keys]:
        """The frames at hand once these demands are met. What does not depend on `input` is not worth keeping."""
        known = {}
        for name, node in self._network.nodes.items():
            if name in self.lookahead.varying and isinstance(node, ComponentNode | DimRangeNode):
                owner = node.source if isinstance(node, DimRangeNode) else name
                computed = demands[owner].frames if owner in demands and owner != "input" else NO_FRAMES
                known[name] = union([kept.get(name, NO_FRAMES), computed])
        return known

    def _with_whole_steps(self, following: Situation, known: Frames, demands: Mapping[str, Demand]) -> dict[str, Keys]:
        """Adds the frames of a cycle that only the next program needs, but that the steps of this one give anyway.

        Such is the state that an LSTM feeds back. The next program would take a whole step for it.
        """
        future = self._demands(following.holding(known), self._horizon, False)
        early: dict[str, Keys] = {}
        for cycle in self.lookahead.cycles:
            steps = union([demands[name].frames for name in cycle if name in demands])
            readers = {name: NodeReader(self._network, name) for name in cycle if name in future}
            members = [name for name, reader in readers.items() if reader.offsets == (0,) and reader.needs_every_tap]
            for name in members * len(members):
                is_ready = contains(steps, future[name].frames)
                for source, keys, active in future[name].all_reads():
                    if source.name in self._network.nodes:  # and so is not a kept frame
                        is_met = contains(early.get(source.name, NO_FRAMES), keys)
                        is_ready &= is_met if active is None else is_met | ~active
                early[name] = future[name].frames[is_ready]
        return {name: union([frames, early.get(name, NO_FRAMES)]) for name, frames in known.items()}

    def _pruned(self, situation: Situation) -> Situation:
        """The situation with only those of its frames, and of the inputs', that will be read again."""
        futures = [self._demands(situation, self._horizon, False)]
        if self.sees_end and self.lookahead.has_alternatives:  # near the end, a Failover may choose otherwise
            futures += [self._demands(situation, count, True) for count in range(1, self._horizon + 1)]

        def read(name: str) -> Keys:
            return union([demands[name].frames for demands in futures if name in demands])

        kept = {name: read(_kept(name)) for name, _ in situation.kept}
        latest = situation.next_output + self.furthest
        first_input, first_ivector = (int(times(read(name)).min(initial=latest)) for name in ("input", "ivector"))
        return Situation(situation.next_output, first_input, first_ivector).holding(kept)

    def _rebased(self, situation: Situation) -> Situation:
        shift = situation.next_output - situation.next_output % self.lookahead.period
        kept = {name: shift_time(frames, -shift) for name, frames in situation.frames.items()}
        next_output, first_input, first_ivector, _ = situation
        return Situation(next_output - shift, first_input - shift, first_ivector - shift).holding(kept)

    def _reading_kept(self, kept: Collection[str], joined: Collection[str] = ()) -> Network:
        """A `joined` node's kept and new frames are put in one place, so that its readers can use windows of that.

        On a cycle, that would add steps.
        """

        def redirected(read: Descriptor) -> Descriptor:
            if read.form != NODE or read.name not in kept:
                return read
            return _node(_joined(read.name), read.value) if read.name in joined else _either(read.name, read.value)

        network = Network(dict(self._network.nodes), dict(self._network.components))
        for name, node in self._network.nodes.items():
            if isinstance(node, ComponentNode | OutputNode):
                network.nodes[name] = node._replace(input=node.input.map(redirected))
        for name in kept:
            network.nodes[_kept(name)] = InputNode(dim := network.dim(name))
            if name in joined:
                network.components[_joined(name)] = make_component(NoOpComponent, dim=dim)
                network.nodes[_joined(name)] = ComponentNode(_joined(name), _either(name))
        return network


class _JoiningTrace(Trace):
    """Where one term gives the first frames and another the rest, they are laid end to end instead of being added."""

    def appended(self, plan: NodePlan) -> Tensor:
        part, *others = plan.parts
        nodes = [term.node for term in part.terms]
        if others or len(nodes) != 2 or nodes[0] != _kept(nodes[1]) or nodes[1] in plan.cycle:
            return super().appended(plan)
        older, newer = part.terms
        cut = int((older.rows >= 0).sum())
        if (older.rows[:cut] < 0).any() or (newer.rows[:cut] >= 0).any() or (newer.rows[cut:] < 0).any():
            return super().appended(plan)
        halves = []
        for term, own in ((older, slice(cut)), (newer, slice(cut, None))):
            alone = part._replace(terms=[term._replace(rows=term.rows[own])])
            halves.append(super().appended(plan._replace(input_frames=plan.input_frames[own], parts=[alone])))
        return concatenate(halves, axis=0)


# No name of the network's own has a space.
def _kept(name: str) -> str:
    return f"{name} kept"


def _to_keep(name: str) -> str:
    return f"{name} to keep"


def _joined(name: str) -> str:
    return f"{name} joined"


def _node(name: str, scale: float = 1.0) -> Descriptor:
    return Descriptor(NODE, name=name, value=scale)


def _either(name: str, scale: float = 1.0) -> Descriptor:
    return Descriptor("Failover", (_node(_kept(name), scale), _node(name, scale)))


def _unpacking(flat: Buffer, sizes: Mapping[str, int], variables: Mapping[str, Buffer], dtype: DTypeLike) -> Program:
    """Deals consecutive parts of one variable out to those that are in use, so that one transfer fills them all."""
    graph, start = Graph(dtype), 0
    for name, size in sizes.items():
        if variable := variables.get(name):
            Tensor.read(graph, flat).slice(0, range(start, start + size)).reshape(*variable.shape).store(variable)
        start += size
    return lower(graph)

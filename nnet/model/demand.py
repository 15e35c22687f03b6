"""Which frames of each node exist, and which are needed.

There are three passes, each a few array operations per descriptor term:
  1. backward, the candidates: the frames that might be wanted if everything existed;
  2. forward, which of those are absent, because they cannot be computed from the inputs;
  3. backward again, the frames that are wanted given what exists.
When no candidate can be absent, the first pass is already the answer.

A cycle could want frames without end, so its candidates are the frames within a margin of the request, and those beyond
are presumed to exist. A frame found absent is then truly so. If the third pass stays among the candidates, the
presumption was never used and the answer is exact; otherwise all is repeated with a wider margin.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from nnet.errors import NnetError
from nnet.model.cycles import (
    Margin,
    UnboundedRecurrenceError,
    candidate_frames,
    ordered_groups,
    reached_frames,
    refuse_required_cycle,
)
from nnet.model.frame_keys import NO_FRAMES, Keys, check_times, contains, describe, union
from nnet.model.network import Network
from nnet.model.reads import Demand, Frames, NodeReader

_MARGINS = (Margin(16, 2), Margin(128, 4), Margin(2048, 8))


class Solution(NamedTuple):
    """`demands` are for the requested frames that exist, in topological order. `absent` includes the others."""

    demands: dict[str, Demand]
    absent: Frames


class NodeGraph:
    """The nodes that some outputs read, directly or not. `readers` is in file order, `groups` in topological order."""

    def __init__(self, network: Network, outputs: Iterable[str]) -> None:
        found: dict[str, NodeReader] = {}
        pending = list(outputs)
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = NodeReader(network, name)
                pending += found[name].sources
        self.readers = {name: found[name] for name in network.nodes if name in found}
        self.groups = ordered_groups({name: reader.sources for name, reader in self.readers.items()})
        self.has_cycle = any(group.is_cycle for group in self.groups)
        for names in (group.names for group in self.groups if group.is_cycle):
            for name in names:
                if self.readers[name].direction:
                    raise NnetError(f"'{name}' is recurrent in itself, and cannot lie on a cycle of nodes")
                if (memory := self.readers[name].memory) and not set(names).isdisjoint(memory.sources):
                    raise NnetError(f"the memory of '{name}' depends on '{name}' itself")

    def solve(self, supplied: Frames, outputs: Frames) -> Solution:
        for margin in _MARGINS[:-1]:
            with suppress(UnboundedRecurrenceError):
                return self._solve_within(supplied, outputs, margin)
        return self._solve_within(supplied, outputs, _MARGINS[-1])

    def _solve_within(self, supplied: Frames, outputs: Frames, margin: Margin) -> Solution:
        candidates = self.candidates(supplied, outputs, margin)
        absent = self._absent_inputs(supplied, candidates)
        if not (self.has_cycle or any(map(len, absent.values())) or any(map(self._is_selective, candidates))):
            return Solution(candidates, absent)
        absent = self.absent(supplied, candidates)
        wanted = {name: [keys[~contains(absent[name], keys)]] for name, keys in outputs.items()}
        demands: dict[str, Demand] = {}
        for names, is_cycle in reversed(self.groups):
            if is_cycle and (entries := {name: union(wanted[name]) for name in names if name in wanted}):
                members = {name: self.readers[name] for name in names}
                frames = {name: candidates[name].frames for name in names if name in candidates}
                for name, keys in reached_frames(members, entries, frames, absent).items():
                    wanted[name] = [keys]
            self._pass_back(names, wanted, supplied, absent, demands)
        return Solution(dict(reversed(demands.items())), absent)

    def _is_selective(self, name: str) -> bool:
        """Whether a node may leave out candidates even when all inputs are there."""
        reader = self.readers[name]
        if reader.memory or not reader.has_plain_taps:
            return True
        return any(inner.form == "Failover" for inner in reader.expressions)

    def candidates(self, supplied: Frames, outputs: Frames, margin: Margin = _MARGINS[0]) -> dict[str, Demand]:
        """The first pass."""
        wanted = {name: [keys] for name, keys in outputs.items()}
        demands: dict[str, Demand] = {}
        for names, is_cycle in reversed(self.groups):
            if is_cycle and len(entries := union([keys for name in names for keys in wanted.get(name, [])])):
                members = [self.readers[name] for name in names]
                frames = candidate_frames(members, entries, union(list(supplied.values())), margin)
                wanted |= {name: [frames] for name in names}
            self._pass_back(names, wanted, supplied, None, demands)
        return dict(reversed(demands.items()))

    def _pass_back(
        self,
        names: tuple[str, ...],
        wanted: dict[str, list[Keys]],
        supplied: Frames,
        absent: Frames | None,
        demands: dict[str, Demand],
    ) -> None:
        """Add the demands of one group, and what they want of other nodes."""
        # A cycle's components know their frames already. Its dim-range nodes learn here whether they are read.
        for name in sorted(names, key=lambda name: self.readers[name].is_dim_range):
            frames = union(wanted.pop(name, []))
            if len(frames):
                check_times(frames)
                demands[name] = self.readers[name].sequence_demand(frames, supplied, absent)
                for read in demands[name].all_reads():
                    wanted.setdefault(read.source.name, []).append(read.active_keys)

    def _absent_inputs(self, supplied: Frames, candidates: dict[str, Demand]) -> dict[str, Keys]:
        wanted = {name: candidates[name].frames for name in supplied if name in candidates}
        absent = {name: frames[~contains(supplied[name], frames)] for name, frames in wanted.items()}
        return dict.fromkeys(self.readers, NO_FRAMES) | absent

    def absent(self, supplied: Frames, candidates: dict[str, Demand]) -> dict[str, Keys]:
        """The second pass. It goes round a cycle again only where one frame's existence depends on another's."""
        absent = self._absent_inputs(supplied, candidates)
        for names, is_cycle in self.groups:
            deciding = {name: self.readers[name].sources_outside("IfDefined") for name in names if is_cycle}
            stale = set(names)
            while stale:
                for name in filter(stale.__contains__, names):
                    stale.remove(name)
                    reader, known = self.readers[name], len(absent[name])
                    if reader.is_dim_range:
                        absent[name] = absent[reader.sources[0]]
                    elif name in candidates and not reader.is_input:
                        absent[name] = reader.absent_frames(candidates[name], absent)
                    if len(absent[name]) > known:
                        stale.update(other for other, sources in deciding.items() if name in sources)
        return absent

    def not_computable(self, output: str, frames: Keys, absent: Frames) -> NnetError:
        """The error for these absent frames of an output, with what the first of them lacks."""
        blamed: dict[str, Keys] = {}
        pending = {output: frames[:1]}
        while pending:
            name = next(iter(pending))
            keys, known = pending.pop(name), blamed.get(name, NO_FRAMES)
            if len(keys := keys[~contains(known, keys)]):
                blamed[name] = union([known, keys])
                for source, causes in self.readers[name].causes(keys, absent):
                    pending[source] = union([pending.get(source, NO_FRAMES), causes])
        refuse_required_cycle(self.readers, blamed)
        inputs = [name for name, reader in self.readers.items() if reader.is_input and name in blamed]
        if inputs:
            cause = "missing input " + " and ".join(f"'{name}' at {describe(blamed[name])}" for name in inputs)
        else:
            name = next(name for group in self.groups for name in group.names if name in blamed)
            cause = f"'{name}' has no frame at {describe(blamed[name])}"
            if memory := self.readers[name].memory:
                cause += f", since its memory ({', '.join(memory.sources)}) has none in that sequence"
        others = f" (nor at {len(frames) - 1} more frames)" if len(frames) > 1 else ""
        return NnetError(f"cannot compute '{output}' at {describe(frames[:1])}{others}: {cause}")

"""Whether a network can be computed as its input arrives, and how long each frame of output must wait."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet.components.pooling import StatisticsComponent, StatisticsExtractionComponent
from nnet.errors import NnetError
from nnet.model.context import MAX_MODULUS
from nnet.model.demand import NodeGraph
from nnet.model.descriptors import Descriptor
from nnet.model.frame_keys import Keys, pack, unpack
from nnet.model.network import ComponentNode, Network, OutputNode
from nnet.model.reads import NodeReader

# A node that reads further ahead than this is meant to see a whole utterance.
_FURTHEST_READ = 1000


class _Reads(NamedTuple):
    """The frames of a node at t = `phases` may read those of `source` that are `offsets` later."""

    source: str
    phases: Keys
    offsets: Keys


class Lookahead:
    """`network` has only what `output` needs, and reads `ivector` at each frame instead of at one fixed t.

    Shifting t by a multiple of `period` shifts its whole computation. Output frame t may read `input` up to
    t + `ahead[t % period]`. `varying` nodes depend on `input`, and `recurrent` ones lie on `cycles`.
    """

    def __init__(self, network: Network) -> None:
        self.varying = _descendants(NodeGraph(network, ["output"]), "input")
        kept = network.ancestors(["output", *network.input_names])
        self.network = Network({name: network.nodes[name] for name in kept}, network.components)
        for name, node in self.network.nodes.items():
            if isinstance(node, ComponentNode | OutputNode):
                self.network.nodes[name] = node._replace(input=node.input.map(self._at_each_frame))
        graph = NodeGraph(self.network, ["output"])
        self.cycles = [group.names for group in graph.groups if group.is_cycle]
        self.recurrent = {name for cycle in self.cycles for name in cycle}
        self.has_alternatives = any(
            inner.form == "Failover" for reader in graph.readers.values() for inner in reader.expressions
        )
        self.period = math.lcm(*map(_period, graph.readers.values()))
        if self.period > MAX_MODULUS:
            raise NnetError(f"the network's period, {self.period}, exceeds the limit of {MAX_MODULUS}")
        self._reads = {name: self._reads_of(name, reader) for name, reader in graph.readers.items()}
        self._ahead = {name: np.full(self.period, 0 if name == "input" else -np.inf) for name in graph.readers}
        for group in graph.groups:
            self._settle(group.names)
        self.ahead = [int(own) if own > -np.inf else 0 for own in self._ahead["output"]]

    def horizon(self, subsampling: int) -> int:
        """Whatever later outputs read of the frames that exist by now, one of the next this many reads it too.

        The shortest chain of reads from a later output passes a node on a cycle at most once in each phase.
        """
        phases, frames = math.lcm(self.period, subsampling), 0
        for name, reads in self._reads.items():
            offsets = np.concatenate([[0], *(own.offsets for own in reads)])
            frames += int(np.ptp(offsets)) * (phases if name in self.recurrent else 1)
        return (frames + phases) // subsampling + 1

    def _at_each_frame(self, descriptor: Descriptor) -> Descriptor:
        is_fixed = _fixes_time(descriptor) and self.varying.isdisjoint(descriptor.sources)
        return descriptor.operands[0] if is_fixed else descriptor

    def _reads_of(self, name: str, reader: NodeReader) -> list[_Reads]:
        if reader.memory or reader.direction:
            raise _refusal(name, f"its {type(reader.component).__name__} works on whole sequences")
        for inner in filter(_fixes_time, reader.expressions):
            raise _refusal(name, f"it reads {inner}, which is one frame of the whole utterance")
        phases, found = np.arange(self.period), []
        for read in reader.demand(pack(phases, n=phases), None).all_reads():
            t, _, phase = unpack(read.active_keys)
            if (furthest := int((t - phase).max())) > _FURTHEST_READ:
                raise _refusal(name, f"it reads {furthest} frames ahead, which amounts to the whole utterance")
            found.append(_Reads(read.source.name, phase, t - phase))
        return found

    def _settle(self, names: Sequence[str]) -> None:
        """Longest paths settle within a round for each node and phase, unless going round a cycle leads ahead."""
        for _ in range(len(names) * self.period + 1):
            before = [self._ahead[name].copy() for name in names]
            for name in names:
                for source, phases, offsets in self._reads[name]:
                    reached = offsets + self._ahead[source][(phases + offsets) % self.period]
                    np.maximum.at(self._ahead[name], phases, reached)
            if np.array_equal(before, [self._ahead[name] for name in names]):
                return
        _, name, source = max(
            (own.offsets.max(), name, own.source) for name in names for own in self._reads[name] if own.source in names
        )
        raise _refusal(name, f"its recurrence through '{source}' runs backward in time")


def _refusal(name: str, reason: str) -> NnetError:
    return NnetError(f"node '{name}' cannot be streamed: {reason}")


def _fixes_time(descriptor: Descriptor) -> bool:
    return descriptor.form == "ReplaceIndex" and descriptor.name == "t"


def _descendants(graph: NodeGraph, name: str) -> set[str]:
    found = {name}
    for names, _ in graph.groups:
        if any(source in found for member in names for source in graph.readers[member].sources):
            found.update(names)
    return found


def _period(reader: NodeReader) -> int:
    """Unlike the network's modulus, this counts nested descriptors and pooling."""
    periods = [inner.modulus for inner in reader.expressions]
    if isinstance(component := reader.component, StatisticsComponent):
        is_extraction = isinstance(component, StatisticsExtractionComponent)
        periods.append(getattr(component, "output_period" if is_extraction else "input_period"))
    return math.lcm(*periods)

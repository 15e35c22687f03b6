"""The context of every node at once: give the inputs a stretch of frames, and see how many each node loses."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nnet.model.context import checked_modulus
from nnet.model.cycles import refuse_required_cycle
from nnet.model.demand import NodeGraph
from nnet.model.frame_keys import NO_FRAMES, Keys, contains, pack, union, unpack
from nnet.model.network import Network
from nnet.model.reads import Mask

_HALF_WIDTHS = (32, 128, 512, 2048)
_SHORTEST_RUN = 16


class Context(NamedTuple):
    """How many frames of input must exist before and after a frame."""

    left: int
    right: int

    def __str__(self) -> str:
        return f"{-self.left}..{self.right}"


def node_contexts(network: Network) -> dict[str, Context]:
    """At the worst phase of t. A node that has no frame at x = 0, even with thousands of input frames, is left out."""
    modulus = checked_modulus(network)
    graph, phases = NodeGraph(network, network.nodes), np.arange(modulus)[:, None]
    found: dict[str, Context] = {}
    for half in _HALF_WIDTHS:
        # Each phase is a sequence of its own. t = 0 is in the middle, for a ReplaceIndex to read.
        keys = pack(phases + np.arange(-half - modulus, half), n=phases)
        frames = union([keys.ravel()])
        wanted = {name: frames for name in network.nodes if name not in found}
        supplied = supplied_frames(graph, wanted, frames)
        candidates = graph.candidates(supplied, wanted)
        absent = graph.absent(supplied, candidates)
        # Some frames exist with no amount of input, such as those between the periods of a pooling.
        impossible = graph.absent(
            {name: candidates[name].frames for name in supplied if name in candidates}, candidates
        )
        for name in wanted:
            lacks, never = contains(absent[name], keys), contains(impossible[name], keys)
            if not lacks.all() and (context := _around_longest_run(lacks & ~never, modulus + _SHORTEST_RUN)):
                found[name] = context
        if len(found) == len(network.nodes):
            break
        if not found.keys() >= set(network.output_names):
            refuse_required_cycle(graph.readers, graph.readers.keys() - found.keys())
    return found


def _around_longest_run(lost: Mask, shortest: int) -> Context | None:
    """From the frames [phase, t] that lack input. Near the edges, a Switch loses some frames and keeps others."""
    places = np.arange(lost.shape[1])
    runs = places - np.maximum.accumulate(np.where(lost, places, -1), axis=1)  # the length of the one that ends here
    ends, lengths = runs.argmax(axis=1), runs.max(axis=1)
    if lengths.min() < shortest:
        return None
    return Context(int((ends + 1 - lengths).max()), int(places[-1] - ends.min()))


def supplied_frames(graph: NodeGraph, wanted: Mapping[str, Keys], frames: Keys) -> dict[str, Keys]:
    """For each input, `frames` at every x that the wanted frames might read. An i-vector is wherever it is read."""
    inputs = [name for name, reader in graph.readers.items() if reader.is_input]
    demands = graph.candidates(dict.fromkeys(inputs, frames), wanted)
    t, _, n = unpack(frames[:, None])
    supplied = {}
    for name in inputs:
        read = demands[name].frames if name in demands else NO_FRAMES
        supplied[name] = read if name == "ivector" else union([pack(t, np.unique(unpack(read)[1]), n).ravel()])
    return supplied

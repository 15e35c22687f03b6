"""How much input around a frame of output a network needs, and whether more of it can change the result."""

import math

import numpy as np

from nnet.errors import NnetError
from nnet.model.cycles import refuse_required_cycle
from nnet.model.demand import NodeGraph
from nnet.model.descriptors import NODE, Descriptor
from nnet.model.frame_keys import NO_FRAMES, Keys, contains, pack, times, union, unpack
from nnet.model.network import ComponentNode, Network, OutputNode
from nnet.model.reads import NodeReader

MAX_MODULUS = 1000
_CONTEXT_WINDOWS = (40, 80, 160, 320, 640)


def _without_optional_reads(network: Network) -> Network:
    """IfDefined cannot decide whether a frame exists, and most recurrences go with it."""

    def prune(descriptor: Descriptor) -> Descriptor:
        return Descriptor("Const", value=0.0, numbers=(1,)) if descriptor.form == "IfDefined" else descriptor

    nodes = dict(network.nodes)
    for name, node in nodes.items():
        if isinstance(node, ComponentNode | OutputNode) and node.input.operands:
            nodes[name] = node._replace(input=node.input.map(prune))
    return Network(nodes, network.components)


def checked_modulus(network: Network) -> int:
    """A context is found at each phase of t, so their number is limited."""
    if (modulus := network.modulus) > MAX_MODULUS:
        raise NnetError(f"the network's modulus, {modulus}, exceeds the limit of {MAX_MODULUS}")
    return modulus


def simple_context(network: Network) -> tuple[int, int]:
    """How many frames of `input` are needed before and after a frame of `output`, at the worst phase of t."""
    if not network.is_simple:
        raise NnetError("the network needs an 'input' and an 'output', and 'ivector' if it has a second input")
    modulus = checked_modulus(network)
    graph = NodeGraph(_without_optional_reads(network), ["output"])
    phases = np.arange(modulus + 1)[:, None]  # each start of the window is a sequence of its own
    for window in _CONTEXT_WINDOWS:
        keys = pack(phases + np.arange(window), n=phases)
        supplied = dict.fromkeys(network.input_names, NO_FRAMES) | {"input": union([keys.ravel()])}
        if "ivector" in supplied:
            supplied["ivector"] = union([pack(phases + np.arange(-modulus, window), n=phases).ravel()])
        outputs = {"output": supplied["input"]}
        if graph.has_cycle:
            demands, absent = graph.solve(supplied, outputs)
            refuse_required_cycle(graph.readers, demands)
        else:
            absent = graph.absent(supplied, graph.candidates(supplied, outputs))
        computable = ~contains(absent["output"], keys)  # [phase, window]
        if computable.any(axis=1).all():
            left = computable.argmax(axis=1)
            past_first_run = np.logical_or.accumulate(~computable & (np.arange(window) > left[:, None]), axis=1)
            return int(left.max()), int(past_first_run.sum(axis=1).max())
    refuse_required_cycle(graph.readers, graph.readers)
    raise NnetError(f"no frame of 'output' can be computed from {_CONTEXT_WINDOWS[-1]} frames of 'input'")


def full_context(network: Network) -> tuple[int, int]:
    """How far before and after itself any frame of `output` reads `input`, if that does not depend on chunking.

    It exceeds `simple_context` where a Switch or a Round makes the computable frames no single run.
    A recurrence has no such bound, and gets its `simple_context`.
    """
    graph, phases = NodeGraph(network, ["output"]), np.arange(network.modulus)
    if graph.has_cycle:
        return simple_context(network)
    demands = graph.candidates({}, {"output": pack(phases, n=phases)})
    t, _, phase = unpack(demands["input"].frames if "input" in demands else NO_FRAMES)
    return int((phase - t).max(initial=0)), int((t - phase).max(initial=0))


def _tap_offsets(reader: NodeReader) -> Keys:
    """[2, taps]: the time offsets at t = 0, where any period starts, and at t = 1, where a period changes them."""
    t = np.arange(2)
    return times(reader.taps(pack(t))) - t[:, None]


def _always_reads_alike(reader: NodeReader) -> bool:
    """Whether a node exists at every t, and reads the same time offsets wherever it does."""
    if reader.direction or reader.memory:
        return False
    if reader.has_plain_taps:
        return reader.needs_every_tap
    offsets = _tap_offsets(reader)
    if offsets.min() < offsets.max():
        return False
    return bool(reader.component.can_compute(np.arange(2), np.ones(offsets.shape, bool)).all())


def depends_on_chunking(network: Network, output: str) -> bool:
    """Whether the output's values can change with where an utterance is cut into chunks.

    Kaldi counts t from 0 in each chunk, and starts chunks at multiples of the network's modulus.
    """
    graph, modulus = NodeGraph(network, [output]), network.modulus
    if graph.has_cycle or not all(map(_always_reads_alike, graph.readers.values())):
        return True
    for inner in (inner for reader in graph.readers.values() for inner in reader.expressions):
        # The modulus overlooks a period that is nested in a Round or a ReplaceIndex.
        if inner.form in ("IfDefined", "Failover") or modulus % inner.modulus:
            return True
        if inner.form == "ReplaceIndex" and inner.name == "t":
            read = NodeGraph(network, inner.sources).readers
            if any(reader.is_input and name != "ivector" for name, reader in read.items()):
                return True
    return False


def ignores_extra_right_context(network: Network, output: str = "output") -> bool:
    """Whether frames of `input` after the right context of `simple_context` cannot change the output.

    A chunk of such a network may be padded on the right. The answer errs towards False.
    """
    graph = NodeGraph(network, [output])
    if any(reader.direction < 0 or reader.memory for reader in graph.readers.values()):
        return False
    ahead = dict.fromkeys(graph.readers, -math.inf) | {"input": 0.0}  # a bound on how far ahead each node reads `input`

    def lookahead(descriptor: Descriptor) -> float:
        if descriptor.form == NODE:
            return ahead[descriptor.name]
        furthest = max(map(lookahead, descriptor.operands), default=-math.inf)
        if descriptor.form == "ReplaceIndex" and descriptor.name == "t" and furthest > -math.inf:
            return math.inf
        return furthest + descriptor.numbers[0] if descriptor.form == "Offset" else furthest

    for names, _ in graph.groups:
        readers = {name: graph.readers[name] for name in names if graph.readers[name].parts}
        last_taps = {name: int(_tap_offsets(reader).max()) for name, reader in readers.items()}
        # Longest paths settle within a round for each member, unless going round a cycle leads ahead.
        for _ in range(len(names) + 1):
            before = [ahead[name] for name in names]
            for name, reader in readers.items():
                ahead[name] = last_taps[name] + max(map(lookahead, reader.parts))
            if before == [ahead[name] for name in names]:
                break
        else:
            return False
    return ahead[output] <= simple_context(network)[1]

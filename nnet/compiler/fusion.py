"""Groups the stored values of a graph into instructions, and puts those in order."""

from collections import defaultdict
from itertools import groupby
from math import prod

from nnet.compiler.storage import Storage, loop_shape, trimmed
from nnet.tensor.graph import Cycle, Graph, Node
from nnet.tensor.operations import REDUCTIONS
from nnet.tensor.pattern import Shape
from nnet.tensor.program import Buffer, Guard, Origin

_MOST_KERNEL_OUTPUTS = 8
_SMALL_KERNEL = 8192
_ALIASES = ("buffer", "view", "reshape")


class Group:
    """The nodes that one instruction computes. Groups run in the order of their `position`."""

    __slots__ = ("cycle", "guard", "members", "origins", "position", "reduced", "shape")

    def __init__(self, position: tuple[int, int], shape: Shape | None, guard: Guard, cycle: Cycle | None) -> None:
        self.position, self.guard, self.cycle = position, guard, cycle
        self.shape = shape  # of the loops, or None if this is no kernel and takes no more members
        self.reduced: Shape | None = None  # the shape that all of its reductions fold to
        self.members: list[Node] = []
        self.origins: set[Origin] = set()


# An earlier group, and whether the later work touches only the element that the group has at the same index.
Dependency = tuple[Group, bool]


class Fusion:
    """Each stored node joins the earliest kernel that has its loops and touches its data, or starts a group."""

    def __init__(self, graph: Graph, storage: Storage) -> None:
        self._storage = storage
        self._side_work_start = len(graph.nodes) if graph.side_work_start is None else graph.side_work_start
        self._producers: dict[Node, Group] = {}  # the last group that a node's value waits for
        self._accesses: defaultdict[Buffer, list[Dependency]] = defaultdict(list)  # of variables
        self._readers: defaultdict[Group | Buffer, list[Group]] = defaultdict(list)
        self.groups: list[Group] = []
        # Nodes that are read from memory. A stored node that is not among them stays in registers after all.
        self.loaded: set[Node] = set()
        for cycle, run in groupby(storage.nodes, graph.cycles.get):
            nodes = list(run)
            # The groups of a cycle share the first number of their position, so that no other comes between them.
            self._cycle_position = len(self.groups) + 1
            for node in nodes:
                self._visit(node)
            if cycle:  # nothing in it is complete until its last step
                self._producers |= dict.fromkeys(nodes, self.groups[-1])
        self.groups.sort(key=lambda group: group.position)

    def _visit(self, node: Node) -> None:
        if node.operation in _ALIASES or node in self._storage.satisfied:
            self.loaded.update(node.sources)
            groups = [self._producers[source] for source in node.sources if source in self._producers]
            if groups:
                self._producers[node] = max(groups, key=lambda group: group.position)
        elif node not in self._storage.inlined:
            self._add(node)

    def _leaves(self, node: Node) -> tuple[list[Node], set[Origin]]:
        """The stored nodes that computing this one reads, and the origins of the work between."""
        leaves, seen, pending, origins = [], set(), list(node.sources), {node.origin}
        while pending:
            source = pending.pop()
            if source not in seen:
                seen.add(source)
                if source in self._storage.inlined:
                    pending += source.sources
                    if source.sources:  # a scalar belongs to all who use it
                        origins.add(source.origin)
                else:
                    leaves.append(source)
        return leaves, origins

    def _add(self, node: Node) -> None:
        storage, producers, cycle = self._storage, self._producers, self._storage.cycles.get(node)
        is_kernel = node.operation not in ("indexed", "fold", "host") and node not in storage.products
        shape = loop_shape(node) if is_kernel else None
        reduced = trimmed(node.shape) if node.operation in REDUCTIONS else None
        leaves, purposes = self._leaves(node)
        full_size = [leaf for leaf in leaves if trimmed(leaf.shape) == shape]
        dependencies = [
            (producers[leaf], leaf in full_size and leaf.operation not in _ALIASES and leaf.operation not in REDUCTIONS)
            for leaf in leaves
            if leaf in producers
        ]
        written = _written_variables(node)
        for variable in written:
            dependencies += self._accesses[variable]
        # Values that one kernel made, or that lie in one buffer, are worth reading together.
        origins = [producers.get(leaf) or storage.place(leaf).buffer for leaf in full_size]
        origins = [origin for origin in origins if isinstance(origin, Group) or origin.size > 1]

        latest = max([group.position for group, _ in dependencies], default=(0, 0))
        candidates = [origin for origin in origins if isinstance(origin, Group)]
        candidates += [reader for origin in origins for reader in self._readers[origin]]
        candidates = [
            group
            for group in candidates
            if group.position >= latest
            and (group.shape, group.guard, group.cycle) == (shape, storage.guards[node], cycle)
            and (reduced is None or group.reduced in (None, reduced))
            and len(group.members) < _MOST_KERNEL_OUTPUTS
            and all(same_index for earlier, same_index in dependencies if earlier is group)
        ]
        if candidates:
            group = min(candidates, key=lambda group: group.position)
        else:
            number = len(self.groups) + 1
            # Small work runs early too, so that it does not come between two large kernels that could be one.
            is_small = shape is not None and prod(shape) <= _SMALL_KERNEL
            early = is_small or node.number >= self._side_work_start
            first = self._cycle_position if cycle else latest[0] if early else number
            group = Group((first, number), shape, storage.guards[node], cycle)
            self.groups.append(group)

        group.members.append(node)
        # A kernel counts for the pass that started it, though it may repeat or take on a little work of another.
        phase = storage.products.get(group.members[0], group.members[0]).origin.phase
        group.origins.update(origin for origin in purposes if origin.phase == phase)
        if reduced is not None:
            group.reduced = reduced
        producers[node] = group
        self.loaded.update(leaf for leaf in leaves if producers.get(leaf) is not group)
        for origin in origins:
            self._readers[origin].append(group)
        for leaf in leaves:
            buffer = storage.place(leaf).buffer
            if buffer.kind == "variable":
                self._accesses[buffer].append((group, leaf.operation == "buffer" and leaf in full_size))
        for variable in written:
            self._accesses[variable] = [(group, False)]


def _written_variables(node: Node) -> tuple[Buffer, ...]:
    if node.operation == "host":
        return tuple(node.attribute[1])
    if node.operation == "fold":
        return (node.attribute[1],)
    if node.operation == "write" and node.attribute[0].buffer.kind == "variable":
        return (node.attribute[0].buffer,)
    return ()

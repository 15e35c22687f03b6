"""Decides which values of a graph are kept in memory, and where. All others are recomputed where they are used."""

from math import ceil, inf

from nnet.tensor.graph import Graph, Node
from nnet.tensor.operations import COSTLY, ELEMENTWISE, REDUCTIONS
from nnet.tensor.pattern import Pattern, Shape
from nnet.tensor.program import Buffer, Guard, Operand

# A value with several users is recomputed for each if that reads one array and takes at most this many operations.
_MOST_RECOMPUTED_OPERATIONS = 6
# Bounds the size of a kernel, and the depth of the recursion that builds it.
_MOST_FUSED_OPERATIONS = 100


def trimmed(shape: Shape) -> Shape:
    """Without leading axes of dim 1, which do not change what broadcasts."""
    while shape and shape[0] == 1:
        shape = shape[1:]
    return shape


def loop_shape(node: Node) -> Shape:
    """The indexes that a kernel visits to compute this node."""
    return trimmed(node.sources[0].shape if node.operation in REDUCTIONS else node.shape)


class Storage:
    """`nodes` are those that some effect needs, in order. `inlined` ones have no memory of their own."""

    def __init__(self, graph: Graph) -> None:
        self.users: dict[Node, list[Node]] = {effect: [] for effect in graph.effects}
        self.guards: dict[Node, Guard] = {}
        self.inlined: set[Node] = set()
        self.cycles = graph.cycles
        # The product that an elementwise expression finishes, and so is the epilogue of.
        self.products: dict[Node, Node] = {}
        # Writes that have nothing left to do, because their value is computed in their place.
        self.satisfied: set[Node] = set()
        self._places: dict[Node, Operand] = {}
        self._find_users(graph)
        self.nodes = [node for node in graph.nodes if node in self.users]
        self._choose_inlined(graph)
        for node in self.nodes:
            if node.operation == "write" and self._can_compute_in_place(node):
                self._places[node.sources[0]] = node.attribute[0]
                self.satisfied.add(node)

    def place(self, node: Node) -> Operand:
        """Where a node that is not inlined lies."""
        place = self._places.get(node)
        if place is None:
            if node.operation == "view":
                buffer, pattern = self.place(node.sources[0])
                place = Operand(buffer, node.attribute.apply(pattern))
            elif node.operation == "reshape":
                buffer, pattern = self.place(node.sources[0])
                place = Operand(buffer, Pattern.contiguous(node.shape, pattern.offset))
            elif node.operation == "write":
                place = node.attribute[0]
            else:
                place = Operand.whole(
                    node.attribute if node.operation == "buffer" else Buffer("", node.shape, "scratch")
                )
            self._places[node] = place
        return place

    def _find_users(self, graph: Graph) -> None:
        """An effect runs under its own flag; any other node runs whenever one of its users does."""
        users, guards = self.users, self.guards
        for effect in graph.effects:
            flag = effect.attribute[-1]
            guards[effect] = None if flag is None else frozenset([flag])
        for cycle in set(graph.cycles.values()):
            for write in cycle.writes:
                users[write], guards[write] = [], None
        for node in reversed(graph.nodes):
            if node not in users:
                continue
            if node not in guards:
                guard: Guard = frozenset()
                for user in users[node]:
                    theirs = guards[user]
                    guard = None if guard is None or theirs is None else guard | theirs
                guards[node] = guard
            for source in dict.fromkeys(node.sources):
                users.setdefault(source, []).append(node)

    def _choose_inlined(self, graph: Graph) -> None:
        costs: dict[Node, int] = {}
        arrays: dict[Node, set[Node]] = {}  # the full-size arrays that an inlined expression reads
        # The last node that may evaluate this one, before a variable that it reads is overwritten.
        deadlines: dict[Node, float] = {value: write.number for value, write in graph.replaced_by.items()}
        for node in self.nodes:
            operation, sources = node.operation, node.sources
            if operation == "buffer":
                continue
            if operation == "scalar":
                self.inlined.add(node)
                costs[node], arrays[node] = 0, set()
                continue
            elementwise = operation in ELEMENTWISE or operation == "write"
            deadline = min([deadlines.get(source, inf) for source in sources])
            if node.number > deadline:
                raise ValueError(f"{operation} reads a variable after it was overwritten")
            # Only an elementwise reader can share a kernel with the write: any other would see half-written values.
            if not elementwise and deadline < inf:
                deadline = ceil(deadline) - 0.5
            if operation in ("view", "reshape"):
                deadlines[node] = deadline
            if operation == "product":
                self.products[node] = node
            elif elementwise:
                *others, last = [s for s in dict.fromkeys(sources) if s in self.inlined and s in self.products] or [
                    node
                ]
                self.inlined.difference_update(others)
                if last is not node:
                    self.products[node] = self.products[last]
            if operation not in ELEMENTWISE and operation != "product":
                continue
            shape, cost, read = trimmed(node.shape), _MOST_RECOMPUTED_OPERATIONS if operation in COSTLY else 0, set()
            for source in sources:
                if source in self.inlined:
                    cost += costs[source]
                    read |= arrays[source]
                elif trimmed(source.shape) == shape:
                    read.add(source)
            cheap = len(read) <= 1 and cost < _MOST_RECOMPUTED_OPERATIONS
            if cost < _MOST_FUSED_OPERATIONS and self._users_can_inline(node, shape, deadline, cheap):
                self.inlined.add(node)
                costs[node], arrays[node], deadlines[node] = cost + 1, read, deadline

    def _users_can_inline(self, node: Node, shape: Shape, deadline: float, cheap: bool) -> bool:
        users, holds_product = self.users[node], node in self.products
        if len(users) > 1 and (holds_product or not cheap):
            return False
        return all(
            (user.operation in ELEMENTWISE or user.operation == "write" or user.operation in REDUCTIONS)
            and not (holds_product and (user.operation in REDUCTIONS or self.cycles.get(user) != self.cycles.get(node)))
            and loop_shape(user) == shape
            and user.number <= deadline
            for user in users
        )

    def _can_compute_in_place(self, write: Node) -> bool:
        """Whether a stored value can live inside the padded or concatenated tensor that it is a part of."""
        (source,), (buffer, pattern) = write.sources, write.attribute[0]
        operation = source.operation
        return (
            buffer.kind == "scratch"
            and (operation in ELEMENTWISE or operation in REDUCTIONS or operation == "product")
            and source not in self.inlined
            and source not in self._places
            and source.shape == write.shape
            and (
                pattern.is_contiguous() or not any(user.operation in ("reshape", "host") for user in self.users[source])
            )
        )

"""From a graph to a `Program`."""

from itertools import groupby

from nnet.compiler.fusion import Fusion, Group
from nnet.compiler.loops import cut_into_steps, reuse_step_memory
from nnet.compiler.memory import plan_memory
from nnet.compiler.storage import Storage
from nnet.tensor.graph import Graph, Node
from nnet.tensor.operations import REDUCTIONS
from nnet.tensor.pattern import Pattern, Shape, broadcast_shape
from nnet.tensor.program import (
    Host,
    IndexedSum,
    Instruction,
    Kernel,
    Operand,
    Origin,
    Product,
    Program,
    Result,
    Step,
    compress,
)


def lower(graph: Graph) -> Program:
    """The program that carries out the graph's writes."""
    storage = Storage(graph)
    fusion = Fusion(graph, storage)
    instructions: list[Instruction] = []
    origins: list[set[Origin]] = []
    for cycle, run in groupby(fusion.groups, lambda group: group.cycle):
        groups = list(run)
        each = [group.origins for group in groups]
        origins += [set().union(*each)] if cycle and cycle.steps > 1 else each
        own = [_instruction(group, storage, fusion.loaded) for group in groups]
        instructions += [cut_into_steps(own, cycle)] if cycle else map(compress, own)
    instructions = reuse_step_memory(instructions)
    return Program(instructions, *plan_memory(instructions), graph.dtype, graph.checks, origins)


def _instruction(group: Group, storage: Storage, loaded: set[Node]) -> Instruction:
    node = group.members[0]
    if group.shape is not None:
        return _kernel(group, group.shape, storage, loaded)
    if node.operation == "indexed":
        reduction, has_tables = node.attribute
        places = map(storage.place, node.sources)
        factors = tuple([next(places) for _ in has_tables[1:]])
        tables = tuple([next(places) if has_table else None for has_table in has_tables])
        shape = (*node.shape[:2], (tables[0] or factors[0]).pattern.dims[2], node.shape[3])
        return IndexedSum(shape, factors, tables, storage.place(node), reduction, group.guard)
    if node.operation == "fold":
        (reduction, variable, _), (terms, table) = node.attribute, map(storage.place, node.sources)
        output = Operand(variable, Pattern.contiguous((1, 1, *variable.shape)))
        return IndexedSum(terms.pattern.dims, (terms,), (None, table), output, reduction, in_place=True)
    if node.operation == "host":
        return Host(node.attribute[0], tuple(map(storage.place, node.sources)), node.attribute[1], group.guard)

    product = storage.products[node]
    shape = broadcast_shape([source.shape for source in product.sources])
    summed = len(shape) - len(product.shape)

    def extended(operand: Operand) -> Operand:
        dims, strides, offset = operand.pattern
        return Operand(operand.buffer, Pattern(dims + (1,) * summed, strides + (0,) * summed, offset))

    kernel = _kernel(group, product.shape + (1,) * summed, storage, loaded)
    epilogue = kernel._replace(inputs=tuple(map(extended, kernel.inputs)), outputs=(extended(kernel.outputs[0]),))
    left, right = map(storage.place, product.sources)
    return Product(shape, left, right, epilogue, group.guard)


def _kernel(group: Group, shape: Shape, storage: Storage, loaded: set[Node]) -> Kernel:
    body = _Body(group, storage)
    kept = [node for node in group.members if node in loaded or node.operation == "write"]
    results = [Result(body.step(node), node.operation if node.operation in REDUCTIONS else None) for node in kept]
    outputs = tuple(map(storage.place, kept))
    return Kernel(
        shape, tuple(body.inputs), tuple(body.scalars), tuple(body.steps), outputs, tuple(results), group.guard
    )


class _Body:
    """Collects the steps that compute a group's members."""

    def __init__(self, group: Group, storage: Storage) -> None:
        self._group, self._storage = group, storage
        self.inputs: list[Operand] = []
        self.scalars: list[float] = []
        self.steps: list[Step] = []
        self._positions: dict[Node, int] = {}

    def step(self, node: Node) -> int:
        """The position of the step that has this node's value."""
        if node.operation == "scalar":
            # Each use gets its own argument, so that the code does not depend on which scalars happen to be equal.
            self.scalars.append(node.attribute)
            step = Step("scalar", (len(self.scalars) - 1,))
        elif node in self._positions:
            return self._positions[node]
        elif node not in self._storage.inlined and node not in self._group.members:
            self.inputs.append(self._storage.place(node))
            step = Step("load", (len(self.inputs) - 1,))
        elif node.operation == "product":
            step = Step("product")
        elif node.operation in ("copy", "write") or node.operation in REDUCTIONS:
            return self.step(node.sources[0])
        else:
            step = Step(node.operation, tuple([self.step(source) for source in node.sources]))
        self.steps.append(step)
        self._positions[node] = len(self.steps) - 1
        return self._positions[node]

"""From a graph to a `Program`."""

import numpy as np

from nnet.compiler.fusion import Fusion, Group
from nnet.compiler.memory import plan_memory
from nnet.compiler.storage import Storage
from nnet.tensor.graph import Graph, Node
from nnet.tensor.operations import REDUCTIONS
from nnet.tensor.pattern import Pattern, Shape, broadcast_shape
from nnet.tensor.program import (
    Gather,
    Host,
    Instruction,
    Kernel,
    Operand,
    Product,
    Program,
    Result,
    Step,
    compress_kernel,
    compress_product,
)


def lower(graph: Graph) -> Program:
    """The program that carries out the graph's writes."""
    storage = Storage(graph)
    fusion = Fusion(graph, storage)
    instructions = [_instruction(group, storage, fusion.loaded) for group in fusion.groups]
    return Program(instructions, *plan_memory(instructions), graph.dtype)


def _instruction(group: Group, storage: Storage, loaded: set[Node]) -> Instruction:
    node = group.members[0]
    if group.shape is not None:
        return compress_kernel(_kernel(group, group.shape, storage, loaded))
    if node.operation == "gather":
        source, output = (_as_matrix(storage.place(value)) for value in (node.sources[0], node))
        return Gather(source, np.frombuffer(node.attribute, np.int32), output, group.guard)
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
    return compress_product(Product(shape, left, right, epilogue, group.guard))


def _as_matrix(operand: Operand) -> Operand:
    buffer, pattern = operand
    rows = pattern.dims[0]
    return Operand(buffer, Pattern.contiguous((rows, pattern.num_elements // rows), pattern.offset))


def _kernel(group: Group, shape: Shape, storage: Storage, loaded: set[Node]) -> Kernel:
    inputs: list[Operand] = []
    scalars: list[float] = []
    steps: list[Step] = []
    positions: dict[Node, int] = {}

    def evaluate(node: Node) -> int:
        if node in positions:
            return positions[node]
        if node.operation == "scalar":
            # Each use gets its own argument, so that the code does not depend on which scalars happen to be equal.
            scalars.append(node.attribute)
            steps.append(Step("scalar", (len(scalars) - 1,)))
            return len(steps) - 1
        if node not in storage.inlined and node not in group.members:
            inputs.append(storage.place(node))
            step = Step("load", (len(inputs) - 1,))
        elif node.operation == "product":
            step = Step("product")
        elif node.operation in ("copy", "write") or node.operation in REDUCTIONS:
            return evaluate(node.sources[0])
        else:
            step = Step(node.operation, tuple([evaluate(source) for source in node.sources]))
        steps.append(step)
        positions[node] = len(steps) - 1
        return positions[node]

    kept = [node for node in group.members if node in loaded or node.operation == "write"]
    results = tuple([Result(evaluate(node), node.operation if node.operation in REDUCTIONS else None) for node in kept])
    outputs = tuple(map(storage.place, kept))
    return Kernel(shape, tuple(inputs), tuple(scalars), tuple(steps), outputs, results, group.guard)

"""Turns the instructions of a cycle, which cover all of its frames, into a `Loop` over a few frames at a time."""

from collections import defaultdict
from collections.abc import Sequence

from nnet.tensor.graph import Cycle
from nnet.tensor.pattern import Pattern, Shape
from nnet.tensor.program import Buffer, Host, Instruction, Loop, Operand, Product, compress, operands, with_operands


def cut_into_steps(instructions: Sequence[Instruction], cycle: Cycle) -> Loop:
    body, advances = [], []

    def one_step(shape: Shape) -> Shape:
        return (shape[0] // cycle.steps, *shape[1:])

    for work in instructions:
        if isinstance(work, Host | Loop):
            raise ValueError("only work on the device can be inside a cycle")
        pieces = []
        for buffer, pattern in operands(work):
            extra = max(pattern.rank - len(work.shape), 0)  # leading axes of dim 1
            dims, strides, offset = pattern.padded(len(work.shape))
            dims, strides, advance = dims[extra:], strides[extra:], 0
            if dims[0] > 1:
                dims = one_step(dims)
                advance = dims[0] * strides[0]
            if cycle.is_reversed:
                offset, advance = offset + advance * (cycle.steps - 1), -advance
            pieces.append(Operand(buffer, Pattern.strided(dims, strides, offset)))
            advances.append(advance)
        step = with_operands(work, pieces)._replace(shape=one_step(work.shape))
        if isinstance(step, Product):
            step = step._replace(epilogue=step.epilogue._replace(shape=one_step(step.epilogue.shape)))
        body.append(compress(step))
    return Loop(cycle.steps, tuple(body), tuple(advances))


def reuse_step_memory(instructions: Sequence[Instruction]) -> list[Instruction]:
    """A value that is read only in the step that makes it needs memory for one step, which then stays in cache."""
    if not any(isinstance(instruction, Loop) for instruction in instructions):
        return list(instructions)
    users: defaultdict[Buffer, set[int]] = defaultdict(set)
    for position, instruction in enumerate(instructions):
        for buffer, _ in operands(instruction):
            users[buffer].add(position)
    private = {buffer for buffer, own in users.items() if buffer.kind == "scratch" and len(own) == 1}
    return [_shrunk(work, private) if isinstance(work, Loop) else work for work in instructions]


def _shrunk(loop: Loop, private: set[Buffer]) -> Loop:
    """A delayed value is never `private`, since its padding is written before the loop."""
    uses = list(zip(operands(loop), loop.advances, strict=True))
    kept = {buffer for (buffer, _), advance in uses if abs(advance) * loop.steps != buffer.size}
    smaller = {
        buffer: Buffer("", (abs(advance),), "scratch")
        for (buffer, _), advance in uses
        if buffer in private and buffer not in kept
    }

    def moved(operand: Operand) -> Operand:
        buffer, pattern = operand
        if buffer not in smaller:
            return operand
        return Operand(smaller[buffer], pattern._replace(offset=pattern.offset % smaller[buffer].size))

    body = [with_operands(work, list(map(moved, operands(work)))) for work in loop.body]
    advances = [0 if buffer in smaller else advance for (buffer, _), advance in uses]
    return loop._replace(body=tuple(body), advances=tuple(advances))

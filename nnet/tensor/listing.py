"""A `Program` as text for people."""

from collections import Counter
from collections.abc import Sequence

from nnet.tensor.program import Buffer, IndexedSum, Instruction, Kernel, Loop, Operand, Product, Program, operands

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "greater": ">", "equal": "=="}


def list_program(program: Program) -> str:
    """One paragraph an instruction. An operand reads `buffer[dim*stride ... +offset]`."""
    names = {buffer: f"%{number}" for number, buffer in enumerate(program.offsets)}
    megabytes = program.arena_size * program.dtype.itemsize / 1e6
    lines = [f"# {len(program.instructions)} instructions, {megabytes:.2f} MB of scratch memory"]
    for position, instruction in enumerate(program.instructions):
        heading, body = _describe(instruction, names)
        guard = f" when {' or '.join(sorted(instruction.when))}" if instruction.when else ""
        lines += [f"{position}: {heading}{guard}", *(f"    {line}" for line in body)]
    return "\n".join(lines) + "\n"


def aligned(rows: Sequence[Sequence[str]], text_columns: int = 1) -> list[str]:
    """The lines of a table. The first columns are aligned on the left, and the others on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if at < text_columns else '>'}{width}" for at, width in enumerate(widths)]
    return ["  ".join(map(format, row, formats)) for row in rows]


def _name(operand: Operand, names: dict[Buffer, str]) -> str:
    return f"{names.get(operand.buffer, operand.buffer.name)}{operand.pattern}"


def _describe(instruction: Instruction, names: dict[Buffer, str]) -> tuple[str, list[str]]:
    if isinstance(instruction, Kernel):
        return f"kernel {list(instruction.shape)}", _statements(instruction, names)
    if isinstance(instruction, Product):
        factors = f"product = sum({_name(instruction.left, names)} * {_name(instruction.right, names)})"
        return f"add_product {list(instruction.shape)}", [factors, *_statements(instruction.epilogue, names)]
    if isinstance(instruction, Loop):
        lines, advances = [], iter(instruction.advances)
        for work in instruction.body:
            heading, body = _describe(work, names)
            moves = " ".join(f"{next(advances):+}" for _ in operands(work))
            lines += [f"{heading}, moving by {moves}", *(f"    {line}" for line in body)]
        return f"loop of {instruction.steps} steps", lines
    if isinstance(instruction, IndexedSum):
        *terms, output = (
            _name(operand, names) + (f" at {_name(table, names)}" if table else "")
            for operand, table in zip((*instruction.factors, instruction.output), instruction.tables, strict=True)
        )
        heading = f"indexed {list(instruction.shape)}" + " in place" * instruction.in_place
        return heading, [f"{output} = {instruction.reduction}({' * '.join(terms)})"]
    inputs = ", ".join(_name(operand, names) for operand in instruction.inputs)
    return "host", [f"{', '.join(buffer.name for buffer in instruction.outputs)} = host({inputs})"]


def _statements(kernel: Kernel, names: dict[Buffer, str]) -> list[str]:
    uses = Counter(result.step for result in kernel.results)
    uses.update(argument for step in kernel.steps if step.operation not in ("load", "scalar") for argument in step[1])
    lines: list[str] = []
    texts: list[str] = []
    for position, (operation, arguments) in enumerate(kernel.steps):
        if operation == "load":
            text = _name(kernel.inputs[arguments[0]], names)
        elif operation == "scalar":
            text = f"{kernel.scalars[arguments[0]]:g}"
        elif operation in _SYMBOLS:
            text = f"({texts[arguments[0]]} {_SYMBOLS[operation]} {texts[arguments[1]]})"
        else:
            text = f"{operation}({', '.join(texts[argument] for argument in arguments)})" if arguments else operation
        if uses[position] > 1:
            lines.append(f"v{len(lines)} = {text}")
            text = f"v{len(lines) - 1}"
        texts.append(text)
    for output, (step, reduction) in zip(kernel.outputs, kernel.results, strict=True):
        lines.append(f"{_name(output, names)} = {f'{reduction}({texts[step]})' if reduction else texts[step]}")
    return lines

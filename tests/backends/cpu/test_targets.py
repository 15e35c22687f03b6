"""Code for every processor is generated on any host."""

import re

import pytest
from llvmlite import binding

from nnet.backends.cpu import jit
from nnet.backends.cpu.indexed import indexed_code
from nnet.backends.cpu.kernels import kernel_code
from nnet.backends.cpu.product_code import epilogue_code, multiply_code, pack_code
from nnet.backends.cpu.products import _choose_tile
from nnet.backends.cpu.rows import CONSTANT, CONTIGUOUS, STRIDED, Formula
from nnet.backends.cpu.threads import runner_code
from nnet.backends.cpu.vector_math import VECTOR_OPERATIONS
from nnet.tensor.program import Result, Step
from tests.backends.cpu.targets import TARGETS

ELF_MACHINES = {True: 62, False: 183}  # x86-64, AArch64
REGISTERS = {"avx512": "%zmm", "avx2": "%ymm", "sse2": "%xmm", "neon": r"v\d+\.(4s|2d)"}


def every_operation():
    arities = {"where": 3, **dict.fromkeys(["copy", "floor", "sqrt", "exp", "log", "tanh"], 1)}
    steps = [Step("scalar", (0,)), *(Step("load", (number,)) for number in range(3))]
    for name in VECTOR_OPERATIONS:
        steps.append(Step(name, (len(steps) - 1, len(steps) % 4, 0)[: arities.get(name, 2)]))
    return tuple(steps)


@pytest.mark.parametrize("itemsize", [4, 8])
@pytest.mark.parametrize("name", TARGETS)
def test_every_kind_of_function_compiles(name, itemsize):
    target, steps = TARGETS[name], every_operation()
    vectors, spacings, last = target.vectors(itemsize), (CONSTANT, CONTIGUOUS, STRIDED), len(steps) - 1
    tile = _choose_tile(0, 1024, vectors)
    results = (Result(last), Result(2, "sum"), Result(3, "max"))
    finish = (Step("product"), Step("load", (0,)), Step("add", (0, 1)))
    functions = [
        kernel_code(Formula(steps, results, (*spacings, STRIDED, CONTIGUOUS, CONSTANT), vectors), (False, True)),
        indexed_code((*spacings, CONTIGUOUS), (False, True, True, True), "sum", vectors, 0),
        indexed_code((CONTIGUOUS, CONTIGUOUS), (True, False), "max", vectors._replace(lanes=1), 1),
        pack_code(tile, CONTIGUOUS),
        pack_code(tile, STRIDED),
        multiply_code(tile, STRIDED),
        epilogue_code(Formula(finish, (Result(2),), (CONTIGUOUS, STRIDED), vectors), (True, True), tile),
        runner_code(target.is_x86),
    ]
    for function in functions:
        code = jit.compile_object(str(function), target)
        assert (code[:4], code[18]) == (b"\x7fELF", ELF_MACHINES[target.is_x86])


def multiplying_loops(function, target):
    """The straight runs of assembly that multiply vectors. Only the loops over depth do."""
    module = binding.parse_assembly(str(function))
    module.triple = target.triple
    runs = re.split(r"(?m)^\.LBB\w+:|^.*\s\.LBB\w+$", jit._machine(target).emit_assembly(module))
    return [run for run in runs if re.search(r"fmadd|mulp|fmla", run)]


@pytest.mark.parametrize(("itemsize", "spacing"), [(4, None), (4, CONTIGUOUS), (8, None)])
@pytest.mark.parametrize("name", TARGETS)
def test_the_inner_loops_of_products_keep_their_sums_in_registers(name, itemsize, spacing):
    target = TARGETS[name]
    vectors = target.vectors(itemsize)
    sizes = [(rows, columns) for rows in ([0] if spacing is None else range(1, 41)) for columns in range(1, 330, 4)]
    for tile in {_choose_tile(rows, columns, vectors) for rows, columns in sizes}:
        loops = multiplying_loops(multiply_code(tile, spacing), target)
        assert len(loops) == 3
        for loop in loops:
            assert len(re.findall(rf"(?:fmadd|mulp|fmla).*{REGISTERS[name]}", loop)) == tile.rows * tile.width
            # An address may be reloaded from the stack, which costs one spare load. A vector may not.
            stack_accesses = re.findall(r".*\br?sp\b.*", loop)
            assert not any(re.search(r"%[xyz]mm|\b[qdsv]\d", access) for access in stack_accesses), tile

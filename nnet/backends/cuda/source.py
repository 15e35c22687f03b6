"""Prints kernels as CUDA C. Sizes, strides, addresses and scalars are arguments, so they select no new code."""

import struct
from collections.abc import Sequence
from enum import Enum
from textwrap import indent
from typing import NamedTuple

import numpy as np

from nnet.tensor.operations import HASH_ROUNDS, HASH_SPREAD
from nnet.tensor.program import Result, Step

BLOCK_BITS = 8
BLOCK_THREADS = 1 << BLOCK_BITS
VECTOR_BYTES = 16
ENTRY = "KERNEL_NAME"  # stands for a kernel's name, which is a digest of its source

_HASH_MIXING = "\n".join(f"    state = (state ^ (state >> {shift})) * {factor:#x}u;" for shift, factor in HASH_ROUNDS)

# Begins every module.
PRELUDE = f"""\
struct Divisor {{ int dim; unsigned magic; int shift; }};
struct LongDivisor {{ long long dim, magic, shift; }};

// Divides `rest` by a dim, and returns the remainder.
__device__ inline int take_digit(int& rest, Divisor divisor) {{
    const int whole = rest;
    rest = (__umulhi((unsigned)whole, divisor.magic) + (unsigned)whole) >> divisor.shift;
    return whole - rest * divisor.dim;
}}
__device__ inline long long take_digit(long long& rest, LongDivisor divisor) {{
    const long long whole = rest;
    rest = whole / divisor.dim;
    return whole - rest * divisor.dim;
}}

template <class Real> __device__ inline void load(Real (&x)[1], const Real* from) {{ x[0] = *from; }}
template <class Real> __device__ inline void store(const Real (&x)[1], Real* to) {{ *to = x[0]; }}
__device__ inline void load(float (&x)[4], const float* from) {{
    const float4 vector = *(const float4*)from;
    x[0] = vector.x, x[1] = vector.y, x[2] = vector.z, x[3] = vector.w;
}}
__device__ inline void load(double (&x)[2], const double* from) {{
    const double2 vector = *(const double2*)from;
    x[0] = vector.x, x[1] = vector.y;
}}
__device__ inline void store(const float (&x)[4], float* to) {{ *(float4*)to = make_float4(x[0], x[1], x[2], x[3]); }}
__device__ inline void store(const double (&x)[2], double* to) {{ *(double2*)to = make_double2(x[0], x[1]); }}

__device__ inline float hash(float first, float second) {{
    unsigned state = __float_as_uint(first) + __float_as_uint(second) * {HASH_SPREAD:#x}u;
{_HASH_MIXING}
    return (float)(state >> 8) * (1.0f / 16777216.0f);
}}

struct Sum {{
    __device__ static float start() {{ return 0.0f; }}
    template <class Real> __device__ static Real fold(Real a, Real b) {{ return a + b; }}
}};
struct Max {{
    __device__ static float start() {{ return __uint_as_float(0xff800000u); }}
    template <class Real> __device__ static Real fold(Real a, Real b) {{ return a < b || b != b ? b : a; }}
}};

// Leaves a team's total with its member 0. Members are `spacing` threads apart. The whole block must call this.
// A call writes each slot at most once, and its last barrier frees them for the next call.
template <class Reduction, class Real, int width>
__device__ inline void fold_team(Real (&total)[width], Real* slots, int member, int team, int spacing) {{
    Real* own = slots + threadIdx.x;
    for (int half = team / 2; half > 0; half /= 2) {{
        if (member >= half && member < 2 * half)
            for (int lane = 0; lane < width; ++lane) own[lane * {BLOCK_THREADS}] = total[lane];
        __syncthreads();
        if (member < half)
            for (int lane = 0; lane < width; ++lane)
                total[lane] = Reduction::fold(total[lane], own[lane * {BLOCK_THREADS} + half * spacing]);
    }}
    __syncthreads();
}}
"""

_EXPRESSIONS = {
    "copy": "{0}",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "maximum": "{0} < {1} ? {1} : {0}",
    "minimum": "{0} > {1} ? {1} : {0}",
    "greater": "{0} > {1} ? 1 : 0",
    "equal": "{0} == {1} ? 1 : 0",
    "where": "{0} != 0 ? {1} : {2}",
    "floor": "floor{f}({0})",
    "sqrt": "sqrt{f}({0})",
    "exp": "exp{f}({0})",
    "log": "log{f}({0})",
    "tanh": "tanh{f}({0})",
    "hash": "hash((float){0}, (float){1})",
}


class Types(NamedTuple):
    itemsize: int
    long_indexes: bool

    def pack(self, scalars: Sequence[float], indexes: Sequence[int], dims: Sequence[int]) -> bytes:
        """The fields of a kernel's argument that follow its pointers, with C's padding."""
        with np.errstate(over="ignore"):
            reals = np.array(scalars, f"f{self.itemsize}").tolist()
        real, index = "f" if self.itemsize == 4 else "d", "q" if self.long_indexes else "i"
        divisors = [field for dim in dims for field in _divisor(dim)]
        layout = f"@{len(reals)}{real}{len(indexes)}{index}{('qqq' if self.long_indexes else 'iIi') * len(dims)}0P"
        return struct.pack(layout, *reals, *indexes, *divisors)


def _divisor(dim: int) -> tuple[int, int, int]:
    """n // dim == ((n * magic >> 32) + n) >> shift, for n below 2**31 (Granlund and Montgomery)."""
    shift = (dim - 1).bit_length()
    return dim, (((1 << shift) - dim) << 32) // dim + 1, shift


class Formula(NamedTuple):
    """All that the code of a Kernel depends on.

    A "place" is an index into the axes that are kept, and a "term" one into those that are reduced. A thread takes
    `max(widths)` neighbours on the last axis at once, so that axis is counted in such vectors.
    """

    steps: tuple[Step, ...]
    results: tuple[Result, ...]
    scalars: int
    reduced: tuple[bool, ...]  # for each axis
    widths: tuple[int, ...]  # for each input, then each output: a whole vector, or 1 if its last stride is 0
    types: Types


def kernel_source(formula: Formula) -> str:
    """The argument holds pointers, scalars, then places, terms, team bits, each operand's strides, and the dims."""
    operands, rank = len(formula.widths), len(formula.reduced)
    fields = [
        f"Real* pointers[{operands}];",
        *[f"Real scalars[{formula.scalars}];"] * (formula.scalars > 0),
        f"Index places, terms, team_bits, strides[{operands}][{rank}];",
        f"Dim dims[{rank}];",
    ]
    reduces = any(result.reduction for result in formula.results)
    return _function(formula.types, fields, _reduction(formula) if reduces else _map(formula))


class Terms(Enum):
    """Those of an IndexedSum that one thread takes, as the bounds of its loop."""

    ONE = "term = i2; term <= i2"  # the output has no table
    OF_A_ROW = "term = a.starts[i2]; term < a.starts[i2 + 1]"
    ALL = "term = 0; term < a.terms"  # any may go to any row, and the output is already filled


def indexed_source(
    widths: tuple[int, ...], has_tables: tuple[bool, ...], reduction: str, share: Terms, types: Types
) -> str:
    """The argument holds the factors, the output, the tables and perhaps `starts`; then sizes, strides and dims."""
    output, count, fold = len(widths) - 1, len(widths) + sum(has_tables), reduction.title()
    fields = [
        f"Real* pointers[{count}];",
        *["const int* starts;"] * (share is Terms.OF_A_ROW),
        f"Index places, terms, strides[{count}][4];",
        "Dim dims[4];",
    ]

    def address(operand: int, row: str) -> str:
        indexes = enumerate(("i0", "i1", row, "i3"))
        return f"a.pointers[{operand}] + ({' + '.join(f'{at} * a.strides[{operand}][{axis}]' for axis, at in indexes)})"

    tables = iter(range(len(widths), count))
    rows = [f"(Index)*({address(next(tables), 'term')})" if has_table else "term" for has_table in has_tables]
    factors = " * ".join(f"x{n}[{'lane' if widths[n] > 1 else 0}]" for n in range(output))
    each_lane = f"for (int lane = 0; lane < {widths[output]}; ++lane) total[lane] ="
    step = [
        *(f"const Index r{n} = {row}; if (r{n} < 0) continue;" for n, row in enumerate(rows)),
        *(f"Real x{n}[{widths[n]}]; load(x{n}, {address(n, f'r{n}')});" for n in range(output)),
        f"{each_lane} {factors};" if reduction == "last" else f"{each_lane} {fold}::fold(total[lane], {factors});",
    ]
    finish = [f"store(total, {address(output, 'i2')});"]
    if share is Terms.ALL:
        target, finish = address(output, f"r{output}"), []
        step = [*step[:-1], f"load(total, {target});", step[-1], f"store(total, {target});"]
    body = [
        *_own_place(),
        "Index i0 = place;",
        *(f"const Index i{axis} = take_digit(i0, a.dims[{axis}]);" for axis in (3, 2, 1)),
        f"Real total[{widths[output]}];",
        *[f"{each_lane} {fold}::start();"] * (share is not Terms.ALL),
        *_block(f"for (Index {share.value}; ++term)", step),
        *finish,
    ]
    return _function(types, fields, body)


def _function(types: Types, fields: list[str], body: list[str]) -> str:
    index, dim = ("long long", "LongDivisor") if types.long_indexes else ("int", "Divisor")
    header = f'extern "C" __global__ void __launch_bounds__({BLOCK_THREADS}) {ENTRY}(const Argument a)'
    lines = [
        f"namespace {ENTRY}_types {{",
        f"typedef {'float' if types.itemsize == 4 else 'double'} Real;",
        f"typedef {index} Index;",
        f"typedef {dim} Dim;",
        *_block("struct Argument", fields, "};"),
        *_block(header, body),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _block(head: str, lines: list[str], end: str = "}") -> list[str]:
    return [f"{head} {{", *(indent(line, "    ") for line in lines), end]


def _own_place() -> list[str]:
    return [
        f"const Index place = (Index)blockIdx.x * {BLOCK_THREADS} + (Index)threadIdx.x;",
        "if (place >= a.places) return;",
    ]


def _map(formula: Formula) -> list[str]:
    return [*_own_place(), *_digits(formula, "place"), *_evaluation(formula)]


def _reduction(formula: Formula) -> list[str]:
    """A team of threads shares the terms of each place, and so do the blocks along y: each stores its own part."""
    # Neighbouring threads always differ on the last axis, so that they touch neighbouring memory.
    if formula.reduced[-1]:
        seats = "member = thread & (team - 1), seat = thread >> a.team_bits, spacing = 1"
    else:
        seats = f"member = thread >> ({BLOCK_BITS} - a.team_bits), seat = thread & (teams - 1), spacing = teams"
    starts, folds, stores = [], [], []
    for operand, (_, reduction) in enumerate(formula.results, len(formula.widths) - len(formula.results)):
        if reduction:
            width, name = formula.widths[operand], reduction.title()
            starts.append(f"Real x{operand}[{width}] = {{{', '.join([f'{name}::start()'] * width)}}};")
            folds.append(f"fold_team<{name}>(x{operand}, slots, member, team, spacing);")
            part = f"(Index)blockIdx.y * a.places * {width}"
            stores.append(f"store(x{operand}, {_address(formula, operand, kept_only=True)} + {part});")
    loop = "for (Index term = (Index)blockIdx.y * team + member; term < a.terms; term += (Index)gridDim.y * team)"
    return [
        f"__shared__ Real slots[{max(formula.widths) * BLOCK_THREADS}];",
        f"const int thread = threadIdx.x, team = 1 << a.team_bits, teams = {BLOCK_THREADS} >> a.team_bits;",
        f"const int {seats};",
        "const Index place = (Index)blockIdx.x * teams + seat;",
        *_digits(formula, "place"),
        *starts,
        *_block(f"if (place < a.places) {loop}", [*_digits(formula, "term"), *_evaluation(formula)]),
        *folds,
        *_block("if (place < a.places && member == 0)", stores),
    ]


def _digits(formula: Formula, counter: str) -> list[str]:
    """Declares the index on each axis that `counter` runs over."""
    axes = [axis for axis, reduced in enumerate(formula.reduced) if reduced == (counter == "term")]
    if not axes:
        return []
    first, *others = axes
    digits = [f"const Index i{axis} = take_digit(i{first}, a.dims[{axis}]);" for axis in reversed(others)]
    return [f"Index i{first} = {counter};", *digits]


def _address(formula: Formula, operand: int, kept_only: bool = False) -> str:
    axes = [axis for axis, reduced in enumerate(formula.reduced) if not (reduced and kept_only)]
    return f"a.pointers[{operand}] + ({' + '.join(f'i{axis} * a.strides[{operand}][{axis}]' for axis in axes) or 0})"


def _evaluation(formula: Formula) -> list[str]:
    """Loads one vector of each input, and stores or folds the results. Operand n is in the registers `xn`."""
    widths, inputs = formula.widths, len(formula.widths) - len(formula.results)
    lanes = [f"x{operand}[{'lane' if width > 1 else 0}]" for operand, width in enumerate(widths)]
    before = [f"Real x{n}[{widths[n]}]; load(x{n}, {_address(formula, n)});" for n in range(inputs)]
    body, after = [], []
    for position, (operation, arguments) in enumerate(formula.steps):
        if operation == "load":
            value = lanes[arguments[0]]
        elif operation == "scalar":
            value = f"a.scalars[{arguments[0]}]"
        else:
            suffix = "f" if formula.types.itemsize == 4 else ""
            value = _EXPRESSIONS[operation].format(*(f"v{argument}" for argument in arguments), f=suffix)
        body.append(f"const Real v{position} = {value};")
    for operand, (step, reduction) in enumerate(formula.results, inputs):
        if reduction:
            body.append(f"{lanes[operand]} = {reduction.title()}::fold({lanes[operand]}, v{step});")
        else:
            before.append(f"Real x{operand}[{widths[operand]}];")
            body.append(f"{lanes[operand]} = v{step};")
            after.append(f"store(x{operand}, {_address(formula, operand)});")
    return [*before, "#pragma unroll", *_block(f"for (int lane = 0; lane < {max(widths)}; ++lane)", body), *after]

"""A small writer of LLVM IR text. It is far quicker than llvmlite's own, and every process writes its kernels anew."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

WORD = 8  # bytes in an i64 or a pointer
Argument: TypeAlias = "Value | float"


def vector_type(lanes: int, element: str) -> str:
    return f"<{lanes} x {element}>"


def element_type(kind: str) -> str:
    return kind[:-1].partition(" x ")[2] if kind[0] == "<" else kind


def retyped(kind: str, element: str) -> str:
    """A type with the same number of lanes."""
    return kind.replace(element_type(kind), element)


def suffix(kind: str) -> str:
    """How the name of an intrinsic spells this type."""
    element = element_type(kind)
    name = {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return f"v{kind[1:].partition(' ')[0]}{name}" if kind[0] == "<" else name


class Value:
    """An SSA value. Arithmetic picks the integer or the floating instruction; adding to a pointer counts bytes."""

    __slots__ = ("function", "name", "type")

    def __init__(self, function: "Function", kind: str, name: str) -> None:
        self.function, self.type, self.name = function, kind, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_real(self) -> bool:
        return element_type(self.type) in ("float", "double")

    def like(self, other: Argument) -> "Value":
        return other if isinstance(other, Value) else self.function.constant(self.type, other)

    def binary(self, instruction: str, other: Argument) -> "Value":
        return self.function.emit(self.type, f"{'f' * self.is_real}{instruction} {self}, {self.like(other).name}")

    def __add__(self, other: Argument) -> "Value":
        if self.type != "ptr":
            return self.binary("add", other)
        offset = other if isinstance(other, Value) else self.function.constant("i64", other)
        return self.function.emit(retyped(offset.type, "ptr"), f"getelementptr i8, {self}, {offset}")

    def __sub__(self, other: Argument) -> "Value":
        return self.binary("sub", other)

    def __mul__(self, other: Argument) -> "Value":
        return self.binary("mul", other)

    def __truediv__(self, other: Argument) -> "Value":
        return self.binary("div", other)

    def _compare(self, real: str, integer: str, other: Argument) -> "Value":
        test = f"fcmp {real}" if self.is_real else f"icmp {integer}"
        return self.function.emit(retyped(self.type, "i1"), f"{test} {self}, {self.like(other).name}")

    def __lt__(self, other: Argument) -> "Value":
        return self._compare("olt", "slt", other)

    def __gt__(self, other: Argument) -> "Value":
        return self._compare("ogt", "sgt", other)

    def equals(self, other: Argument) -> "Value":
        return self._compare("oeq", "eq", other)

    def select(self, if_true: "Value", if_false: Argument) -> "Value":
        return self.function.emit(if_true.type, f"select {self}, {if_true}, {if_true.like(if_false)}")

    def minimum(self, other: Argument) -> "Value":
        return (self > other).select(self.like(other), self)

    def maximum(self, other: Argument) -> "Value":
        return (self < other).select(self.like(other), self)

    def cast(self, instruction: str, element: str) -> "Value":
        kind = retyped(self.type, element)
        return self if kind == self.type else self.function.emit(kind, f"{instruction} {self} to {kind}")

    def intrinsic(self, name: str, *others: Argument) -> "Value":
        return self.function.call(self.type, f"llvm.{name}.{suffix(self.type)}", self, *map(self.like, others))

    def splat(self, lanes: int) -> "Value":
        kind, emit = vector_type(lanes, self.type), self.function.emit
        first = emit(kind, f"insertelement {kind} poison, {self}, i32 0")
        return emit(kind, f"shufflevector {first}, {kind} poison, {vector_type(lanes, 'i32')} zeroinitializer")

    def load(self, kind: str) -> "Value":
        return self.function.emit(kind, f"load {kind}, {self}, align 4")

    def store(self, value: "Value") -> None:
        self.function.statement(f"store {value}, {self}, align 4")

    def word(self, index: "Value | int", kind: str = "i64") -> "Value":
        """An entry of the table of words that this points to."""
        return (self + index * WORD).load(kind)


class Loop:
    """Inside the loop, set `carried` to the values for the next pass. Afterwards it holds the final ones."""

    def __init__(self, index: Value, carried: list[Value]) -> None:
        self.index, self.carried = index, carried


class Function:
    """A function of pointers that returns nothing. `str` gives a module holding it, under the name `ENTRY`."""

    ENTRY = "@entry"

    def __init__(self, parameter_count: int) -> None:
        self.parameters = [Value(self, "ptr", f"%p{number}") for number in range(parameter_count)]
        self._lines = ["start:"]
        self._block = "start"
        self._count = 0
        self._declarations: dict[str, None] = {}

    def __str__(self) -> str:
        parameters = ", ".join(map(str, self.parameters))
        head = f'define void {self.ENTRY}({parameters}) nounwind "min-legal-vector-width"="512" {{'
        return "\n".join([*self._declarations, head, *self._lines, "ret void", "}\n"])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, kind: str, text: str) -> Value:
        name = self._fresh("%v")
        self._lines.append(f"{name} = {text}")
        return Value(self, kind, name)

    def constant(self, kind: str, number: float) -> Value:
        element = element_type(kind)
        if element in ("float", "double"):
            if element == "float":
                (number,) = struct.unpack("f", struct.pack("f", number))
            text = "0x" + struct.pack(">d", number).hex()
        else:
            text = "null" if element == "ptr" else str(int(number))
        return Value(self, kind, text if element == kind else f"splat ({element} {text})")

    def lane_numbers(self, lanes: int, element: str) -> Value:
        return Value(self, vector_type(lanes, element), f"<{', '.join(f'{element} {lane}' for lane in range(lanes))}>")

    def call(self, kind: str, callee: "str | Value", *arguments: Value) -> Value:
        if isinstance(callee, str):
            self._declarations[f"declare {kind} @{callee}({', '.join(value.type for value in arguments)})"] = None
        text = (
            f"call {kind} {f'@{callee}' if isinstance(callee, str) else callee.name}({', '.join(map(str, arguments))})"
        )
        if kind != "void":
            return self.emit(kind, text)
        self.statement(text)
        return Value(self, kind, "")

    def prefetch(self, pointer: Value) -> None:
        read, keep_close, data = (self.constant("i32", number) for number in (0, 3, 1))
        self.call("void", "llvm.prefetch.p0", pointer, read, keep_close, data)

    def start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def _merge(
        self, first: Sequence[Value], first_block: str, second: Sequence[Value], second_block: str
    ) -> list[Value]:
        return [
            self.emit(one.type, f"phi {one.type} [{one.name}, %{first_block}], [{other.name}, %{second_block}]")
            for one, other in zip(first, second, strict=True)
        ]

    @contextmanager
    def loop(self, start: Argument, stop: Value, step: Argument = 1, carried: Sequence[Value] = ()) -> Iterator[Loop]:
        initial = [stop.like(start), *carried]
        with self.when(initial[0] < stop, carried) as results:
            before, body, after = self._block, self._fresh("loop"), self._fresh("after")
            self.statement(f"br label %{body}")
            self.start_block(body)
            first_line = len(self._lines)
            current = [self.emit(value.type, "") for value in initial]  # phis, completed below
            loop = Loop(current[0], current[1:])
            yield loop
            following = [loop.index + step, *loop.carried]
            self.statement(f"br {following[0] < stop}, label %{body}, label %{after}")
            for line, (first, later) in enumerate(zip(initial, following, strict=True), first_line):
                self._lines[line] += f"phi {first.type} [{first.name}, %{before}], [{later.name}, %{self._block}]"
            self.start_block(after)
            results[:] = loop.carried
        loop.carried = results

    @contextmanager
    def when(self, condition: Value, carried: Sequence[Value] = ()) -> Iterator[list[Value]]:
        """Inside, replace entries of the list. Afterwards it holds those if the branch ran, and else `carried`."""
        before, body, after = self._block, self._fresh("then"), self._fresh("after")
        self.statement(f"br {condition}, label %{body}, label %{after}")
        self.start_block(body)
        results = list(carried)
        yield results
        last = self._block
        self.statement(f"br label %{after}")
        self.start_block(after)
        results[:] = self._merge(carried, before, results, last)

"""Descriptors: the expressions that say where a node's input comes from.

Parsing gives Kaldi's normal form, which has three levels:
  Append, at the top only;
  Sum and Failover (both binary), IfDefined and Const;
  Offset, Round, ReplaceIndex and Switch, down to nodes, each with its scale.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nnet.components.config_line import parse_integer, parse_name, parse_real, quoted, single_precision
from nnet.components.fields import DIMENSION, MAX_OFFSET, Allowed
from nnet.errors import NnetError

MAX_NESTING = 100
NODE = "node"
FORMS = ("Append", "Sum", "Failover", "IfDefined", "Const", "Scale", "Offset", "Round", "ReplaceIndex", "Switch")
_COMBINING = ("Sum", "Failover", "IfDefined")
_OFFSET = Allowed(f"within {MAX_OFFSET} of zero", lambda value: abs(value) <= MAX_OFFSET)
_MODULUS = Allowed(f"between 1 and {MAX_OFFSET}", lambda value: 1 <= value <= MAX_OFFSET)


class Descriptor(NamedTuple):
    """One of FORMS, or NODE.

    form          name        value   numbers
    NODE          the node    scale
    Const                     value   (dim,)
    Offset                            (t, x)
    Round                             (modulus,)
    ReplaceIndex  "t" or "x"          (value,)
    """

    form: str
    operands: tuple[Descriptor, ...] = ()
    name: str = ""
    value: float = 1.0
    numbers: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.form == NODE:
            return self.name if self.value == 1 else f"Scale({self.value:g}, {self.name})"
        arguments: list[object] = [f"{self.value:g}"] if self.form == "Const" else list(self.operands)
        arguments += [self.name] if self.name else []
        arguments += self.numbers[:1] if self.form == "Offset" and self.numbers[1] == 0 else self.numbers
        return f"{self.form}({', '.join(map(str, arguments))})"

    @property
    def parts(self) -> tuple[Descriptor, ...]:
        """The terms of the Append, if there is one."""
        return self.operands if self.form == "Append" else (self,)

    def walk(self) -> Iterator[Descriptor]:
        """This expression, and every one inside it."""
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def map(self, change: Callable[[Descriptor], Descriptor]) -> Descriptor:
        """Apply `change` to every expression, innermost first."""
        return change(self._replace(operands=tuple(operand.map(change) for operand in self.operands)))

    @property
    def sources(self) -> tuple[str, ...]:
        """The nodes that it reads."""
        return tuple(dict.fromkeys(inner.name for inner in self.walk() if inner.form == NODE))

    @property
    def modulus(self) -> int:
        """Its period in t, as Kaldi counts it: nothing inside a Round or a ReplaceIndex is looked at."""
        if self.form in ("Round", "ReplaceIndex"):
            return self.numbers[0] if self.form == "Round" else 1
        own = len(self.operands) if self.form == "Switch" else 1
        return math.lcm(own, *(operand.modulus for operand in self.operands))

    @property
    def constant(self) -> float:
        """What the Const terms of one part add to every frame."""
        if self.form == "Const":
            return self.value
        if self.form == "Sum":
            return single_precision(sum(operand.constant for operand in self.operands))
        return self.operands[0].constant if self.form == "Failover" else 0.0

    def dim(self, node_dim: Callable[[str], int]) -> int:
        if not self.operands:
            return node_dim(self.name) if self.form == NODE else self.numbers[0]
        dims = [operand.dim(node_dim) for operand in self.operands]
        if self.form == "Append":
            return sum(dims)
        if len(set(dims)) > 1:
            raise NnetError(f"the terms of {quoted(str(self))} have different dimensions: {dims}")
        return dims[0]


def parse_descriptor(text: str) -> Descriptor:
    parser = _Parser(text)
    expression = parser.expression(0)
    if parser.next:
        raise NnetError(f"unexpected {quoted(parser.next)} after the end of the descriptor")
    parts = tuple(_normalize(part) for part in _split_appends(expression))
    for part in parts:
        _check(part, len(parts) > 1)
    return parts[0] if len(parts) == 1 else Descriptor("Append", parts)


def _check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise NnetError(f"the descriptor is nested more than {MAX_NESTING} deep (each term of a Sum counts as a level)")


class _Parser:
    """Recursive descent. `next` is the coming token, or "" at the end."""

    def __init__(self, text: str) -> None:
        self._tokens = (match[0] for match in re.finditer(r"[(),]|[^\s(),]+", text))
        self.next = next(self._tokens, "")

    def take(self, expected: str | None = None) -> str:
        token, self.next = self.next, next(self._tokens, "")
        if not token or expected not in (None, token):
            found = quoted(token) if token else "the end of the descriptor"
            raise NnetError(f"expected {repr(expected) if expected else 'more'}, found {found}")
        return token

    def argument(self) -> str:
        self.take(",")
        return self.take()

    def expression(self, depth: int) -> Descriptor:
        _check_nesting(depth)
        word = self.take()
        if word not in FORMS:
            if self.next == "(":
                raise NnetError(f"unknown descriptor {quoted(word)}; there are {', '.join(FORMS)}")
            return Descriptor(NODE, name=parse_name(word))
        self.take("(")
        result = self._arguments(word, depth + 1)
        self.take(")")
        return result

    def _arguments(self, form: str, depth: int) -> Descriptor:
        if form in ("Const", "Scale"):
            value = parse_real(self.take())
            if form == "Const":
                dim = DIMENSION.check("the dimension of a Const", parse_integer(self.argument()))
                return Descriptor(form, value=value, numbers=(dim,))
            self.take(",")
            return Descriptor(form, (self.expression(depth),), value=value)
        operands = [self.expression(depth)]
        if form == "Offset":
            t = parse_integer(self.argument())
            x = parse_integer(self.argument()) if self.next == "," else 0
            return Descriptor(form, tuple(operands), numbers=(t, x))
        if form == "Round":
            modulus = _MODULUS.check("the modulus of a Round", parse_integer(self.argument()))
            return Descriptor(form, tuple(operands), numbers=(modulus,))
        if form == "ReplaceIndex":
            if (axis := self.argument()) not in ("t", "x"):
                raise NnetError(f"ReplaceIndex replaces t or x, not {quoted(axis)}")
            return Descriptor(form, tuple(operands), name=axis, numbers=(parse_integer(self.argument()),))
        while len(operands) < 2 if form == "Failover" else form != "IfDefined" and self.next == ",":
            self.take(",")
            # A long Sum becomes a chain of binary ones.
            operands.append(self.expression(depth + len(operands) - 1 if form == "Sum" else depth))
        return Descriptor(form, tuple(operands))


def _split_appends(expression: Descriptor) -> list[Descriptor]:
    """The terms of the one Append that is left when all are moved to the top."""
    if not expression.operands:
        return [expression]
    terms = [_split_appends(operand) for operand in expression.operands]
    if expression.form == "Append":
        return [term for group in terms for term in group]
    if len({len(group) for group in terms}) > 1:
        raise NnetError(f"the terms of a {expression.form} must append the same number of parts")
    return [expression._replace(operands=operands) for operands in zip(*terms, strict=True)]


def _normalize(expression: Descriptor, scale: float | None = None) -> Descriptor:
    """`scale` is the product of the Scale forms around the expression, if there are any."""
    form = expression.form
    if form == NODE:
        return expression._replace(value=1.0 if scale is None else scale)
    if form == "Scale":
        product = expression.value if scale is None else single_precision(scale * expression.value)
        return _normalize(expression.operands[0], product)
    if scale is not None and form in ("Failover", "IfDefined", "Switch", "Const"):
        raise NnetError(f"Scale cannot be applied to {form}; move it inside")
    operands = [_normalize(operand, scale) for operand in expression.operands]
    if form == "Sum":
        total = operands.pop()
        for operand in reversed(operands):
            total = Descriptor("Sum", (operand, total))
        return total
    if form not in _COMBINING and len(operands) == 1:
        return _push_inside(expression, operands[0])
    return expression._replace(operands=tuple(operands))


def _push_inside(mapping: Descriptor, operand: Descriptor) -> Descriptor:
    """Apply a change of frame to a normalized operand."""
    if operand.form in _COMBINING:
        return operand._replace(operands=tuple(_push_inside(mapping, inner) for inner in operand.operands))
    if mapping.form == operand.form == "Offset":
        total = tuple(outer + inner for outer, inner in zip(mapping.numbers, operand.numbers, strict=True))
        mapping, operand = mapping._replace(numbers=total), operand.operands[0]
    return operand if mapping.form == "Offset" and not any(mapping.numbers) else mapping._replace(operands=(operand,))


def _depth(expression: Descriptor) -> int:
    inner = max(map(_depth, expression.operands), default=-1)
    return inner + 1 + (expression.form == NODE and expression.value != 1)


def _check(part: Descriptor, appended: bool) -> None:
    """Refuse what Kaldi cannot load or compute, so that every model that we write works there."""
    _check_nesting(_depth(part) + appended)
    scales: dict[str, float] = {}
    for inner in part.walk():
        if not math.isfinite(inner.value):
            raise NnetError(f"the scales of '{inner.name}' overflow")
        if inner.form == NODE and scales.setdefault(inner.name, inner.value) != inner.value:
            raise NnetError(f"'{inner.name}' has two scales, {scales[inner.name]:g} and {inner.value:g}, in one sum")
        if inner.form in ("Offset", "ReplaceIndex"):
            for number in inner.numbers:
                _OFFSET.check(f"an index in {inner.form}", number)
        for operand in inner.operands:
            if inner.form not in _COMBINING and operand.form in (*_COMBINING, "Const"):
                raise NnetError(f"{operand.form} cannot be inside {inner.form}")
        if inner.form in ("IfDefined", "Failover") and any(term.constant != inner.constant for term in inner.operands):
            raise NnetError(f"a Const inside {inner.form} would apply to some frames only, which is not supported")

"""The phonetic decision tree, which maps a window of phones and a pdf class to a pdf.

A set of values is an integer with one bit for each, so -1 is the set of all.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nnet.components.config_line import quoted
from nnet.errors import NnetError
from nnet.io.tokens import Reader
from nnet.model.topology import MAX_PHONE

_PDF_CLASS = -1  # the other keys are positions in the window
_BINARY_UNSIGNED = b"\xfc"

Event = dict[int, int]  # by key, the set of values that it may have


class _Question(NamedTuple):
    """A split has two branches, for the values in `yes` and for the others. A table has one for each value."""

    key: int
    yes: int | None
    size: int
    branches: list[_Branch]

    def outcomes(self, values: int) -> Iterator[tuple[_Branch, int]]:
        """The branches that these values lead to, each with the values that do."""
        if self.yes is not None:
            for branch, own in zip(self.branches, (values & self.yes, values & ~self.yes), strict=True):
                if own:
                    yield branch, own
            return
        values &= (1 << self.size) - 1
        while values:
            value = values.bit_length() - 1
            values ^= 1 << value
            yield self.branches[value], 1 << value


_Branch = _Question | int | None  # a leaf is a pdf


def value_set(values: Iterable[int]) -> int:
    return sum(1 << value for value in set(values))


class Tree(NamedTuple):
    center: int  # the position of the phone itself in the window
    root: _Branch

    def pdfs(self, phone: int, pdf_class: int) -> set[int]:
        """Those of any context. As in Kaldi, each question about the context is answered without regard to others."""
        event = {self.center: 1 << phone, _PDF_CLASS: 1 << pdf_class}
        return {pdf for pdf, _ in self._leaves(event, -1, narrow=False)}

    def pdf_pairs(self, phone: int, first_class: int, second_class: int, neighbours: int) -> set[tuple[int, int]]:
        """The pdfs that two classes have in the same context, over all contexts made of the set `neighbours`."""
        event = {self.center: 1 << phone, _PDF_CLASS: 1 << first_class}
        return {
            (first, second)
            for first, context in self._leaves(event, neighbours, narrow=True)
            for second, _ in self._leaves(context | {_PDF_CLASS: 1 << second_class}, neighbours, narrow=True)
        }

    def _leaves(self, event: Event, others: int, narrow: bool) -> Iterator[tuple[int, Event]]:
        """Keys that `event` lacks have the values `others`. With `narrow`, each pdf has the events that reach it."""
        pending = [(self.root, event)]
        while pending:
            node, event = pending.pop()
            if isinstance(node, _Question):
                for branch, values in node.outcomes(event.get(node.key, others)):
                    pending.append((branch, event | {node.key: values} if narrow else event))
            elif node is not None:
                yield node, event


def read_tree(reader: Reader) -> Tree:
    reader.expect("ContextDependency")
    width, center = reader.count(), reader.count()
    if center >= width:
        raise NnetError(f"the tree's central position {center} is outside its window of {width} phones")
    if reader.peek_token() == "ToLength":  # older files hold a second map, which nothing uses
        reader.token()
        _read_map(reader)
    reader.expect("ToPdf")
    tree = Tree(center, _read_map(reader))
    reader.expect("EndContextDependency")
    return tree


def _read_map(reader: Reader) -> _Branch:
    """Without recursion, since a tree may be deeper than Python's stack."""
    root = _read_branch(reader)
    unfinished = [root] if isinstance(root, _Question) else []
    while unfinished:
        question = unfinished[-1]
        if len(question.branches) == question.size:
            reader.expect(")" if question.yes is None else "}")
            unfinished.pop()
        else:
            question.branches.append(branch := _read_branch(reader))
            if isinstance(branch, _Question):
                unfinished.append(branch)
    return root


def _read_branch(reader: Reader) -> _Branch:
    """A leaf, or a question up to its branches."""
    token = reader.token()
    if token in ("NULL", "CE"):
        return reader.count() if token == "CE" else None
    if token not in ("SE", "TE"):
        raise reader.error(f"expected CE, SE, TE or NULL, found {quoted(token)}")
    key = reader.integer()
    if token == "TE":
        unsigned = reader.binary and reader.skip(_BINARY_UNSIGNED)
        size = int.from_bytes(reader.raw(4), "little") if unsigned else reader.count()
        reader.expect("(")
        return _Question(key, None, size, [])
    values = reader.integers()
    reader.expect("{")
    return _Question(key, value_set(value for value in values if 0 <= value <= MAX_PHONE), 2, [])

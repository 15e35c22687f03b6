"""Weighted acceptors in OpenFst's forms: vector (as den.fst is), compact (as in chain examples), and text."""

import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.errors import NnetError
from nnet.io import text
from nnet.io.tokens import Reader, read_object

Integers = NDArray[np.integer[Any]]
Reals = NDArray[np.floating[Any]]

_MAGIC = struct.pack("<i", 2125659606)
_COMPACT = _MAGIC + b"\x10\0\0\0compact_acceptor\x08\0\0\0standard"
_HEADER = struct.Struct("<iiQqqq")  # version, flags, properties, start, states, arcs
_VERSION = 2
_SYMBOL_TABLES = (1, 2)  # the flags that announce one
_EXPANDED_ACCEPTOR = 0x10001
_FINAL = -1  # the label of the entry that holds a state's final cost
_OFFSET = np.dtype("<u4")
_ENTRY = np.dtype([("label", "<i4"), ("cost", "<f4"), ("target", "<i4")])
_VECTOR_STATE = struct.Struct("<fq")  # final cost, arcs
_VECTOR_ARC = np.dtype([("label", "<i4"), ("output", "<i4"), ("cost", "<f4"), ("target", "<i4")])
_MOST_TEXT_STATES = 1 << 24
_TEXT_LINE = re.compile(rb"\s*(-?\d+((\s+-?\d+){3})?(\s+\S+)?\s*)?")


class Fst(NamedTuple):
    """The compact form, which is checked when it is unpacked by `arcs_of`."""

    start: int
    offsets: bytes  # of each state's first entry, and of the end
    entries: bytes
    properties: int = _EXPANDED_ACCEPTOR

    @property
    def states(self) -> int:
        return len(self.offsets) // _OFFSET.itemsize - 1


class Arcs(NamedTuple):
    """The arcs of one or more acceptors, whose states are numbered on from each other. A cost is -log(probability)."""

    sources: Integers
    targets: Integers
    labels: Integers
    costs: Reals
    final_costs: Reals  # of each state; infinite unless it is final

    def packed(self, start: int = 0) -> Fst:
        finals = np.flatnonzero(self.final_costs != np.inf)
        states = np.concatenate([finals, self.sources])
        entries = np.full(len(states), _FINAL, _ENTRY)
        entries["cost"] = np.concatenate([self.final_costs[finals], self.costs])
        entries["label"][len(finals) :], entries["target"][len(finals) :] = self.labels, self.targets
        offsets = np.cumsum(np.bincount(states + 1, minlength=len(self.final_costs) + 1))
        return Fst(start, offsets.astype(_OFFSET).tobytes(), entries[np.argsort(states, kind="stable")].tobytes())


def arcs_of(fsts: Sequence[Fst]) -> tuple[Arcs, Integers]:
    """The arcs in the order of their sources, and the number of each FST's first state, followed by their total."""
    sizes = np.array([fst.states for fst in fsts])
    firsts = np.concatenate([[0], np.cumsum(sizes)])
    entries = np.frombuffer(b"".join([fst.entries for fst in fsts]), _ENTRY)
    offsets = np.frombuffer(b"".join([fst.offsets for fst in fsts]), _OFFSET).astype(np.int64)
    counts = np.delete(offsets[1:] - offsets[:-1], firsts[1:-1] + np.arange(len(fsts) - 1))
    if counts.min() < 0 or counts.sum() != len(entries):
        raise NnetError("the table of an FST's states is damaged")
    if not (entries["cost"] > -np.inf).all():
        raise NnetError("an FST has a weight that is NaN or -infinity")
    states, is_final = np.repeat(np.arange(len(counts)), counts), entries["label"] == _FINAL
    final_costs = np.full(len(counts), np.inf, np.float32)
    final_costs[states[is_final]] = entries["cost"][is_final]
    is_arc = ~is_final
    sources, targets, labels, costs = states[is_arc], *(entries[field][is_arc] for field in ("target", "label", "cost"))
    owners = np.repeat(np.arange(len(fsts)), sizes)[sources]
    if ((targets < 0) | (targets >= sizes[owners])).any():
        raise NnetError("an arc leads to a state that its FST does not have")
    return Arcs(sources, targets + firsts[owners], labels, costs, final_costs), firsts


def read_fst_file(rxfilename: str) -> Fst:
    """Of a transducer, only the input labels are kept."""
    with read_object(rxfilename) as reader:
        if not reader.skip(_MAGIC):
            return parse_fst(reader.until(b"\0", or_end=True))
        kind, arc_type = _read_string(reader), _read_string(reader)
        if (kind, arc_type) != (b"vector", b"standard"):
            found = f"{text.describe(kind)} with {text.describe(arc_type)} arcs"
            advice = " (`fstconvert --fst_type=vector` converts it)" * (arc_type == b"standard")
            raise NnetError(f"expected an FST of type 'vector' with 'standard' arcs, found {found}{advice}")
        _, start, states = _read_header(reader)
        finals, blocks = [], []
        for _ in range(states):
            final, count = _VECTOR_STATE.unpack(reader.raw(_VECTOR_STATE.size))
            finals.append(final)
            blocks.append(reader.raw(count * _VECTOR_ARC.itemsize))
        arcs = np.frombuffer(b"".join(blocks), _VECTOR_ARC)
        sources = np.repeat(np.arange(states), [len(block) // _VECTOR_ARC.itemsize for block in blocks])
        return Arcs(sources, arcs["target"], arcs["label"], arcs["cost"], np.array(finals)).packed(start)


def read_compact_fst(reader: Reader) -> Fst:
    if not reader.skip(_COMPACT):
        raise reader.error(f"expected a compact acceptor, found {text.describe(reader.peek(len(_COMPACT)))}")
    properties, start, states = _read_header(reader)
    offsets = reader.raw((states + 1) * _OFFSET.itemsize)
    count = int.from_bytes(offsets[-_OFFSET.itemsize :], "little")
    return Fst(start, offsets, reader.raw(count * _ENTRY.itemsize), properties)


def encode_compact_fst(fst: Fst) -> bytes:
    arcs = int(np.count_nonzero(np.frombuffer(fst.entries, _ENTRY)["label"] != _FINAL))
    header = _HEADER.pack(_VERSION, 0, fst.properties, fst.start, fst.states, arcs)
    return b"".join([_COMPACT, header, fst.offsets, fst.entries])


def _read_header(reader: Reader) -> tuple[int, int, int]:
    """The properties, the start state and the number of states. Symbol tables are passed over."""
    version, flags, properties, start, states, _ = _HEADER.unpack(reader.raw(_HEADER.size))
    if version != _VERSION or flags & ~sum(_SYMBOL_TABLES):
        raise reader.error(f"an FST has version {version} and flags {flags}, which cannot be read")
    if not 0 <= start < states:
        raise reader.error("an FST is empty, or has no start state")
    for flag in _SYMBOL_TABLES:
        if flags & flag:
            reader.raw(len(_MAGIC))
            _read_string(reader)
            for _ in range(struct.unpack("<8xq", reader.raw(16))[0]):
                _read_string(reader)
                reader.raw(8)
    return properties, start, states


def _read_string(reader: Reader) -> bytes:
    return reader.raw(int.from_bytes(reader.raw(4), "little", signed=True))


def parse_fsts(body: bytes, count: int) -> list[Fst]:
    """Blank lines come between them."""
    blocks = re.split(rb"\n\s*\n", body.strip()) if count > 1 else [body]
    if len(blocks) != count:
        raise NnetError(f"expected {count} FSTs with blank lines between them, found {len(blocks)}")
    return list(map(parse_fst, blocks))


def parse_fst(body: bytes) -> Fst:
    """Lines of `source target label output [cost]` and `state [cost]`. The first is about the start state."""
    for number, line in enumerate(body.splitlines(), 1):
        # The output label is checked too, or the cost that `fstprint --acceptor` puts there would be lost.
        if not _TEXT_LINE.fullmatch(line):
            raise NnetError(
                f"line {number} of the FST: expected an arc or a final state ('source target label label [cost]' or "
                f"'state [cost]'), found {text.describe(line)}"
            )
    lines = list(filter(None, map(bytes.split, body.splitlines())))
    arcs, finals = ([[*line, b"0"] for line in lines if len(line) in sizes] for sizes in ((4, 5), (1, 2)))
    sources, targets, labels = (text.parse_integers([arc[column] for arc in arcs]) for column in range(3))
    final_states = text.parse_integers([final[0] for final in finals])
    states = np.concatenate([sources, targets, final_states])
    if not lines or states.min() < 0 or states.max() >= _MOST_TEXT_STATES:
        raise NnetError(f"an FST is empty, or has a state outside the range 0 to {_MOST_TEXT_STATES - 1}")
    final_costs = np.full(states.max() + 1, np.inf)
    final_costs[final_states] = text.parse_reals([final[1] for final in finals])
    costs = text.parse_reals([arc[4] for arc in arcs])
    return Arcs(sources, targets, labels, costs, final_costs).packed(int(lines[0][0]))


def format_fst(fst: Fst) -> bytes:
    (sources, targets, labels, costs, final_costs), _ = arcs_of([fst])
    finals = np.flatnonzero(final_costs != np.inf)
    heads = [
        b"%d\t%d\t%d\t%d" % arc for arc in zip(*np.array([sources, targets, labels, labels]).tolist(), strict=True)
    ]
    heads += [b"%d" % state for state in finals.tolist()]
    tails = [b"\t%.7g\n" % cost if cost else b"\n" for cost in np.concatenate([costs, final_costs[finals]]).tolist()]
    states = np.concatenate([sources, finals])
    order = np.argsort(np.where(states == fst.start, -1, states), kind="stable").tolist()
    return b"\n%b\n" % b"".join([heads[line] + tails[line] for line in order]).replace(b"inf", b"Infinity")

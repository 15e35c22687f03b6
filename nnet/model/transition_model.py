"""The HMM transition model at the start of a .mdl file. It is only carried along, never used to compute."""

from typing import NamedTuple

import numpy as np

from nnet.components.config_line import parse_integer, quoted
from nnet.components.fields import Array
from nnet.errors import NnetError
from nnet.io.tokens import Reader

_NO_PDF = -1
_BINARY_INTEGER = np.dtype([("size", "u1"), ("value", "<i4")])


class HmmState(NamedTuple):
    forward_pdf_class: int
    self_loop_pdf_class: int
    transitions: list[tuple[int, float]]  # (next state, probability)


class TopologyEntry(NamedTuple):
    phones: list[int]
    states: list[HmmState]


class TransitionModel(NamedTuple):
    topology: list[TopologyEntry]
    tuples: Array  # [transition states, 4]: phone, HMM state, forward pdf, self-loop pdf
    log_probabilities: Array


def read_transition_model(reader: Reader) -> TransitionModel:
    """Read what follows the opening token."""
    reader.expect("<Topology>")
    topology = _read_binary_topology(reader) if reader.binary else _read_text_topology(reader)
    token = reader.token()
    if token not in ("<Triples>", "<Tuples>"):
        raise NnetError(f"expected <Triples> or <Tuples>, found {quoted(token)}")
    width = 3 if token == "<Triples>" else 4
    size = reader.count() * width
    if reader.binary:
        values = np.frombuffer(reader.raw(size * _BINARY_INTEGER.itemsize), _BINARY_INTEGER)["value"]
    else:
        values = np.array([reader.integer() for _ in range(size)], np.int32)
    reader.expect(token.replace("<", "</"))
    reader.expect("<LogProbs>")
    log_probabilities = reader.vector()
    reader.expect("</LogProbs>")
    reader.expect("</TransitionModel>")
    return TransitionModel(topology, values.reshape(-1, width)[:, [0, 1, 2, width - 1]], log_probabilities)


def _read_binary_topology(reader: Reader) -> list[TopologyEntry]:
    reader.integers()  # the phones, which the next vector implies
    entry_of_phone = np.array(reader.integers())
    first = reader.integer()
    two_classes = first == -1
    topology = []
    for index in range(reader.count() if two_classes else first):
        states = []
        for _ in range(reader.count()):
            forward = reader.integer()
            self_loop = reader.integer() if two_classes else forward
            transitions = [(reader.integer(), reader.real()) for _ in range(reader.count())]
            states.append(HmmState(forward, self_loop, transitions))
        topology.append(TopologyEntry(np.flatnonzero(entry_of_phone == index).tolist(), states))
    reader.expect("</Topology>")
    return topology


def _accept(reader: Reader, token: str) -> bool:
    """Consume `token` if it comes next."""
    return reader.peek_token() == token and bool(reader.token())


def _read_text_topology(reader: Reader) -> list[TopologyEntry]:
    topology = []
    while _accept(reader, "<TopologyEntry>"):
        reader.expect("<ForPhones>")
        phones = [parse_integer(token) for token in iter(reader.token, "</ForPhones>")]
        states = []
        while _accept(reader, "<State>"):
            reader.integer()  # states are numbered in order
            forward = self_loop = reader.integer() if _accept(reader, "<PdfClass>") else _NO_PDF
            if _accept(reader, "<ForwardPdfClass>"):
                forward = reader.integer()
                reader.expect("<SelfLoopPdfClass>")
                self_loop = reader.integer()
            transitions = []
            while _accept(reader, "<Transition>"):
                transitions.append((reader.integer(), reader.real()))
            reader.expect("</State>")
            states.append(HmmState(forward, self_loop, transitions))
        reader.expect("</TopologyEntry>")
        topology.append(TopologyEntry(phones, states))
    reader.expect("</Topology>")
    return topology

"""The HMM topology: the states and transitions of each phone."""

from typing import NamedTuple

import numpy as np

from nnet.components.config_line import parse_integer, single_precision
from nnet.errors import NnetError, located
from nnet.io.tokens import Reader, Writer

NO_PDF = -1
MAX_PHONE = 2**20  # binary files hold a table that is indexed by phone


class HmmState(NamedTuple):
    forward_pdf_class: int
    self_loop_pdf_class: int
    transitions: list[tuple[int, float]]  # (next state, probability)


class TopologyEntry(NamedTuple):
    phones: list[int]
    states: list[HmmState]


Topology = list[TopologyEntry]


def has_one_class_per_state(topology: Topology) -> bool:
    """True of an ordinary HMM. In a chain topology a state's self-loop has a pdf class of its own."""
    return all(state.forward_pdf_class == state.self_loop_pdf_class for entry in topology for state in entry.states)


def read_topology(reader: Reader) -> Topology:
    reader.expect("<Topology>")
    topology = _read_binary(reader) if reader.binary else _read_text(reader)
    reader.expect("</Topology>")
    phones = [phone for entry in topology for phone in entry.phones]
    if not phones or len(set(phones)) < len(phones) or min(phones) < 1 or max(phones) > MAX_PHONE:
        raise NnetError(f"a topology must list phones between 1 and {MAX_PHONE}, each of them once")
    for number, entry in enumerate(topology, start=1):
        with located(f"topology entry {number}"):
            _check(entry)
    return topology


def _read_binary(reader: Reader) -> Topology:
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
    return topology


def _accept(reader: Reader, token: str) -> bool:
    """Consume `token` if it comes next."""
    return reader.peek_token() == token and bool(reader.token())


def _read_text(reader: Reader) -> Topology:
    topology = []
    while _accept(reader, "<TopologyEntry>"):
        reader.expect("<ForPhones>")
        phones = sorted(parse_integer(token) for token in iter(reader.token, "</ForPhones>"))
        states: list[HmmState] = []
        while _accept(reader, "<State>"):
            if (number := reader.integer()) != len(states):
                raise reader.error(f"states are numbered in order: expected {len(states)}, found {number}")
            forward = self_loop = reader.integer() if _accept(reader, "<PdfClass>") else NO_PDF
            if _accept(reader, "<ForwardPdfClass>"):
                forward = reader.integer()
                reader.expect("<SelfLoopPdfClass>")
                self_loop = reader.integer()
            transitions = []
            while _accept(reader, "<Transition>"):
                transitions.append((reader.integer(), single_precision(reader.real())))
            reader.expect("</State>")
            states.append(HmmState(forward, self_loop, transitions))
        reader.expect("</TopologyEntry>")
        topology.append(TopologyEntry(phones, states))
    return topology


def _check(entry: TopologyEntry) -> None:
    """Refuse what Kaldi would not load."""
    last = len(entry.states) - 1
    if not entry.phones or last < 1:
        raise NnetError("it needs a phone, and a state before the final one")
    if entry.states[last].transitions or entry.states[last].forward_pdf_class != NO_PDF:
        raise NnetError("the last state is the final one, so it can have no pdf class and no transition")
    reached, classes = {0}, set()
    for number, state in enumerate(entry.states[:last]):
        targets = {target for target, probability in state.transitions if 0 <= target <= last and probability > 0}
        if not targets or len(targets) < len(state.transitions):
            raise NnetError(f"state {number} needs transitions to different states, with positive probabilities")
        if state.forward_pdf_class != NO_PDF:
            classes |= {state.forward_pdf_class, state.self_loop_pdf_class}
        elif last in targets:
            raise NnetError(f"state {number} leads to the final state, so it needs a pdf class")
        reached |= targets
    if unreached := set(range(last + 1)) - reached:
        raise NnetError(f"no transition leads to state {min(unreached)}")
    if classes != set(range(len(classes))):
        raise NnetError("the pdf classes must be numbered from 0, with no gaps")


def write_topology(writer: Writer, topology: Topology) -> None:
    writer.token("<Topology>")
    writer.newline()
    (_write_binary if writer.binary else _write_text)(writer, topology, has_one_class_per_state(topology))
    writer.token("</Topology>")
    writer.newline()


def _write_binary(writer: Writer, topology: Topology, one_class: bool) -> None:
    entry_of_phone = {phone: index for index, entry in enumerate(topology) for phone in entry.phones}
    writer.integers(sorted(entry_of_phone))
    writer.integers(entry_of_phone.get(phone, -1) for phone in range(max(entry_of_phone) + 1))
    if not one_class:
        writer.integer(-1)
    writer.integer(len(topology))
    for entry in topology:
        writer.integer(len(entry.states))
        for state in entry.states:
            writer.integer(state.forward_pdf_class)
            if not one_class:
                writer.integer(state.self_loop_pdf_class)
            writer.integer(len(state.transitions))
            for target, probability in state.transitions:
                writer.integer(target)
                writer.real(probability)


def _write_text(writer: Writer, topology: Topology, one_class: bool) -> None:
    classes = "<PdfClass> {} " if one_class else "<ForwardPdfClass> {} <SelfLoopPdfClass> {} "
    for entry in topology:
        writer.raw(f"<TopologyEntry> \n<ForPhones> \n{' '.join(map(str, entry.phones))} \n</ForPhones> \n".encode())
        for number, (forward, self_loop, transitions) in enumerate(entry.states):
            writer.raw(f"<State> {number} {'' if forward == NO_PDF else classes.format(forward, self_loop)}".encode())
            for target, probability in transitions:
                writer.token("<Transition>")
                writer.integer(target)
                writer.real(probability)
            writer.raw(b"</State> \n")
        writer.raw(b"</TopologyEntry> \n")

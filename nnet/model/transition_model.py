"""The HMM transition model at the start of a .mdl file. It is only carried along, never used to compute."""

from typing import NamedTuple

import numpy as np

from nnet.components.config_line import quoted
from nnet.components.fields import Array
from nnet.errors import NnetError
from nnet.io import text
from nnet.io.tokens import Reader, Writer
from nnet.model.topology import NO_PDF, Topology, has_one_class_per_state, read_topology, write_topology
from nnet.model.tree import Tree, value_set

_BINARY_INTEGER = np.dtype([("size", "u1"), ("value", "<i4")])


class TransitionModel(NamedTuple):
    topology: Topology
    tuples: Array  # [transition states, 4]: phone, HMM state, forward pdf, self-loop pdf
    log_probabilities: Array  # by transition id, which counts each tuple's transitions in turn, from 1

    @property
    def num_pdfs(self) -> int:
        return int(self.tuples[:, 2:].max(initial=-1)) + 1


def build_transition_model(tree: Tree, topology: Topology) -> TransitionModel:
    """One transition state for each choice of pdfs that the tree allows a state, with the topology's probabilities."""
    states = {phone: entry.states for entry in topology for phone in entry.phones}
    neighbours = value_set([0, *states])  # 0 is beyond the ends of the utterance
    one_class = has_one_class_per_state(topology)
    tuples, probabilities = [], [1.0]
    for phone in sorted(states):
        for number, (forward, self_loop, transitions) in enumerate(states[phone]):
            if forward == NO_PDF:
                continue
            if one_class:
                pairs = {(pdf, pdf) for pdf in tree.pdfs(phone, forward)}
            else:
                pairs = tree.pdf_pairs(phone, forward, self_loop, neighbours)
            if not pairs:
                raise NnetError(f"the tree has no pdf for state {number} of the topology's phone {phone}")
            tuples += [(phone, number, *pair) for pair in sorted(pairs)]
            probabilities += [probability for _, probability in transitions] * len(pairs)
    return TransitionModel(topology, np.array(tuples, np.int32), np.log(probabilities).astype(np.float32))


def read_transition_model(reader: Reader) -> TransitionModel:
    reader.expect("<TransitionModel>")
    topology = read_topology(reader)
    token = reader.token()
    if token not in ("<Triples>", "<Tuples>"):
        raise NnetError(f"expected <Triples> or <Tuples>, found {quoted(token)}")
    width = 3 if token == "<Triples>" else 4
    size = reader.count() * width
    if reader.binary:
        values = np.frombuffer(reader.raw(size * _BINARY_INTEGER.itemsize), _BINARY_INTEGER)["value"]
    else:
        values = reader.parsed(text.parse_integers, [text.encode(reader.token()) for _ in range(size)])
    reader.expect(token.replace("<", "</"))
    reader.expect("<LogProbs>")
    log_probabilities = reader.vector()
    reader.expect("</LogProbs>")
    reader.expect("</TransitionModel>")
    return TransitionModel(topology, values.reshape(-1, width)[:, [0, 1, 2, width - 1]], log_probabilities)


def write_transition_model(writer: Writer, model: TransitionModel) -> None:
    def line(token: str) -> None:
        writer.token(token)
        writer.newline()

    line("<TransitionModel>")
    write_topology(writer, model.topology)
    name, width = ("Triples", 3) if has_one_class_per_state(model.topology) else ("Tuples", 4)
    writer.token(f"<{name}>")
    writer.integer(len(model.tuples))
    writer.newline()
    values = model.tuples[:, :width].ravel()
    if writer.binary:
        records = np.empty(len(values), _BINARY_INTEGER)
        records["size"], records["value"] = 4, values
        writer.raw(records.tobytes())
    else:
        writer.raw((b"%d " * width + b"\n") * len(model.tuples) % tuple(values.tolist()))
    line(f"</{name}>")
    line("<LogProbs>")
    writer.vector(model.log_probabilities)
    line("</LogProbs>")
    line("</TransitionModel>")

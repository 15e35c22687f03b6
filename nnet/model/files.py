"""Model files: a raw network, or a .mdl, which wraps one in a transition model and priors."""

from typing import NamedTuple

from nnet.components.base import Component
from nnet.components.config_line import quoted
from nnet.components.fields import Array
from nnet.components.registry import read_component
from nnet.errors import NnetError, located
from nnet.io.tokens import Reader, read_object, write_object
from nnet.model.config import build_network, node_line
from nnet.model.network import Network
from nnet.model.transition_model import TransitionModel, read_transition_model


class Model(NamedTuple):
    """A raw model has only the network. A .mdl's `priors` are None until they have been estimated."""

    network: Network
    transition_model: TransitionModel | None = None
    priors: Array | None = None


def read_model(rxfilename: str) -> Model:
    """Read a raw model or a .mdl, in text or binary form."""
    with read_object(rxfilename) as reader:
        if reader.peek_token() != "<TransitionModel>":
            return Model(_read_network(reader))
        reader.token()
        transition_model = read_transition_model(reader)
        network = _read_network(reader)
        for token in ("<LeftContext>", "<RightContext>"):  # both follow from the network
            reader.expect(token)
            reader.integer()
        reader.expect("<Priors>")
        priors = reader.vector()
        return Model(network, transition_model, priors if priors.size else None)


def _read_network(reader: Reader) -> Network:
    reader.expect("<Nnet3>")
    # The nodes are lines of text in both forms, up to an empty one.
    lines = [reader.line()]  # the rest of the first line
    while line := reader.line().strip():
        lines.append(line)
    reader.expect("<NumComponents>")
    components: dict[str, Component] = {}
    for _ in range(reader.count()):
        reader.expect("<ComponentName>")
        name = reader.token()
        if name in components:
            raise NnetError(f"two components are named {quoted(name)}")
        with located(f"component {quoted(name)}"):
            components[name] = read_component(reader)
    reader.expect("</Nnet3>")
    return build_network(lines, existing=Network({}, components))


def write_network(network: Network, wxfilename: str, binary: bool = True) -> None:
    """Write a raw model."""
    with write_object(wxfilename, binary) as writer:
        writer.token("<Nnet3>")
        writer.raw("".join(f"\n{node_line(network, name)}" for name in network.nodes).encode() + b"\n\n")
        writer.token("<NumComponents>")
        writer.integer(len(network.components))
        writer.newline()
        for name, component in network.components.items():
            writer.token("<ComponentName>")
            writer.token(name)
            component.write(writer)
            writer.newline()
        writer.token("</Nnet3>")

"""Model files: a raw network, or a .mdl, which wraps one in a transition model and priors."""

import logging
from typing import NamedTuple

from nnet.components.base import Component
from nnet.components.config_line import quoted
from nnet.components.fields import Array
from nnet.components.registry import read_component
from nnet.errors import NnetError, located
from nnet.io.files import input_name
from nnet.io.tokens import Reader, Writer, read_object, write_object
from nnet.model.config import build_network, node_line
from nnet.model.foreign import refuse_foreign_model
from nnet.model.network import Network
from nnet.model.transition_model import TransitionModel, read_transition_model, write_transition_model

logger = logging.getLogger(__name__)

_NOT_SIMPLE = "a .mdl needs the output node 'output' and the input node 'input', with 'ivector' among any other inputs"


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
        transition_model = read_transition_model(reader)
        if not reader.peek_token():
            raise NnetError("this is only a transition model, as an nnet1 system's .mdl is; it holds no nnet3 network")
        network = _read_network(reader)
        for token in ("<LeftContext>", "<RightContext>"):  # both follow from the network
            reader.expect(token)
            reader.integer()
        reader.expect("<Priors>")
        priors = reader.vector()
        return Model(network, transition_model, priors if priors.size else None)


def read_acoustic_model(rxfilename: str) -> Model:
    """Read a .mdl, and refuse a raw model."""
    model = read_model(rxfilename)
    with located(input_name(rxfilename)):
        if model.transition_model is None:
            raise NnetError("this is a raw model, with no transition model; nnet-am-init makes a .mdl of it")
        check_acoustic(model.network)
    return model


def check_acoustic(network: Network) -> None:
    """Refuse a network that a .mdl cannot hold."""
    if not network.is_simple:
        raise NnetError(_NOT_SIMPLE)


def _read_network(reader: Reader) -> Network:
    refuse_foreign_model(reader)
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
        _write_network(writer, network)


def write_model(model: Model, wxfilename: str, binary: bool = True) -> None:
    """Write a .mdl, or a raw model if there is no transition model."""
    from nnet.model.context import simple_context

    network, transition_model, priors = model
    if transition_model is None:
        return write_network(network, wxfilename, binary)
    with located(f"cannot write {wxfilename}"):
        check_acoustic(network)
        context = simple_context(network)
    dim = network.dim("output")
    if transition_model.num_pdfs != dim:
        logger.warning("The transition model has %d pdfs, but the network has %d.", transition_model.num_pdfs, dim)
    if priors is not None and len(priors) != dim:
        logger.warning("There are %d priors for %d pdfs; run nnet-am-adjust-priors before use.", len(priors), dim)
    with write_object(wxfilename, binary) as writer:
        write_transition_model(writer, transition_model)
        _write_network(writer, network)
        for token, frames in zip(("<LeftContext>", "<RightContext>"), context, strict=True):
            writer.token(token)
            writer.integer(frames)
        writer.token("<Priors>")
        writer.vector([] if priors is None else priors)


def write_as_named(model: Model, wxfilename: str, binary: bool = True) -> None:
    """For programs whose counterparts in Kaldi always write a raw model: a file named *.mdl keeps the rest too."""
    is_mdl = wxfilename.endswith(".mdl") and model.transition_model is not None
    if is_mdl and not model.network.is_simple:
        logger.warning("Writing %s as a raw model, since %s.", wxfilename, _NOT_SIMPLE)
    write_model(model if is_mdl and model.network.is_simple else Model(model.network), wxfilename, binary)


def _write_network(writer: Writer, network: Network) -> None:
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

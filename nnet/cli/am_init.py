"""nnet-am-init."""

import logging

from nnet.cli.program import argument, option, program
from nnet.errors import NnetError, located
from nnet.io.files import input_name
from nnet.io.tokens import read_object
from nnet.model.files import Model, check_acoustic, read_model, write_model
from nnet.model.foreign import refuse_foreign_model
from nnet.model.topology import read_topology
from nnet.model.transition_model import TransitionModel, build_transition_model, read_transition_model
from nnet.model.tree import read_tree

logger = logging.getLogger(__name__)


@program("nnet-am-init tree topo 0.raw 0.mdl", "nnet-am-init 0.trans_mdl 0.raw 0.mdl")
@option("binary", True, "Write in binary form.")
@argument("transitions-in", many=True)
@argument("raw-model-in")
@argument("model-out")
def command(binary: bool, transitions_in: tuple[str, ...], raw_model_in: str, model_out: str) -> None:
    """Make a .mdl with no priors. <transitions-in> is a tree and a topology, or a transition model, or any .mdl."""
    if len(transitions_in) > 2:
        raise NnetError(f"too many arguments ({len(transitions_in) + 2}); expected 3 or 4")
    transition_model = _from_tree(*transitions_in) if len(transitions_in) == 2 else _from_model(*transitions_in)
    network = read_model(raw_model_in).network
    with located(input_name(raw_model_in)):
        check_acoustic(network)
    write_model(Model(network, transition_model), model_out, binary)
    logger.info("Initialized am-nnet (neural net acoustic model) and wrote to %s", model_out)


def _from_tree(tree_in: str, topology_in: str) -> TransitionModel:
    with read_object(tree_in) as reader:
        tree = read_tree(reader)
    with read_object(topology_in) as reader:
        topology = read_topology(reader)
    with located(f"{input_name(tree_in)} and {input_name(topology_in)}"):
        return build_transition_model(tree, topology)


def _from_model(model_in: str) -> TransitionModel:
    with read_object(model_in) as reader:
        if reader.peek_token() == "ContextDependency":
            raise NnetError("this is a decision tree, so the next argument must be its topology")
        refuse_foreign_model(reader)
        return read_transition_model(reader)

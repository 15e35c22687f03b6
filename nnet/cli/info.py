"""nnet-info."""

import click

from nnet.cli.program import argument, program
from nnet.model.files import read_model
from nnet.model.info import info_lines


@program("nnet-info final.mdl")
@argument("model-in")
def command(verbose: int, model_in: str) -> None:
    """Print a model's context, nodes and components. --verbose=2 adds the singular values of the weights."""
    network = read_model(model_in).network
    click.echo("\n".join(info_lines(network, singular_values=verbose >= 2)))


# Other programs use --verbose for logging alone, so they are not given its value.
next(parameter for parameter in command.params if parameter.name == "verbose").expose_value = True

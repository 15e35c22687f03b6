"""nnet-am-info."""

import click

from nnet.cli.program import argument, program
from nnet.model.files import read_acoustic_model
from nnet.model.info import acoustic_info_lines


@program("nnet-am-info final.mdl")
@argument("model-in")
def command(verbose: int, model_in: str) -> None:
    """Print a .mdl's dimensions and priors, and then what nnet-info prints."""
    click.echo("\n".join(acoustic_info_lines(read_acoustic_model(model_in), singular_values=verbose >= 2)))

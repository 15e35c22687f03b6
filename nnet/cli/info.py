"""nnet-info."""

import click

from nnet.cli.program import argument, option, program
from nnet.errors import NnetError, located
from nnet.model.files import read_model
from nnet.model.info import info_lines, tree_lines


@program("nnet-info final.mdl", "nnet-info --computation --frames-per-chunk=150 --frame-subsampling-factor=3 final.mdl")
@option("tree", False, "Print the components and their members as a tree, with sizes, and nothing else.")
@option("computation", False, "Print the compiled program that computes one chunk, and nothing else.")
@option("frames-per-chunk", 50, "Input frames in that chunk, without context.", minimum=1, maximum=10**5)
@option("frame-subsampling-factor", 1, "Input frames for each of its output frames.", minimum=1, maximum=10000)
@argument("model-in")
def command(
    tree: bool, computation: bool, frames_per_chunk: int, frame_subsampling_factor: int, verbose: int, model_in: str
) -> None:
    """Print a model's context, nodes and components. --verbose=2 adds the singular values of the weights."""
    if tree and computation:
        raise NnetError("give only one of --tree and --computation")
    network = read_model(model_in).network
    if not computation:
        with located(model_in):
            click.echo("\n".join(tree_lines(network) if tree else info_lines(network, singular_values=verbose >= 2)))
        return
    from nnet.inference.forward import ChunkShape, ForwardPass, InferenceOptions
    from nnet.tensor.listing import list_program

    with located(model_in):
        forward = ForwardPass(network, InferenceOptions(frame_subsampling_factor))
        shape = ChunkShape(
            -(-frames_per_chunk // frame_subsampling_factor), forward.left_context, forward.right_context
        )
        click.echo(list_program(forward.compile(shape).program), nl=False)

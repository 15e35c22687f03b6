"""nnet-info."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from nnet.cli.program import argument, option, program
from nnet.errors import NnetError, located
from nnet.model.files import Model, read_model
from nnet.model.info import info_lines, tree_lines
from nnet.model.network import Network

if TYPE_CHECKING:
    from nnet.model.frame_keys import Keys
    from nnet.model.inspection.summary import Summary
    from nnet.tensor.graph import Graph


@program(
    "nnet-info final.mdl",
    "nnet-info --summary --frame-subsampling-factor=3 final.mdl",
    "nnet-info --dot final.mdl | dot -Tsvg >network.svg",
    "nnet-info --check final.mdl",
    "nnet-info --computation --frames-per-chunk=150 --frame-subsampling-factor=3 final.mdl",
)
@option("summary", False, "Print a table of the layers, with context, parameters and multiply-adds per frame.")
@option("json", False, "Print the layers, nodes, components and findings of --check as JSON.")
@option("dot", False, "Print the graph of nodes, for Graphviz.")
@option("check", False, "Print what is wrong. Exit with 2 for dead or saturated units, and with 3 for a broken model.")
@option("unit-threshold", 0.01, "How near its limit a unit's mean slope is a finding.", minimum=0, maximum=0.5)
@option("tree", False, "Print the components and their members as a tree, with sizes, and nothing else.")
@option("computation", False, "Print the compiled program that computes one chunk, and nothing else.")
@option("frames-per-chunk", 50, "Input frames in that chunk, without context.", minimum=1, maximum=10**5)
@option("frame-subsampling-factor", 1, "Input frames for each output frame.", minimum=1, maximum=10000)
@argument("model-in")
def command(
    unit_threshold: float,
    frames_per_chunk: int,
    frame_subsampling_factor: int,
    verbose: int,
    model_in: str,
    **views: bool,
) -> None:
    """Print a model's context, nodes and components. --verbose=2 adds the singular values of the weights."""
    chosen = [name for name in ("summary", "json", "dot", "check", "tree", "computation") if views[name]]
    if len(chosen) > 1 and chosen != ["json", "check"]:
        raise NnetError(f"give only one of {' and '.join(f'--{name}' for name in chosen)}")
    model, status = read_model(model_in), 0
    network = model.network
    with located(model_in):
        if views["json"] or views["check"]:
            lines, status = _examine(model, unit_threshold, frame_subsampling_factor, views["json"])
        elif views["summary"]:
            from nnet.model.inspection.summary import summary_lines

            lines = summary_lines(_summarize(network, frame_subsampling_factor))
        elif views["dot"]:
            from nnet.model.inspection.dot import dot_lines

            lines = dot_lines(network)
        elif views["computation"]:
            lines = _computation(network, frames_per_chunk, frame_subsampling_factor).splitlines()
        else:
            lines = tree_lines(network) if views["tree"] else info_lines(network, singular_values=verbose >= 2)
    click.echo("\n".join(lines))
    if views["check"] and status:
        click.get_current_context().exit(status)


def _examine(model: Model, threshold: float, subsampling: int, is_json: bool) -> tuple[list[str], int]:
    from nnet.model.inspection.checks import check_lines, check_model, exit_status
    from nnet.model.inspection.description import as_json

    findings = check_model(model, threshold)
    if is_json:
        return [as_json(model, _summarize(model.network, subsampling), findings)], exit_status(findings)
    return check_lines(model.network, findings), exit_status(findings)


class _AllSaid(set[str]):
    """A trace gives no warning that this holds. Missing statistics do not matter to one that is never run."""

    def __contains__(self, _warning: object) -> bool:
        return True


def _summarize(network: Network, subsampling: int) -> Summary:
    from nnet.compiler.state import NetworkState
    from nnet.compiler.tracing import Request, Trace
    from nnet.components.scope import TEST_MODE
    from nnet.model.inspection.summary import summarize
    from nnet.tensor.graph import Graph

    state = NetworkState(network)
    state.warnings = _AllSaid()

    def trace(inputs: Mapping[str, Keys], outputs: Mapping[str, Keys]) -> Graph:
        return Trace(Graph(), state, Request(inputs, outputs), TEST_MODE).graph

    return summarize(network, subsampling, trace)


def _computation(network: Network, frames: int, subsampling: int) -> str:
    from nnet.inference.forward import ChunkShape, ForwardPass, InferenceOptions
    from nnet.tensor.listing import list_program

    forward = ForwardPass(network, InferenceOptions(subsampling))
    shape = ChunkShape(-(-frames // subsampling), forward.left_context, forward.right_context)
    return list_program(forward.compile(shape).program)

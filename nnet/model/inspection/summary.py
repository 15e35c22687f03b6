"""The table of `nnet-info --summary`."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from nnet.errors import NnetError
from nnet.model.frame_keys import pack, times
from nnet.model.inspection.contexts import Context, node_contexts
from nnet.model.inspection.cost import Cost, Tracer, main_outputs, node_costs
from nnet.model.inspection.layers import Layer, contents, layers_of, printable, shares_parameters
from nnet.model.network import Network
from nnet.model.reads import NodeReader
from nnet.tensor.listing import aligned

logger = logging.getLogger(__name__)

_WIDEST_CONTENTS = 48


class Summary(NamedTuple):
    """`contexts` and `costs` are by node. `costs` is None for a network that cannot be computed."""

    network: Network
    layers: list[Layer]
    subsampling: int
    contexts: dict[str, Context]
    costs: dict[str, Cost] | None

    def cost(self, nodes: Iterable[str]) -> Cost | None:
        if self.costs is None:
            return None
        own = [self.costs.get(name, Cost()) for name in nodes]
        return Cost(sum(cost.per_frame for cost in own), sum(cost.per_memory_frame for cost in own))

    @property
    def main_nodes(self) -> list[str]:
        """Those that inference computes."""
        return self.network.ancestors(main_outputs(self.network))


def summarize(network: Network, subsampling: int, trace: Tracer) -> Summary:
    contexts, costs = {}, None
    try:
        contexts = node_contexts(network)
        costs = node_costs(network, contexts, subsampling, trace)
    except NnetError as error:  # the rest is what one needs to find out why
        logger.warning("The multiply-adds are unknown: %s", error)
    return Summary(network, layers_of(network), subsampling, contexts, costs)


def summary_lines(summary: Summary) -> list[str]:
    network, main = summary.network, set(summary.main_nodes)
    rows = [["Layer", "Contents", "Dim", "Context", "Parameters", "Multiply-adds"]]
    notes = [""]
    for layer in summary.layers:
        words = [printable(layer.name), printable(contents(network, layer), _WIDEST_CONTENTS), str(layer.dim)]
        context, cost = summary.contexts.get(layer.result or "", "-"), summary.cost(layer.nodes)
        rows.append([*words, str(context), f"{layer.num_parameters:,}", _shown(cost)])
        notes.append(", ".join(_notes(summary, layer, main)))
    total = sum(layer.num_parameters for layer in summary.layers)
    rows.append(["Total", "", "", "", f"{total:,}", _shown(summary.cost(network.nodes))])
    lines = [f"{line}  {note}".rstrip() for line, note in zip(aligned(rows, 2), [*notes, ""], strict=True)]
    if cost := summary.cost(main):
        names, factor = " and ".join(f"'{name}'" for name in main_outputs(network)), summary.subsampling
        lines += [
            "",
            f"Multiply-adds are per input frame, at --frame-subsampling-factor={factor}.",
            f"Computing {names} takes {_shown(cost)} per input frame"
            + f", or {cost.per_frame * factor:,.0f} per output frame" * (factor > 1)
            + f", plus {cost.per_memory_frame:,.0f} for each frame attended to" * bool(cost.per_memory_frame)
            + ".",
        ]
    return lines


def _shown(cost: Cost | None) -> str:
    return f"{cost.per_frame:,.0f}" if cost else "-"


def _notes(summary: Summary, layer: Layer, main: set[str]) -> list[str]:
    notes = ["recurrent"] * layer.is_recurrent
    for reader in (NodeReader(summary.network, name) for name in layer.nodes):
        if not reader.needs_every_tap and (offsets := times(reader.taps(pack([0])))).any():
            notes.append(f"window {offsets.min()}..{offsets.max()}")
    if (cost := summary.cost(layer.nodes)) and cost.per_memory_frame:
        notes.append(f"+{cost.per_memory_frame:,.0f} per frame attended to")
    notes += ["shares parameters"] * shares_parameters(layer)
    if not layer.is_used:
        notes.append("unused")
    elif main.isdisjoint(layer.nodes):
        notes.append("not needed for 'output'")
    return list(dict.fromkeys(notes))

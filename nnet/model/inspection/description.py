"""The object of `nnet-info --json`. Its keys are a promise: add to them, but rename and remove none."""

import json
import math
from typing import Any

import numpy as np

from nnet.components.base import Component
from nnet.components.fields import Array
from nnet.model.chains import member_name, parts_of
from nnet.model.files import Model
from nnet.model.inspection.checks import Finding
from nnet.model.inspection.contexts import Context
from nnet.model.inspection.cost import Cost
from nnet.model.inspection.layers import count_own_parameters, layer_name
from nnet.model.inspection.summary import Summary
from nnet.model.network import ComponentNode, DimRangeNode, InputNode, OutputNode, descriptors, sources

VERSION = 1
_NODE_TYPES = {InputNode: "input", ComponentNode: "component", DimRangeNode: "dim-range", OutputNode: "output"}

Json = dict[str, Any]


def as_json(model: Model, summary: Summary, findings: list[Finding]) -> str:
    network, transition_model, priors = model
    description = {
        "version": VERSION,
        "kind": "raw" if transition_model is None else "mdl",
        "num_pdfs": None if transition_model is None else int(transition_model.num_pdfs),
        "priors": None if priors is None else _array(priors),
        "inputs": {name: network.dim(name) for name in network.input_names},
        "outputs": {name: network.dim(name) for name in network.output_names},
        **_context(summary.contexts.get("output")),
        "modulus": network.modulus,
        "num_parameters": sum(layer.num_parameters for layer in summary.layers),
        "frame_subsampling_factor": summary.subsampling,
        **_cost(summary.cost(summary.main_nodes)),
        "layers": [
            {
                "name": layer.name,
                "nodes": layer.nodes,
                "sources": layer.sources,
                "dim": layer.dim,
                **_context(summary.contexts.get(layer.result or "")),
                "num_parameters": layer.num_parameters,
                **_cost(summary.cost(layer.nodes)),
                "recurrent": layer.is_recurrent,
                "used": layer.is_used,
            }
            for layer in summary.layers
        ],
        "nodes": [_node(summary, name) for name in network.nodes],
        "components": [_component(name, component) for name, component, _ in parts_of(network.components)],
        "findings": [finding._asdict() for finding in findings],
    }
    return json.dumps(description, indent=1, allow_nan=False)


def _number(value: float) -> float | None:
    """With the digits that single precision has. JSON has no NaN."""
    return float(f"{value:.7g}") if math.isfinite(value) else None


def _context(context: Context | None) -> Json:
    return {"left_context": context and context.left, "right_context": context and context.right}


def _cost(cost: Cost | None) -> Json:
    return {
        "multiply_adds": cost and round(cost.per_frame),
        "multiply_adds_per_memory_frame": cost and round(cost.per_memory_frame),
    }


def _array(array: Array) -> Json:
    values = array.astype(np.float64) if array.size else np.array([math.nan])
    with np.errstate(all="ignore"):
        measures = {"min": values.min(), "max": values.max(), "mean": values.mean(), "rms": np.mean(values**2) ** 0.5}
    return {"shape": array.shape, **{name: _number(value) for name, value in measures.items()}}


def _node(summary: Summary, name: str) -> Json:
    node = summary.network.nodes[name]
    return {
        "name": name,
        "type": _NODE_TYPES[type(node)],
        "layer": layer_name(name),
        "dim": summary.network.dim(name),
        "sources": sources(node),
        **{key: getattr(node, key, None) for key in ("component", "input", "memory", "offset", "objective")},
        **{key: str(descriptor) for key, descriptor in descriptors(node).items()},
        **_context(summary.contexts.get(name)),
        **_cost(summary.cost([name])),
    }


def _component(name: str, component: Component) -> Json:
    options = {field.option: getattr(component, field.source) for field in component.fields.values() if field.option}
    return {
        "name": name,
        "type": type(component).__name__,
        "input_dim": component.input_dim,
        "output_dim": component.output_dim,
        "num_parameters": count_own_parameters([component]),
        "members": [member_name(name, position + 1) for position in range(len(component.members()))],
        "options": {key: _number(value) if isinstance(value, float) else value for key, value in options.items()},
        "parameters": {key: _array(array) for key, array in component.parameters().items()},
    }

"""From the lines of an xconfig to a checked config and the matrix files that it needs."""

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np

from nnet.components.base import Component
from nnet.components.config_line import ConfigLine, parse_real, quoted, suggestion
from nnet.components.registry import component_type
from nnet.components.weights import MatrixComponent
from nnet.errors import NnetError, located
from nnet.io.files import input_name, open_output, read_lines
from nnet.model.config import config_lines
from nnet.model.descriptors import parse_descriptor
from nnet.model.network import Network, OutputNode, sources
from nnet.model.xconfig import convolution, dense, features, gru, lstm, single, terminals  # noqa: F401 (registration)
from nnet.model.xconfig.layer import LAYER_TYPES, VARIANTS, ComponentPlan, Layer, spell
from nnet.model.xconfig.signals import Signal, expand_shorthands

__all__ = ["LAYER_TYPES", "VARIANTS", "Config", "expand_xconfig", "read_xconfig", "write_config"]

logger = logging.getLogger(__name__)


class Config(NamedTuple):
    lines: list[str]
    files: dict[str, bytes]  # the matrices that were computed for the lines, by path
    matrices: list[str]  # the paths of all that the lines read


def read_xconfig(rxfilename: str, variant: str = "final", existing: Network | None = None) -> Config:
    lines = read_lines(rxfilename)
    with located(input_name(rxfilename)):
        return expand_xconfig(lines, variant, existing)


def expand_xconfig(lines: Iterable[str], variant: str = "final", existing: Network | None = None) -> Config:
    """One of the VARIANTS of the config. Layers may read the nodes of `existing`. No file is read or written."""
    if variant not in VARIANTS:
        raise NnetError(f"the variant must be one of {', '.join(VARIANTS)}, not {quoted(variant)}")
    stack = _Stack(existing or Network({}, {}))
    for place, line in config_lines(lines):
        stack.add(place, line)
    if not stack.has_output("final"):
        raise NnetError("there is no output-layer or output")
    stack.check("final")
    if variant == "init":
        if not stack.has_output("init"):
            raise NnetError("there is no init variant: it needs a fixed-affine-layer with write-init-config=true")
        with located("the init variant"):
            stack.check("init")
    config = Config([], {}, [])
    for name, layer in stack.layers.items():
        if own := layer.lines(variant):
            config.lines.extend(line.text for line in own)
            plans = (line.definition for line in own if isinstance(line.definition, ComponentPlan))
            config.matrices.extend(str(plan.settings["matrix"]) for plan in plans if "matrix" in plan.settings)
            for path, content in layer.files.items():
                if config.files.setdefault(path, content) != content:
                    raise NnetError(f"{stack.places[name]}: an earlier layer writes a different matrix to {path}")
    for warning in stack.warnings:
        logger.warning("%s", warning)
    return config


def write_config(config: Config, wxfilename: str) -> None:
    """All outputs are opened before any is written, and the matrices are in place before the config ends."""
    with ExitStack() as outputs:
        contents = [
            (outputs.enter_context(open_output(wxfilename)), "".join(f"{line}\n" for line in config.lines).encode())
        ]
        for path, content in config.files.items():
            if os.path.realpath(path) == os.path.realpath(wxfilename):
                raise NnetError(f"{path} cannot hold both the config and a layer's matrix")
            with suppress(OSError):  # opening the file gives the better message
                os.makedirs(os.path.dirname(path), exist_ok=True)
            contents.append((outputs.enter_context(open_output(path)), content))
        for stream, content in reversed(contents):
            stream.write(content)
            stream.flush()
    for path in config.matrices:
        if not os.path.exists(path):
            logger.info("nnet-init will need %s, which does not exist yet; --variant=ref needs no such file", path)


class _Stack:
    """The layers so far, by name."""

    def __init__(self, existing: Network) -> None:
        self.layers: dict[str, Layer] = {}
        self.places: dict[str, str] = {}
        self.warnings: list[str] = []
        self._outputs: dict[str, Signal | None] = {}
        self._existing = existing
        self._existing_names = [name for name in existing.nodes if name not in existing.output_names]

    def add(self, place: str, line: ConfigLine) -> None:
        if not line.keyword:
            raise NnetError(f"{place}: a line must start with a layer type; a layer cannot span lines")
        if line.keyword == "component" or line.keyword.endswith("-node"):
            raise NnetError(
                f"{place}: '{line.keyword}' starts a line of a config, which nnet-init reads, not an xconfig"
            )
        if line.keyword not in LAYER_TYPES:
            raise NnetError(
                f"{place}: unknown layer type {quoted(line.keyword)}{suggestion(line.keyword, LAYER_TYPES)}"
            )
        with located(f"{place}: {line.keyword}"):
            layer = LAYER_TYPES[line.keyword](line)
        place = f"{place}: {layer.kind} '{layer.name}'"
        with located(place):
            if layer.name in self.layers:
                raise NnetError(f"the name is already taken on {self.places[layer.name]}")
            with located("input"):
                x = self._signal(layer.input_text) if layer.takes_input else Signal("", 0)
            output = layer.build(x)
        self.layers[layer.name], self.places[layer.name], self._outputs[layer.name] = layer, place, output
        if idle := [label for label in layer.given if label not in layer.consulted]:
            self.warnings.append(f"{place}: no effect, as in Kaldi: {', '.join(idle)}")
        if output and output.text != layer.name and layer.name in self._existing_names:
            self.warnings.append(f"{place}: as an input, this name still means the existing model's node")

    def _signal(self, text: str) -> Signal:
        text = expand_shorthands(text, list(self.layers), self._resolve)
        return Signal(text, parse_descriptor(text).dim(self._node_dim))

    def _node_dim(self, name: str) -> int:
        dims = (layer.dims[name] for layer in self.layers.values() if name in layer.dims)
        return next(dims, 0) or self._existing.dim(name)

    def _resolve(self, name: str) -> str:
        if name in self._existing_names:
            return name
        if name in self.layers:
            if output := self._outputs[name]:
                return output.text
            nodes = " or ".join(self.layers[name].dims) or "what it reads"
            raise NnetError(f"'{name}' is an output, which no layer can read; read {nodes} instead")
        for owner in sorted(self.layers, key=len, reverse=True):
            if name.startswith(f"{owner}."):
                return self.layers[owner].auxiliary(name.removeprefix(f"{owner}."))
        hint = suggestion(name, [*self.layers, *self._existing_names])
        nor = ", and the existing model has no such node" if self._existing_names else ""
        raise NnetError(f"there is no layer {quoted(name)} before this one{nor}{hint}")

    def has_output(self, variant: str) -> bool:
        lines = (line for layer in self.layers.values() for line in layer.lines(variant))
        return any(isinstance(line.definition, OutputNode) for line in lines)

    def check(self, variant: str) -> None:
        """Refuse what nnet-init would, naming the layer that caused it."""
        network = Network(dict(self._existing.nodes), dict(self._existing.components))
        node_places: dict[str, str] = {}
        component_places: dict[str, str] = {}
        for layer in self.layers.values():
            place = self.places[layer.name]
            for name, definition, _, _ in layer.lines(variant):
                places = component_places if isinstance(definition, ComponentPlan) else node_places
                if places.setdefault(name, place) != place:
                    raise NnetError(f"{place}: '{name}' is already defined on {places[name]}")
                if isinstance(definition, ComponentPlan):
                    with located(f"{place}: component '{name}'"):
                        network.components[name] = _stand_in(definition)
                else:
                    network.nodes[name] = definition
        for name, place in node_places.items():
            if absent := [source for source in sources(network.nodes[name]) if source not in network.nodes]:
                raise NnetError(
                    f"{place}: it reads '{absent[0]}', which is not in this variant: only inputs and layers with "
                    "include-in-init=true are"
                )
        network.check(node_places)


def _stand_in(plan: ComponentPlan) -> Component:
    """The component without its weights, which would take long to draw, or are in a file that may not exist yet."""
    type, settings = component_type(plan.type), dict(plan.settings)
    if settings.pop("matrix", None):
        settings |= {"input-dim": plan.input_dim, "output-dim": plan.output_dim}
    line = ConfigLine(spell(settings))
    if issubclass(type, MatrixComponent):
        line.get("param-stddev", parse_real, 0.0)
        line = ConfigLine(spell(settings | {"param-stddev": 0}))
    return type.from_config(line, np.random.default_rng(0))

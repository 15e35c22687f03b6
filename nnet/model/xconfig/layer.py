"""What all layers share: reading their options, and the means to write components and nodes."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

from nnet.components.config_line import ConfigLine, parse_name, quoted, suggestion
from nnet.components.fields import show
from nnet.errors import NnetError
from nnet.model.descriptors import NODE, parse_descriptor
from nnet.model.network import ComponentNode, DimRangeNode, Node, OutputNode
from nnet.model.xconfig.options import REQUIRED, Option, Settings
from nnet.model.xconfig.signals import Signal

VARIANTS = ("final", "init", "ref")
WHOLE_NETWORK = ("final", "ref")
AFFINE = "NaturalGradientAffineComponent"

LAYER_TYPES: dict[str, type[Layer]] = {}


class ComponentPlan(NamedTuple):
    """A component that has not been made."""

    type: str
    settings: Settings
    input_dim: int
    output_dim: int


class Line(NamedTuple):
    """One line of a config, and what it defines."""

    name: str
    definition: ComponentPlan | Node
    text: str
    variants: tuple[str, ...]


def spell(settings: Settings) -> str:
    """The options as a config line holds them."""
    words = []
    for name, value in settings.items():
        text = repr(value) if isinstance(value, float) else show(value)
        if "=" in text or text.startswith(("'", '"')):
            text = f"'{text}'" if '"' in text else f'"{text}"'
        words.append(f"{name}={text}")
    return " ".join(words)


class Layer:
    """One line of an xconfig. A subclass is registered under each of the words in its `kinds`.

    The methods that add nodes take a `part`: the node is named `LAYER.part`, or `LAYER` if the part is empty.
    """

    options: ClassVar[dict[str, Option[Any]]] = {}
    # Where a model holds the components in another order than their nodes: their parts, in that order.
    component_order: ClassVar[str] = ""
    takes_input: ClassVar[bool] = True

    def __init_subclass__(cls, kinds: str = "") -> None:
        cls.options = {
            option.label: option
            for base in reversed(cls.__mro__)
            for option in vars(base).values()
            if isinstance(option, Option)
        }
        LAYER_TYPES.update(dict.fromkeys(kinds.split(), cls))

    def __init__(self, line: ConfigLine) -> None:
        self.kind = line.keyword
        # A misspelt option is reported before the absence of the one that was meant.
        present = [label for label in self.options if line.has(label)]
        line.has("name")
        self.input_text = line.get("input", str, "[-1]") if self.takes_input else ""
        try:
            line.finish()
        except NnetError as error:
            known = ["name", *["input"] * self.takes_input, *sorted(self.options)]
            raise NnetError(f"{error}; it takes {', '.join(known)}") from None
        self.name = line.require("name", parse_name)
        self.given: dict[str, Any] = {}
        for label, option in self.options.items():
            if label in present or option.default is REQUIRED:
                value = line.require(label, option.parse)
                self.given[label] = value if value is None else option.allowed.check(label, value)
        self.consulted: set[str] = set()
        self.variants: tuple[str, ...] = WHOLE_NETWORK  # those that the next lines belong to
        self.dims: dict[str, int] = {}  # of its nodes
        self.files: dict[str, bytes] = {}  # that it makes for its components to read
        self._lines: list[Line] = []

    def build(self, x: Signal) -> Signal | None:
        """Add the lines that compute the layer from its input. Gives what later layers read under its name."""
        raise NotImplementedError

    def auxiliary(self, part: str) -> str:
        """The node that later layers read as `LAYER.part`."""
        name = self.full_name(part)
        if name not in self.dims:
            known = f"; it has {', '.join(self.dims)}" if self.dims else ""
            raise NnetError(
                f"layer '{self.name}' has no node {quoted(name)}{suggestion(name, self.dims, 0.9) or known}"
            )
        return name

    def lines(self, variant: str) -> list[Line]:
        lines = [line for line in self._lines if variant in line.variants]
        if self.component_order:
            order = [self.full_name(part) for part in self.component_order.split()]
            lines.sort(
                key=lambda line: order.index(line.name) if isinstance(line.definition, ComponentPlan) else len(order)
            )
        return lines

    @property
    def steps(self) -> list[str]:
        """The words of a kind such as relu-batchnorm-layer."""
        return self.kind.split("-")[:-1]

    def full_name(self, part: str) -> str:
        """A part that starts with "/" is a whole name."""
        return part[1:] if part.startswith("/") else f"{self.name}.{part}" if part else self.name

    def pick(self, labels: str) -> Settings:
        """These of the layer's options, for a component that has them under the same names."""
        return {label: getattr(self, label.replace("-", "_")) for label in labels.split()}

    def add_line(self, keyword: str, name: str, definition: ComponentPlan | Node, settings: Settings) -> None:
        self._lines.append(Line(name, definition, f"{keyword} name={name} {spell(settings)}", self.variants))

    def add(
        self, part: str, type: str, x: Signal, dim: int, /, *groups: Settings, component: str = "", **named: object
    ) -> Signal:
        """A node with `dim` columns and its component, whose options are those in `groups` and then those `named`.

        Of two values for an option the first holds, as in Kaldi. Nodes that name one `component` share it.
        """
        settings: dict[str, object] = {}
        for group in (*groups, {name.replace("_", "-"): value for name, value in named.items()}):
            settings |= {name: value for name, value in group.items() if name not in settings and value is not None}
        name, component = self.full_name(part), self.full_name(component or part)
        plan = ComponentPlan(type, settings, x.dim, dim)
        if not any(
            (line.name, line.definition, line.variants) == (component, plan, self.variants) for line in self._lines
        ):
            self.add_line("component", component, plan, {"type": type} | settings)
        node = ComponentNode(component, parse_descriptor(x.text))
        self.add_line("component-node", name, node, {"component": component, "input": x.text})
        return self.define(name, dim)

    def apply(
        self, part: str, type: str, x: Signal, /, *groups: Settings, component: str = "", **named: object
    ) -> Signal:
        """Add a component that takes `dim`."""
        return self.add(part, type, x, x.dim, {"dim": x.dim}, *groups, component=component, **named)

    def project(
        self, part: str, type: str, x: Signal, dim: int, /, *groups: Settings, component: str = "", **named: object
    ) -> Signal:
        """Add a component that takes `input-dim` and `output-dim`."""
        dims = {"input-dim": x.dim, "output-dim": dim}
        return self.add(part, type, x, dim, dims, *groups, component=component, **named)

    def columns(self, part: str, x: Signal, offset: int, dim: int) -> Signal:
        source = parse_descriptor(x.text)
        if source.form != NODE or source.value != 1:
            raise NnetError(f"its input must be one node, not {quoted(x.text)}; put a no-op-component before it")
        name = self.full_name(part)
        settings = {"input-node": source.name, "dim-offset": offset, "dim": dim}
        self.add_line("dim-range-node", name, DimRangeNode(source.name, offset, dim), settings)
        return self.define(name, dim)

    def output(self, name: str, x: Signal, objective: str = "linear") -> None:
        node = OutputNode(parse_descriptor(x.text), objective)
        self.add_line("output-node", name, node, {"input": x.text, "objective": objective})

    def define(self, name: str, dim: int) -> Signal:
        self.dims[name] = dim
        return Signal(name, dim)


def check_below(name: str, value: int, limit_name: str, limit: int) -> None:
    if value >= limit:
        raise NnetError(f"{name}={value} must be less than {limit_name}, which is {limit}")


def divide_input(x: Signal, name: str, divisor: int) -> int:
    if x.dim % divisor:
        raise NnetError(f"{name}={divisor} does not divide the input's dimension, {x.dim}")
    return x.dim // divisor

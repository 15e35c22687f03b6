"""A network in Graphviz's language: a box for each node, and a frame around each layer that has several."""

from collections import defaultdict
from collections.abc import Iterator

from nnet.model.descriptors import NODE, Descriptor
from nnet.model.inspection.layers import layers_of, printable, type_name
from nnet.model.network import ComponentNode, DimRangeNode, Network, Node, descriptors

_LONGEST_LINE = 100


def dot_lines(network: Network) -> list[str]:
    """Names appear only in labels, and identifiers are numbers."""
    numbers = {name: number for number, name in enumerate(network.nodes)}
    lines = [
        "digraph network {",
        '  graph [fontname="sans-serif", fontsize=12, labeljust=l, style=rounded, color=gray60, ranksep=0.25];',
        '  node [fontname="sans-serif", fontsize=11, shape=box, style="rounded,filled", fillcolor=white];',
        '  edge [fontname="sans-serif", fontsize=10];',
    ]
    for position, layer in enumerate(layers_of(network)):
        boxes = [f"n{numbers[name]} [{_attributes(network, name)}];" for name in layer.nodes]
        if not boxes:
            label = _label(layer.name, f"{type_name(layer.components[layer.name])}, unused")
            boxes = [f'unused{position} [label={label}, style="rounded,dotted"];']
        elif len(boxes) > 1:
            inside = [f"label={_label(layer.name)};", *boxes]
            boxes = [f"subgraph cluster{position} {{", *(f"  {line}" for line in inside), "}"]
        lines += [f"  {line}" for line in boxes]
    for name, node in network.nodes.items():
        for (source, style), texts in _edges(node).items():
            label = "" if set(texts) == {"t"} else f", label={_label(' ' + ', '.join(dict.fromkeys(texts)))}"
            lines.append(f"  n{numbers[source]} -> n{numbers[name]} [style={style}{label}];")
    return [*lines, "}"]


def _label(*lines: str) -> str:
    """Graphviz gives a meaning to backslashes and to HTML's entities, even in a quoted string."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line, _LONGEST_LINE).translate(escapes) for line in lines) + '"'


def _attributes(network: Network, name: str) -> str:
    node, dim = network.nodes[name], network.dim(name)
    if isinstance(node, DimRangeNode):
        return f"label={_label(name, f'columns {node.offset}..{node.offset + dim - 1}')}"
    if not isinstance(node, ComponentNode):
        return f"label={_label(name, str(dim))}, shape=ellipse, fillcolor=gray90"
    component = network.components[node.component]
    title = name if node.component == name else f"{name} ({node.component})"
    colour = ', fillcolor="#dbe9f8"' * bool(component.num_parameters)
    return f"label={_label(title, f'{type_name(component)}, {dim}')}{colour}"


def _edges(node: Node) -> dict[tuple[str, str], list[str]]:
    """By source and style, the frames that are read."""
    if isinstance(node, DimRangeNode):
        return {(node.source, "solid"): ["t"]}
    edges = defaultdict(list)
    for field, descriptor in descriptors(node).items():
        for source, style, text in _reads(descriptor, "solid"):
            edges[source, style].append(f"memory {text}" if field == "memory" else text)
    return edges


def _reads(descriptor: Descriptor, style: str) -> Iterator[tuple[str, str, str]]:
    form = descriptor.form
    if form in ("Append", "Sum", "IfDefined", "Failover"):
        for operand in descriptor.operands:
            yield from _reads(operand, "dashed" if form in ("IfDefined", "Failover") else style)
        return
    is_shift = form == "Offset" and not descriptor.numbers[1]
    inner, frame = (descriptor.operands[0], f"t{descriptor.numbers[0]:+}") if is_shift else (descriptor, "t")
    text = str(descriptor) if inner.form != NODE else frame if inner.value == 1 else f"{frame} * {inner.value:g}"
    yield from ((source, style, text) for source in descriptor.sources)

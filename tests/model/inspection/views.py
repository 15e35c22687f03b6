"""nnet-info's views of a network, made in this process."""

import io
import json
from contextlib import redirect_stdout

from nnet.cli.main import run
from nnet.model.files import write_network
from tests.random_data import network_of

# A config holds only plain names, but a model file may give any word to a component that no node uses.
MARKUP = [
    "<script>alert(1)</script>",
    '"];x->y[label="\\N\\',
    "&lt;b&gt;&amp;]]><!--",
    "</svg><img/src=a:b>'é",
]


def refuse(literal):
    raise ValueError(literal)


def view(folder, network, *flags, status=0):
    write_network(network_of(network) if isinstance(network, str) else network, str(folder / "viewed.raw"))
    with redirect_stdout(io.StringIO()) as output:
        assert run(["info", *flags, str(folder / "viewed.raw")]) == status
    return output.getvalue()


def described(folder, network, *flags, status=0):
    """With the layers, nodes and components by name."""
    whole = json.loads(view(folder, network, "--json", *flags, status=status), parse_constant=refuse)
    return whole | {key: {own["name"]: own for own in whole[key]} for key in ("layers", "nodes", "components")}


def config_of(folder, xconfig):
    (folder / "network.xconfig").write_text(xconfig)
    assert run(["xconfig", str(folder / "network.xconfig"), str(folder / "network.config")]) == 0
    return (folder / "network.config").read_text()


def with_markup(network, names=(*MARKUP, "\x1b[2J\udcff")):
    for name in names:
        network.components[name] = network_of(SPARE).components["spare"]
    return network


SPARE = """
input-node name=input dim=2
component name=spare type=AffineComponent input-dim=2 output-dim=2
component-node name=spare component=spare input=input
output-node name=output input=spare
"""

"""The graph for Graphviz, and the drawing of the layers."""

import html
import re
import shutil
import subprocess
from xml.etree import ElementTree

from nnet.model.inspection.drawing import draw_layers
from nnet.model.inspection.layers import layers_of
from tests.model.inspection.test_summary import TDNN
from tests.model.inspection.views import MARKUP, SPARE, config_of, described, view, with_markup
from tests.random_data import network_of
from tests.sequence_networks import layer

STRING = r'"((?:[^"\\]|\\.)*)"'
SHOWN = [*MARKUP, r"\x1b[2J\udcff"]


def test_each_read_is_an_edge_with_its_frames(tmp_path):
    network = network_of(config_of(tmp_path, TDNN))
    names, text = list(network.nodes), view(tmp_path, network, "--dot")
    edges = {
        (names[int(source)], names[int(reader)]): (style, label.strip())
        for source, reader, style, label in re.findall(rf"n(\d+) -> n(\d+) \[style=(\w+)(?:, label={STRING})?\]", text)
    }
    nodes = described(tmp_path, network)["nodes"]
    assert edges.keys() == {(source, name) for name, own in nodes.items() for source in own["sources"]}
    assert edges["input", "tdnn1.affine"] == ("solid", "t-1, t, t+1")
    assert edges["ivector", "tdnn1.affine"] == ("solid", "ReplaceIndex(ivector, t, 0)")
    assert edges["tdnn1.batchnorm", "tdnnf2.noop"] == ("solid", "t * 0.66")
    assert edges["lstm3.r_trunc", "lstm3.W_all"] == ("dashed", "t-21")


def test_markup_stays_text_for_graphviz(tmp_path):
    text = view(tmp_path, with_markup(network_of(SPARE)), "--dot")
    labels = re.findall(rf"^  unused\d+ \[label={STRING}, style=\S+\];$", text, re.MULTILINE)
    lines = [re.sub(r"\\(.)", lambda match: match[1].replace("n", "\n"), label) for label in labels]
    assert [html.unescape(own).partition("\n")[0] for own in lines] == SHOWN
    if shutil.which("dot"):  # The reading above is what Graphviz documents. Where it is installed, it must agree.
        drawn = subprocess.run(["dot", "-Tsvg"], input=text.encode(), capture_output=True, check=True)
        assert set(SHOWN) <= {own.text for own in ElementTree.fromstring(drawn.stdout).findall(".//{*}text")}


def test_markup_stays_text_in_the_other_views(tmp_path):
    network = with_markup(network_of(SPARE))
    assert [line.split()[0] for line in view(tmp_path, network, "--summary").splitlines()[4:9]] == SHOWN
    assert list(described(tmp_path, network)["components"]) == list(network.components)
    drawn = ElementTree.fromstring(draw_layers(network, layers_of(network), {}))
    assert {own.tag for own in drawn.iter()} == {"svg", "g", "title", "rect", "text", "path"}
    assert [own.text.partition("\n")[0] for own in drawn.iter("title")][3:] == SHOWN


def test_arrows_that_pass_the_same_layer_have_lanes_of_their_own():
    wiring = {"a": "input", "b": "Sum(a, IfDefined(Offset(d, -1)))", "c": "Sum(b, input)", "d": "Sum(c, a)"}
    lines = [layer(name, "NoOp", "dim=2", f"input={read}") for name, read in wiring.items()]
    network = network_of("\n".join(["input-node name=input dim=2", *lines, "output-node name=output input=Sum(d, c)"]))
    drawn = ElementTree.fromstring(draw_layers(network, layers_of(network), {}))
    paths = [own.get("d") for own in drawn.iter("path") if own.get("class") == "edge"]
    lanes = [match[1] for path in paths if (match := re.search(r"H(\d+)q", path))]
    assert len(paths) == 8
    assert lanes[0] == lanes[2] != lanes[1]  # from input to c, from a to d, and from c to output
    assert sum(own.get("class") == "edge back" for own in drawn.iter("path")) == 4  # d to b, and three recurrent layers

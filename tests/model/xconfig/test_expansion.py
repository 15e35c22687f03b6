"""Shorthands, errors, existing models, and the program's files."""

import os
import re

import pytest

from nnet.cli.main import run
from nnet.errors import NnetError
from nnet.model.config import build_network
from nnet.model.files import read_model, write_network
from nnet.model.xconfig.expansion import LAYER_TYPES, expand_xconfig
from tests.conftest import ROOT

INPUT = "input name=input dim=12"
OUTPUT = "output-layer name=output dim=4"
IDCT = "idct-layer name=idct affine-transform-file=configs/idct.mat"
EXISTING = ["input-node name=input dim=12", "dim-range-node name=a input-node=input dim-offset=0 dim=5"]


def network_of(*layers):
    return build_network(expand_xconfig([INPUT, *layers], "ref").lines)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("[-1]", "b.m"),
        ("[-2]@3", "Offset(a.relu, 3)"),
        ("-2", "Offset(b.m, -2)"),
        ("Append(-1,0, +1)", "Append(Offset(b.m, -1), b.m, Offset(b.m, 1))"),
        ("Offset(2, 1, 3)", "Offset(b.m, 3, 3)"),
        ("Sum(Scale(2, 1), Const(3, 12))", "Sum(Offset(Scale(2, b.m), 1), Const(3, 12))"),
        ("ReplaceIndex(Round(a @ -1, 2), t, 0)", "ReplaceIndex(Round(Offset(a.relu, -1), 2), t, 0)"),
        ("[-2].affine@0", "a.affine"),
        ("Append(b.c, b.c_t)", "Append(b.c, b.c)"),
    ],
)
def test_shorthands(given, meant):
    network = network_of("relu-layer name=a", "fast-lstm-layer name=b", f"output name=output input={given}")
    assert str(network.nodes["output"].input) == meant


@pytest.mark.parametrize("kind", [kind for kind in LAYER_TYPES if "lstm" in kind])
@pytest.mark.parametrize("part", ["c", "c_t"])
def test_cells_can_be_read(kind, part):
    bottleneck = "bottleneck-dim=3" if kind == "lstmb-layer" else ""
    network = network_of(f"{kind} name=a cell-dim=20 {bottleneck}", f"output name=output input=a.{part}")
    (source,) = network.nodes["output"].input.sources
    assert source in ("a.c", "a.c_t")
    assert network.dim("output") == 20
    assert getattr(network.nodes[source], "offset", 0) == 0


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            "relu-batchnrom-layer name=a",
            "unknown layer type 'relu-batchnrom-layer' (did you mean 'relu-batchnorm-layer'?)",
        ),
        ("dim=3", "must start with a layer type"),
        ("input-node name=a dim=3", "starts a line of a config"),
        (
            "tdnnf-layer name=a dim=12 botleneck-dim=3",
            "unknown option 'botleneck-dim' (did you mean 'bottleneck-dim'?)",
        ),
        ("tdnnf-layer name=a dim=12", "option 'bottleneck-dim' is missing"),
        ("relu-layer dim=3", "option 'name' is missing"),
        ("relu-layer name=input", "already taken on line 1"),
        ("relu-layer name=a\nno-op-component name=a.relu", "'a.relu' is already defined on line 2"),
        ("relu-layer name=a dim=$dim", "option 'dim': expected a 32-bit integer, found '$dim'"),
        ("relu-layer name=a dim=0", "dim must be between 1 and"),
        ("relu-layer name=a dim=3 dim=4", "option 'dim' is given twice"),
        ("relu-layer name=a max-change=nan", "expected a finite number"),
        ('relu-layer name=a ng-affine-options="rank-inn=3"', "component 'a.affine': unknown option 'rank-inn'"),
        ('relu-layer name=a ng-affine-options="rank-in"', "expected name=value"),
        ("relu-layer name=a add-log-stddev=true", "ends in renorm"),
        ("relu-layer name=a bottleneck-dim=12", "bottleneck-dim=12 must be less than dim"),
        ("relu-layer name=a input=inptu", "there is no layer 'inptu' before this one (did you mean 'input'?)"),
        ("relu-layer name=a input=[-2]", "there is no layer [-2]"),
        ("relu-layer name=a input=Append(0 1)", "expected a comma"),
        ("relu-layer name=a input=Append(0,1", "expected ')'"),
        ("relu-layer name=a input=Sum(0, Const(1, 3))", "different dimensions: [12, 3]"),
        ("relu-layer name=a\nrelu-layer name=b input=a.rlu", "no node 'a.rlu' (did you mean 'a.relu'?)"),
        ("output-layer name=a\nrelu-layer name=b", "read a.affine or a.log-softmax instead"),
        ("tdnnf-layer name=a dim=16 bottleneck-dim=3", "dim=16 differs from the input's dimension, 12"),
        ("dim-range-component name=a dim=8 dim-offset=5", "dim-offset + dim is 13"),
        ("delta-layer name=a input=Append(0,1)", "its input must be one node"),
        ("conv-layer name=a height-in=5", "height-in=5 does not divide the input's dimension, 12"),
        ("conv-layer name=a height-in=6 height-out=6 num-filters-out=2", "option 'height-offsets' is missing"),
        (
            "conv-layer name=a height-in=6 height-out=3 num-filters-out=2 height-offsets=0 time-offsets=0",
            "between 5 and 6",
        ),
        ("res-block name=a height=6 num-filters=3", "the input has 2 at height=6"),
        ("res2-block name=a height-in=6 height-out=3 num-filters=2", "time-period must be even"),
        (
            "combine-feature-maps-layer name=a height=3 num-filters1=1 num-filters2=2",
            "is 9, but the input has dimension 12",
        ),
        ("stats-layer name=a config=mean(-5:1:3:6)", "multiples of the period 3"),
        ("stats-layer name=a config=mean(0:1:1:6) dim=24", "these statistics have dimension 12"),
        ("lstm-layer name=a delay=0", "delay must be other than zero"),
        ("lstm-layer name=a delay=-3 decay-time=3", "must be longer than the delay"),
        ("pgru-layer name=a cell-dim=8 recurrent-projection-dim=5", "10 columns, which is more than cell-dim=8"),
        ("idct-layer name=a affine-transform-file=|cat", "expected the path of a file"),
        (f"{IDCT}\nidct-layer name=b dim=13 affine-transform-file=configs/idct.mat", "writes a different matrix"),
    ],
)
def test_errors_name_the_line_and_the_cause(layers, message):
    lines = [INPUT, *layers.split("\n")]
    with pytest.raises(NnetError, match=rf"^line {len(lines)}: .*{re.escape(message)}"):
        expand_xconfig([*lines, OUTPUT])


def test_an_output_is_needed():
    with pytest.raises(NnetError, match="there is no output-layer"):
        expand_xconfig([INPUT, "relu-layer name=a"])


def test_init_variant_needs_the_layers_before_the_transform():
    lines = [INPUT, "batchnorm-component name=a", "fixed-affine-layer name=lda affine-transform-file=lda.mat", OUTPUT]
    with pytest.raises(NnetError, match=r"line 3: .*'a'.*include-in-init"):
        expand_xconfig(lines, "init")


def test_an_option_without_effect_is_reported(caplog):
    expand_xconfig([INPUT, "relu-layer name=a dim=3 dropout-proportion=0.1", "output name=output dim=3"])
    assert caplog.messages == ["line 2: relu-layer 'a': no effect, as in Kaldi: dropout-proportion"]


def test_an_existing_node_hides_a_layer_of_its_name(caplog):
    existing = build_network([*EXISTING, "output-node name=output input=a"])
    config = expand_xconfig(["relu-layer name=a input=input", "output name=output"], existing=existing)
    assert config.lines[-1] == "output-node name=output input=a objective=linear"
    assert "still means the existing model's node" in caplog.text


def test_every_layer_type_and_option_is_documented():
    words = set(re.findall(r"[\w-]+", (ROOT / "docs/xconfig.md").read_text()))
    assert not {word for kind, layer in LAYER_TYPES.items() for word in (kind, *layer.options)} - words


class TestProgram:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        return tmp_path

    def test_pipe_into_init(self, nnet, folder):
        (folder / "net.xconfig").write_text("\n".join([INPUT, IDCT, OUTPUT]))
        nnet("init", "nnet-xconfig net.xconfig - |", "0.raw")
        assert list(read_model("0.raw").network.components) == ["idct", "output.affine", "output.log-softmax"]

    def test_bom_crlf_and_comments(self, folder):
        (folder / "clean").write_text(f"{INPUT}\n{OUTPUT}")
        (folder / "windows").write_bytes(f'\ufeff  {INPUT} # "é\r\n\r\n# dim=3\r\n\t{OUTPUT}\t\r\n'.encode())
        assert run(["xconfig", "clean", "one"]) == run(["xconfig", "windows", "two"]) == 0
        assert (folder / "one").read_bytes() == (folder / "two").read_bytes()

    def test_a_transform_need_not_exist_yet(self, folder, capfd):
        (folder / "in").write_text(f'{INPUT}\nfixed-affine-layer name=lda affine-transform-file="a b=1.mat"\n{OUTPUT}')
        assert run(["xconfig", "in", "final.config"]) == 0
        assert "will need a b=1.mat" in capfd.readouterr().err
        (folder / "a b=1.mat").write_text("[\n" + ("1 " * 13 + "\n") * 12 + "]")
        assert run(["init", "final.config", "0.raw"]) == 0

    def test_existing_model(self, folder):
        write_network(build_network([*EXISTING, "output-node name=output input=a"]), "old.raw")
        (folder / "in").write_text(f"{OUTPUT} input=Append(a@-1, input)")
        assert (
            run(["xconfig", "--existing-model=old.raw", "in", "out"]) == run(["init", "old.raw", "out", "new.raw"]) == 0
        )
        assert read_model("new.raw").network.components["output.affine"].input_dim == 17

    @pytest.mark.parametrize(
        ("layer", "output", "message"),
        [
            ("relu-layer name=a dmi=3", "out", "in: line 3: relu-layer: unknown option 'dmi'"),
            ("relu-layer name=a", "absent/out", "cannot write absent/out"),
            ("idct-layer name=a affine-transform-file=in/matrix", "out", "cannot write in/matrix"),
            ("idct-layer name=a affine-transform-file=./out", "out", "cannot hold both"),
        ],
    )
    def test_failure_writes_nothing(self, folder, capfd, layer, output, message):
        (folder / "in").write_text("\n".join([INPUT, IDCT.replace("configs/", ""), layer, OUTPUT]))
        (folder / "out").write_text("earlier")
        assert run(["xconfig", "in", output]) == 1
        assert message in capfd.readouterr().err
        assert sorted(os.listdir()) == ["in", "out"]
        assert (folder / "out").read_text() == "earlier"

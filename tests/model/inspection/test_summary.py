"""Layers, contexts and multiply-adds, in the table and in JSON."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from nnet.components.registry import COMPONENT_TYPES
from nnet.components.weights import MatrixComponent
from nnet.model.chains import count_parameters
from nnet.model.context import depends_on_chunking, full_context, simple_context
from nnet.model.demand import NodeGraph
from nnet.model.files import write_network
from nnet.model.frame_keys import pack
from nnet.model.frames import plan_frames
from tests.cli.outcomes import the_error
from tests.conftest import ROOT
from tests.model.inspection.views import SPARE, config_of, described, view
from tests.model.kaldi_models import FIXTURES, example_config
from tests.random_data import network_of, succeed
from tests.random_networks import example_lines, random_network
from tests.recurrent_networks import random_recurrent_network
from tests.sequence_networks import DECODERS, layer, sequence_config

TDNN = """
input name=ivector dim=7
input name=input dim=4
relu-batchnorm-layer name=tdnn1 input=Append(-1,0,1,ReplaceIndex(ivector, t, 0)) dim=12
tdnnf-layer name=tdnnf2 dim=12 bottleneck-dim=6 time-stride=1
fast-lstmp-layer name=lstm3 cell-dim=9 recurrent-projection-dim=2 non-recurrent-projection-dim=1 delay=-21
output-layer name=output-xent input=Append(-1,0,1) dim=5
output-layer name=output input=lstm3 output-delay=3 dim=5
"""


def column(description, key):
    return {name: own[key] for name, own in description["layers"].items()}


def test_layers_have_their_parameters_contexts_and_work(tmp_path):
    found = described(tmp_path, config_of(tmp_path, TDNN))
    assert list(found["layers"]) == ["ivector", "input", "tdnn1", "tdnnf2", "lstm3", "output-xent", "output"]
    lstm = 36 * (12 + 2) + 3 * 9
    assert list(column(found, "multiply_adds").values()) == [0, 0, 19 * 12, 2 * 24 * 6, lstm, 9 * 5, 3 * 5]
    assert list(column(found, "num_parameters").values()) == [0, 0, 20 * 12, 300, lstm + 36 + 3 + 27, 50, 20]
    assert list(column(found, "left_context").values()) == [0, 0, 1, 2, 2, 3, 0]
    assert list(column(found, "right_context").values()) == [0, 0, 1, 2, 2, 3, 5]
    assert found["multiply_adds"] == 228 + 288 + lstm + 15
    assert [name for name, own in column(found, "recurrent").items() if own] == ["lstm3"]
    assert (found["layers"]["lstm3"]["dim"], found["layers"]["tdnn1"]["sources"]) == (3, ["input", "ivector"])


def test_subsampling_spares_the_frames_that_nothing_reads(tmp_path):
    config = config_of(tmp_path, TDNN)
    nodes = described(tmp_path, config, "--frame-subsampling-factor=3")["nodes"]
    shares = {"tdnn1.affine": 228, "tdnnf2.linear": 96, "tdnnf2.affine": 48, "lstm3.W_all": 168, "output.affine": 5}
    assert {name: nodes[name]["multiply_adds"] for name in shares} == shares
    text = view(tmp_path, config, "--summary", "--frame-subsampling-factor=3")
    assert re.search(r"^lstm3 +W_all lstm_nonlin rp cr_trunc +3 +-2\.\.2 +597 +177  recurrent$", text, re.MULTILINE)
    assert re.search(r"^output-xent .* 50 +15  not needed for 'output'$", text, re.MULTILINE)
    assert text.endswith("Computing 'output' takes 554 per input frame, or 1,662 per output frame.\n")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("type=BlockAffineComponent input-dim=12 output-dim=6 num-blocks=3", 3 * 4 * 2),
        ("type=RepeatedAffineComponent input-dim=12 output-dim=6 num-repeats=3", 3 * 4 * 2),
        ("type=FixedAffineComponent input-dim=5 output-dim=6", 30),
        ("type=TdnnComponent input-dim=5 output-dim=6 time-offsets=-70,0,3", 90),
        (
            "type=TimeHeightConvolutionComponent num-filters-in=2 num-filters-out=3 height-in=8 height-out=4"
            " height-subsample-out=2 time-offsets=-1,0,1 height-offsets=-1,0,1 required-time-offsets=0",
            4 * 3 * 9 * 2,
        ),
        (
            "type=RestrictedAttentionComponent num-heads=2 key-dim=3 value-dim=4 num-left-inputs=3 num-right-inputs=1",
            2 * 5 * (3 + 4),
        ),
        ("type=GruNonlinearityComponent cell-dim=4 recurrent-dim=2", 8),
        ("type=AttentionLstmComponent input-dim=2 cell-dim=3 reverse=true", 12 * 5),
        ("type=EmbeddingComponent num-symbols=9 embedding-dim=3", 0),
        ("type=BatchNormComponent dim=4", 0),
    ],
)
def test_the_multiply_adds_of_a_component(tmp_path, capfd, options, expected):
    assert described(tmp_path, example_config([options]))["nodes"]["tested0"]["multiply_adds"] == expected
    assert "WARNING" not in capfd.readouterr().err


def test_an_xvector_costs_its_frames_and_one_pass_of_the_rest(tmp_path):
    xconfig = """input name=input dim=4
        relu-batchnorm-layer name=tdnn1 input=Append(-2,0,2) dim=10
        stats-layer name=stats config=mean+stddev(0:1:1:1000)
        output-layer name=output dim=30"""
    text = view(tmp_path, config_of(tmp_path, xconfig), "--summary", "--frame-subsampling-factor=100")
    assert re.search(r"^stats-pooling.* 0 +0  window 0\.\.1000$", text, re.MULTILINE)
    assert text.endswith(f"or {100 * 12 * 10 + 20 * 30:,} per output frame.\n")


def test_attention_costs_more_for_each_frame_of_its_memory(tmp_path):
    found = described(tmp_path, sequence_config(*DECODERS["plain"]))["nodes"]["top"]
    assert (found["multiply_adds"], found["multiply_adds_per_memory_frame"]) == (3 * 64 * 16 + 2 * 16 * 16, 32)


def assert_consistent(folder, config):
    network, found = network_of(config), described(folder, config)
    assert sorted(name for own in found["layers"].values() for name in own["nodes"]) == sorted(network.nodes)
    assert sum(column(found, "num_parameters").values()) == found["num_parameters"] == count_parameters(network)
    assert min(own["multiply_adds"] for own in found["nodes"].values()) == 0
    readers = NodeGraph(network, ["output"]).readers.values()
    assert (found["multiply_adds"] > 0) == any(isinstance(own.component, MatrixComponent) for own in readers)
    return network, found


@pytest.mark.parametrize("kind", sorted(COMPONENT_TYPES))
def test_every_type_has_every_view(tmp_path, kind):
    network, found = assert_consistent(tmp_path, example_config(example_lines(kind)))
    assert found["components"]["tested0"]["type"] == kind
    assert all(kind.removesuffix("Component") in view(tmp_path, network, flag) for flag in ("--summary", "--dot"))


@pytest.mark.parametrize("decoder", DECODERS)
def test_sequence_networks(tmp_path, decoder):
    assert_consistent(tmp_path, sequence_config(*DECODERS[decoder]))


@pytest.mark.parametrize("make", [random_network, random_recurrent_network])
@pytest.mark.parametrize("seed", range(14))
def test_the_context_of_a_random_network_is_that_of_inference(tmp_path, make, seed):
    network, found = assert_consistent(tmp_path, config := make(seed).config)
    left, right = found["left_context"], found["right_context"]
    if not depends_on_chunking(network, "output"):
        assert (left, right) == full_context(network)
    elif "Switch" not in config:  # which misleads Kaldi's way of finding it
        assert (left, right) == simple_context(network)
    for t in range(network.modulus):
        inputs = dict.fromkeys(network.input_names, pack(np.arange(t - left, t + 60 + right)))
        inputs |= {"ivector": pack(np.arange(-99, 99))} if "ivector" in inputs else {}
        assert "output" in plan_frames(network, inputs, {"output": pack(np.arange(t, t + 60))})


def test_a_layer_has_the_context_that_kaldi_gives_it_as_the_output(tmp_path, kaldi):
    config = config_of(tmp_path, TDNN)
    nodes = described(tmp_path, config)["nodes"]
    for name in ("tdnn1.relu", "tdnnf2.linear", "lstm3.rp", "output-xent.affine"):
        changed = re.sub(r"output-node name=output .*", f"output-node name=output input={name}", config)
        write_network(network_of(changed), str(tmp_path / "cut.raw"))
        contexts = re.findall(rb"(?:left|right)-context: (\d+)", kaldi("nnet3-info", tmp_path / "cut.raw").stdout)
        assert [nodes[name]["left_context"], nodes[name]["right_context"]] == list(map(int, contexts))


def test_three_hundred_layers_with_more_context_than_kaldi_finds(tmp_path):
    lines = ["input-node name=l0 dim=2", "output-node name=output input=l300"]
    options = "input-dim=2 output-dim=2 time-offsets=-3,0,2"
    lines += [layer(f"l{number + 1}", "Tdnn", options, f"input=l{number}") for number in range(300, -1, -1)]
    found = described(tmp_path, "\n".join(lines))
    assert (found["left_context"], found["right_context"], found["multiply_adds"]) == (900, 600, 300 * 12)
    assert [name for name in found["layers"] if name != "output"] == [f"l{number}" for number in range(302)]
    assert [name for name, own in column(found, "used").items() if not own] == ["l301"]


def test_shared_parameters_count_once_and_their_work_each_time(tmp_path):
    member = "'type=LinearComponent input-dim=2 output-dim=2 share-id=1'"
    chain = layer("chain", "Composite", f"num-components=2 component1={member} component2={member}", "input=again")
    config = (
        f"{SPARE.replace('input=spare', 'input=chain')}component-node name=again component=spare input=spare\n{chain}"
    )
    found = described(tmp_path, config)
    assert list(column(found, "num_parameters").values()) == [0, 6, 0, 4, 0]
    assert list(column(found, "multiply_adds").values()) == [0, 4, 4, 8, 0]
    assert found["components"]["chain"]["members"] == ["chain/1", "chain/2"]
    assert view(tmp_path, config, "--summary").count("shares parameters") == 2


def test_a_network_that_cannot_be_computed_is_still_described(tmp_path, capfd):
    config = SPARE.replace("input=input", "input=Sum(input, Offset(spare, -1))")
    found = described(tmp_path, config)
    assert (found["multiply_adds"], found["num_parameters"]) == (None, 6)
    assert "cannot start" in capfd.readouterr().err
    assert re.search(r"Total +6 +-\n$", view(tmp_path, config, "--summary"))


def test_json_has_no_nan_and_just_the_documented_keys(tmp_path):
    network = network_of(SPARE)
    network.components["spare"].weights[0] = np.nan, np.inf
    network.components["spare"].bias[:] = 3, -3
    found = described(tmp_path, network)
    weights, bias = found["components"]["spare"]["parameters"].values()
    assert (weights["rms"], bias) == (None, {"shape": [2], "min": -3, "max": 3, "mean": 0, "rms": 3})
    page = (ROOT / "docs" / "inspection.md").read_text()
    objects = {"The whole": found, "A finding": found["findings"][0], "An array": bias}
    objects |= {f"A {kind}": found[f"{kind}s"]["spare"] for kind in ("layer", "node", "component")}
    for title, own in objects.items():
        table = re.search(rf"^\| {title} \|.*?\n\n", page, re.MULTILINE | re.DOTALL)[0]
        assert set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))) == set(own)


def test_a_mdl(capfd):
    succeed("info", "--json", FIXTURES / "hmm.mdl")
    found = json.loads(capfd.readouterr().out)
    assert (found["kind"], found["num_pdfs"]) == ("mdl", found["outputs"]["output"])


def test_views_cannot_be_mixed(capfd):
    assert "only one of --summary and --dot" in the_error(capfd, "info", "--dot", "--summary", FIXTURES / "hmm.mdl")


def test_no_view_loads_a_backend_and_the_plain_one_loads_no_other(checkout_environment):
    script = """if True:
        import sys
        from nnet.cli.main import run
        assert run(["info", sys.argv[1]]) == 0
        assert not {"nnet.model.inspection", "nnet.compiler"} & set(sys.modules)
        assert [run(["info", view, sys.argv[1]]) for view in ("--summary", "--json", "--dot")] == [0] * 3
        assert not {"llvmlite", "cupy"} & set(sys.modules)"""
    command = [sys.executable, "-c", script, FIXTURES / "hmm.mdl"]
    result = subprocess.run(command, env=checkout_environment(), capture_output=True, check=False)
    assert result.returncode == 0, result.stderr

"""The edits that change a network's structure, and preparing it for test."""

import numpy as np
import pytest

from nnet.model.config import node_line
from nnet.model.files import read_model, write_network
from tests.cli.outcomes import assert_same_words, messages, the_error, written
from tests.model.kaldi_models import FIXTURES, every_example_config, train_in_kaldi
from tests.random_data import network_of, read_matrices, relative_error, succeed, write_table
from tests.random_networks import random_network

WIDE = """
input-node name=input dim=12
component name=a type=NaturalGradientAffineComponent input-dim=24 output-dim=30 max-change=0.5 l2-regularize=0.01
component name=b type=AffineComponent input-dim=30 output-dim=30 learning-rate-factor=0.5 learning-rate=0.02
component name=tanh type=TanhComponent dim=30
component name=c type=AffineComponent input-dim=22 output-dim=5
component name=linear type=LinearComponent input-dim=30 output-dim=30
component-node name=a component=a input=Append(Offset(input, -1), input)
component-node name=tanh component=tanh input=a
component-node name=once component=b input=tanh
component-node name=twice component=b input=Sum(Offset(once, 1), Scale(0.5, a))
dim-range-node name=part input-node=twice dim-offset=3 dim=20
input-node name=ivector dim=2
component-node name=c component=c input=Append(part, ReplaceIndex(ivector, t, 0))
component-node name=linear component=linear input=twice
output-node name=output input=Append(c, linear)
output-node name=other input=once objective=quadratic
"""

CHAIN = """
input-node name=input dim=3
component name=lda type=FixedAffineComponent input-dim=6 output-dim=6
component name=a type=NaturalGradientAffineComponent input-dim=12 output-dim=12
component name=b type=AffineComponent input-dim=12 output-dim=4 max-change=1
component name=c type=NaturalGradientAffineComponent input-dim=4 output-dim=4 learning-rate=0.3
component name=dropout type=DropoutComponent dim=4 dropout-proportion=0.2
component name=d type=NaturalGradientAffineComponent input-dim=4 output-dim=3 max-change=1
component name=scale type=FixedScaleComponent dim=3
component-node name=b component=b input=a
component-node name=lda component=lda input=Append(Offset(input, -1), {second})
component-node name=a component=a input=Append(Offset(lda, -2), {spliced})
component-node name=c component=c input=b
component-node name=dropout component=dropout input=c
component-node name=d component=d input=dropout
component-node name=scale component=scale input={scaled}
component-node name=again component=scale input=Offset(d, 1)
output-node name=output input=Append(scale, again, lda)
"""
PLAIN = {"second": "input", "spliced": "lda", "scaled": "d"}


def save(folder, config):
    write_network(network_of(config, statistics=True), str(folder / "model"))
    return folder / "model"


def output_of(model, folder):
    network, random = read_model(str(model)).network, np.random.default_rng(0)
    features = write_table(folder / "feats", [random.standard_normal((23, network.dim("input")), np.float32)])
    options = []
    if "ivector" in network.input_names:
        (folder / "ivectors").write_text(f"key000 [ {'0.5 ' * network.dim('ivector')}]\n")
        options = [f"--ivectors=ark:{folder}/ivectors"]
    succeed("compute", *options, model, features, f"ark:{folder}/output")
    return read_matrices(folder / "output")["key000"]


def outline(model):
    """Everything but the weights, whose signs an SVD leaves open."""
    network = read_model(str(model)).network
    return [node_line(network, name, with_dims=True) for name in network.nodes] + [
        (
            name,
            type(component),
            {field: value for field, value in vars(component).items() if not isinstance(value, np.ndarray)},
        )
        for name, component in network.components.items()
    ]


@pytest.mark.parametrize(
    "edit",
    [
        "apply-svd name=* bottleneck-dim=6",
        "apply-svd name=* bottleneck-dim=3 shrinkage-threshold=0.3",
        "apply-svd name=* energy-threshold=0.6 shrinkage-threshold=0.9",
        "apply-svd name=b energy-threshold=0.99 shrinkage-threshold=0.9",
        "reduce-rank name=* rank=5",
        "reduce-rank name=c rank=1",
    ],
)
def test_low_rank_edits_agree_with_kaldi(kaldi, tmp_path, capfd, edit):
    arguments = [f"--edits={edit}", save(tmp_path, WIDE)]
    log = kaldi("nnet3-copy", *arguments, tmp_path / "kaldi").stderr
    written(tmp_path, "copy", *arguments)
    pattern = "For component|[Ss]hrinkage|Decomposed|Reduced"
    assert_same_words(*("\n".join(messages(own, pattern)) for own in (capfd.readouterr().err, log)))
    assert outline(tmp_path / "out") == outline(tmp_path / "kaldi")
    assert relative_error(output_of(tmp_path / "out", tmp_path), output_of(tmp_path / "kaldi", tmp_path)) < 1e-4
    ours, theirs = (read_model(str(tmp_path / name)).network.components for name in ("out", "kaldi"))
    for name in ours.keys() - {"tanh"}:
        np.testing.assert_allclose(abs(ours[name].weights), abs(theirs[name].weights), atol=1e-4)


def test_splitting_a_matrix_of_low_rank_keeps_the_function(tmp_path):
    written(tmp_path, "copy", "--edits=reduce-rank name=* rank=2", save(tmp_path, WIDE), name="low")
    written(tmp_path, "copy", "--edits=apply-svd name=* bottleneck-dim=4", tmp_path / "low")
    assert read_model(str(tmp_path / "out")).network.dim("twice_a") == 4
    assert relative_error(output_of(tmp_path / "out", tmp_path), output_of(tmp_path / "low", tmp_path)) < 1e-5


def test_zero_weights_can_be_split(tmp_path):
    written(tmp_path, "copy", "--scale=0", "--edits=apply-svd name=* energy-threshold=0.5", save(tmp_path, WIDE))
    assert not output_of(tmp_path / "out", tmp_path).any()


def test_a_split_does_not_replace_another_node(tmp_path, capfd):
    edits = "--edits=rename-node old-name=tanh new-name=a_b; apply-svd name=a bottleneck-dim=2"
    assert "already a node 'a_b'" in the_error(capfd, "copy", edits, save(tmp_path, WIDE), tmp_path / "out")


@pytest.mark.parametrize("changes", [{}, {"second": "IfDefined(Offset(input, 3))"}, {"spliced": "Sum(lda, lda)"}])
def test_collapsing_gives_kaldis_network(kaldi, tmp_path, changes):
    arguments = ["--prepare-for-test=true", "--binary=false", save(tmp_path, CHAIN.format_map(PLAIN | changes))]
    assert_same_words(written(tmp_path, "copy", *arguments), kaldi("nnet3-copy", *arguments, "-").stdout, atol=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        CHAIN.format_map(PLAIN),
        CHAIN.format_map(PLAIN | {"spliced": "Scale(0.5, lda)", "scaled": "Scale(-2, d)"}),
        CHAIN.format_map(PLAIN | {"second": "Sum(input, Const(1, 3))"}),
        CHAIN.format_map(PLAIN).replace("=dropout", "=d.scale"),
        CHAIN.format_map(PLAIN | {"second": "IfDefined(Offset(again, -9))"}),
        *(random_network(seed).config for seed in range(3)),
    ],
    ids=["plain", "scales", "const", "name taken", "recurrent", "random 0", "random 1", "random 2"],
)
def test_preparing_for_test_keeps_the_function(tmp_path, config):
    model = save(tmp_path, config)
    written(tmp_path, "copy", "--prepare-for-test", model)
    assert relative_error(output_of(tmp_path / "out", tmp_path), output_of(model, tmp_path)) < 1e-5


@pytest.fixture(scope="module")
def every_component(kaldi, tmp_path_factory):
    folder = tmp_path_factory.mktemp("every")
    write_network(network_of(every_example_config()), str(folder / "0.raw"))
    train_in_kaldi(kaldi, folder / "0.raw", folder / "1.raw")
    kaldi("nnet3-am-init", FIXTURES / "hmm.mdl", folder / "1.raw", folder / "1.mdl")
    return folder / "1.mdl"


@pytest.mark.parametrize(
    "option",
    [
        "--prepare-for-test=true",
        "--convert-repeated-to-block=true",
        "--learning-rate=0.25",
        "--scale=0.7",
        "--scale=0",
        "--edits=set-dropout-proportion proportion=0.125",
        "--edits=set-learning-rate-factor learning-rate-factor=0.5; set-learning-rate learning-rate=0.25",
        "--edits=convert-to-fixed-affine",
    ],
)
def test_every_component_is_edited_as_in_kaldi(kaldi, every_component, tmp_path, option):
    arguments = [option, "--binary=false", every_component]
    assert_same_words(written(tmp_path, "am-copy", *arguments), kaldi("nnet3-am-copy", *arguments, "-").stdout, 1e-5)

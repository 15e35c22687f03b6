"""Statistics pooling, attention and the x index: outputs and training steps beside Kaldi's."""

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.compiler.lowering import lower
from nnet.errors import NnetError
from nnet.model.files import read_model, write_network
from nnet.tensor.expression import Tensor
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer
from nnet.tensor.sliding import sum_rows
from tests.random_data import network_of, random_example, read_matrices, relative_error, succeed, write_table
from tests.training.test_against_kaldi import train_both


def between_affines(middle, inputs, descriptor, outputs):
    return network_of(f"""
        input-node name=input dim=5
        component name=below type=AffineComponent input-dim=5 output-dim={inputs} learning-rate=0.01
        component-node name=below component=below input=input
        {middle}
        component name=above type=AffineComponent input-dim={outputs} output-dim=4
        component-node name=above component=above input={descriptor}
        output-node name=output input=above objective=quadratic""")


def pooling(left, input_period, period, right, stddevs=True, options="", counts=0):
    size = 3 * (1 + stddevs)
    middle = f"""
        component name=sums type=StatisticsExtractionComponent input-dim=3 input-period={input_period} \
            output-period={period} include-variance={stddevs}
        component name=tested type=StatisticsPoolingComponent input-dim={1 + size} input-period={period} \
            left-context={left} right-context={right} output-stddevs={stddevs} num-log-count-features={counts} {options}
        component-node name=sums component=sums input=below
        component-node name=tested component=tested input=sums"""
    return between_affines(middle, 3, f"Append(below, Round(tested, {period}))", 3 + size + counts)


def attention(left, right, heads=2, context=True, options=""):
    taps = left + 1 + right
    middle = f"""
        component name=tested type=RestrictedAttentionComponent num-heads={heads} key-dim=3 value-dim=2 \
            num-left-inputs={left} num-right-inputs={right} output-context={context} {options}
        component-node name=tested component=tested input=below"""
    return between_affines(middle, heads * (8 + taps), "tested", heads * (2 + taps * context))


def distribution():
    middle = """
        component name=tested type=DistributeComponent input-dim=10 output-dim=2
        component name=shared type=AffineComponent input-dim=2 output-dim=3
        component-node name=tested component=tested input=below
        component-node name=shared component=shared input=tested"""
    return between_affines(middle, 10, "Append(shared, Offset(shared, 1, 3), ReplaceIndex(shared, x, 4))", 9)


NETWORKS = {
    "every-frame": lambda: pooling(6, 1, 1, 4, counts=2),
    "blocks": lambda: pooling(18, 3, 9, 9),
    "means": lambda: pooling(0, 1, 2, 8, stddevs=False),
    "whole-chunk": lambda: pooling(1000, 1, 1, 1000),
    "high-floor": lambda: pooling(2, 1, 1, 0, options="variance-floor=0.5"),
    "attention": lambda: attention(2, 1),
    "one-head": lambda: attention(0, 3, heads=1, context=False, options="key-scale=1 time-stride=2"),
    "optional-frames": lambda: attention(
        4, 3, options="time-stride=3 num-left-inputs-required=1 num-right-inputs-required=0"
    ),
    "distribute": distribution,
}


@pytest.mark.parametrize("flags", ["--frames-per-chunk=18", "--frame-subsampling-factor=3 --extra-left-context=9"])
@pytest.mark.parametrize("name", NETWORKS)
def test_outputs(kaldi, tmp_path, name, flags):
    write_network(NETWORKS[name](), str(tmp_path / "0.raw"))
    random = np.random.default_rng(0)
    features = write_table(tmp_path / "features", [random.standard_normal((n, 5), np.float32) for n in (72, 25)])
    kaldi("nnet3-compute", "--use-gpu=no", *flags.split(), tmp_path / "0.raw", features, f"ark:{tmp_path}/kaldi")
    succeed("compute", "--use-gpu=no", *flags.split(), tmp_path / "0.raw", features, f"ark:{tmp_path}/ours")
    ours, theirs = read_matrices(tmp_path / "ours"), read_matrices(tmp_path / "kaldi")
    assert max(relative_error(ours[key], expected) for key, expected in theirs.items()) < 1e-4


@pytest.mark.parametrize(
    "shape",
    [{"frames": range(20)}, {"frames": range(0, 21, 3)}, {"frames": range(1)}, {"frames": range(12), "ragged": True}],
    ids=["dense", "subsampled", "one-frame", "ragged"],
)
@pytest.mark.parametrize("name", NETWORKS)
def test_one_step(kaldi, tmp_path, name, shape):
    network = NETWORKS[name]()
    assert train_both(kaldi, tmp_path, network, [random_example(network, np.random.default_rng(0), **shape)]) < 1e-3


def test_attention_statistics(kaldi, tmp_path):
    """Kaldi counts two minibatches in three, so all are the same one, and nothing is trained."""
    network = attention(2, 1)
    network.set_learning_rate(1e-9)
    train_both(kaldi, tmp_path, network, [random_example(network, np.random.default_rng(0))] * 6)
    ours, theirs = (read_model(str(tmp_path / name)).network.components["tested"] for name in ("ours.raw", "kaldi.raw"))
    assert ours.count == 6 * 4 * 8
    for name in ("entropy_stats", "posterior_stats"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-4)
    assert theirs.info() in kaldi("nnet3-info", tmp_path / "kaldi.raw").stdout.decode()
    succeed("copy", tmp_path / "kaldi.raw", tmp_path / "copy.raw")
    assert (tmp_path / "copy.raw").read_bytes() == kaldi("nnet3-copy", tmp_path / "kaldi.raw", "-").stdout


@pytest.mark.parametrize("taps", [2, 7, 64, 301])
def test_a_quiet_stretch_after_a_loud_one_keeps_its_precision(taps):
    values = np.random.default_rng(0).uniform(1, 2, (1000, 1, 2)).astype(np.float32)
    values[:300] *= 1e8
    rows = np.arange(1000)[:, None] - np.arange(taps)[::-1]
    graph, backend = Graph(), ReferenceBackend()
    sums = sum_rows(Tensor.read(graph, Buffer.holding("values", values)), np.maximum(rows, -1)).export("sums")
    backend.run(lower(graph))
    expected = (values[rows].astype(np.float64) * (rows >= 0)[..., None, None]).sum(axis=1)
    np.testing.assert_allclose(backend.read(sums), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("StatisticsExtractionComponent dim=3", "'input-dim' is missing"),
        (
            "StatisticsExtractionComponent input-dim=3 input-period=2 output-period=3",
            "output-period=3 is not a multiple",
        ),
        ("StatisticsPoolingComponent input-dim=3 left-context=0 right-context=0", "cannot both be 0"),
        ("StatisticsPoolingComponent input-dim=4 left-context=1 right-context=0 output-stddevs=true", "does not fit"),
        ("RestrictedAttentionComponent key-dim=1 value-dim=1 num-left-inputs=0 num-right-inputs=0", "must span"),
        ("DistributeComponent input-dim=5 output-dim=2", "output-dim=2 does not divide"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(NnetError, match=cause):
        network_of(f"component name=tested type={options}")

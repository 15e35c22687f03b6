"""What LSTM and GRU cells and gradient limits do in training, beside Kaldi."""

import numpy as np
import pytest

from nnet.model.files import read_model
from tests.random_data import network_of, random_example, succeed
from tests.training.test_against_kaldi import train_both


def around(options, descriptor="below"):
    """A network with this component between two affine layers."""
    line = f"component name=tested type={options}"
    probe = f"{line}\ninput-node name=input dim=1\noutput-node name=output input=input"
    component = network_of(probe).components["tested"]
    return network_of(f"""
        input-node name=input dim=5
        component name=below type=AffineComponent input-dim=5 output-dim={component.input_dim} learning-rate=0.01
        {line}
        component name=above type=AffineComponent input-dim={component.output_dim} output-dim=4 learning-rate=0.001
        component-node name=below component=below input=input
        component-node name=tested component=tested input={descriptor}
        component-node name=above component=above input=tested
        output-node name=output input=above objective=quadratic""")


def trained_by_both(kaldi, folder, network, steps=1, limit=1e-3, **shape):
    """Checks the change of all parameters and of the component's own. Returns our component and Kaldi's."""
    random = np.random.default_rng(0)
    examples = [random_example(network, random, **shape) for _ in range(steps)]
    assert train_both(kaldi, folder, network, examples, "--max-param-change=0") < limit
    ours, theirs = (read_model(str(folder / name)).network.components["tested"] for name in ("ours.raw", "kaldi.raw"))
    for name, start in network.components["tested"].parameters().items():
        expected = getattr(theirs, name) - start
        np.testing.assert_allclose(getattr(ours, name) - start, expected, atol=limit * np.abs(expected).max())
    return ours, theirs


def assert_same(ours, theirs, names):
    for name in names.split():
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        "cell-dim=6",
        "cell-dim=5 self-repair-scale=0.1 sigmoid-self-repair-threshold=0.17 tanh-self-repair-threshold=0.55",
    ],
)
def test_lstm(kaldi, tmp_path, options, steps):
    # Natural gradient sees only three rows here, fewer than its rank, so rounding grows from step to step.
    limit = 1e-3 if steps == 1 else 1e-2
    ours, theirs = trained_by_both(kaldi, tmp_path, around(f"LstmNonlinearityComponent {options}"), steps, limit)
    assert_same(ours, theirs, "count value_avg deriv_avg self_repair_prob")


def test_lstm_with_a_mask(kaldi, tmp_path):
    network = network_of("""
        input-node name=input dim=3
        component name=below type=AffineComponent input-dim=3 output-dim=20
        component name=tested type=LstmNonlinearityComponent cell-dim=4 use-dropout=true
        component-node name=below component=below input=input
        component-node name=tested component=tested input=Append(below, input)
        output-node name=output input=tested objective=quadratic""")
    assert_same(*trained_by_both(kaldi, tmp_path, network), "count value_avg deriv_avg")


@pytest.mark.parametrize(
    "options",
    [
        "GruNonlinearityComponent cell-dim=5",
        "GruNonlinearityComponent cell-dim=6 recurrent-dim=3 rank-out=2 alpha=2",
        "OutputGruNonlinearityComponent cell-dim=6 rank=3",
    ],
)
def test_gru(kaldi, tmp_path, options):
    ours, _ = trained_by_both(kaldi, tmp_path, around(options), steps=3)
    assert ours.count == 3 * 4 * 8
    assert ((ours.deriv_avg > 0) & (ours.deriv_avg <= 1 - ours.value_avg**2)).all()


@pytest.mark.parametrize("ragged", [False, True])
def test_truncation(kaldi, tmp_path, ragged):
    limits = "clipping-threshold=2 zeroing-threshold=1.5 zeroing-interval=5 recurrence-interval=2"
    network = around(f"BackpropTruncationComponent dim=6 scale=0.8 {limits}")
    ours, theirs = trained_by_both(kaldi, tmp_path, network, 2, frames=range(-4, 9), ragged=ragged)
    assert_same(ours, theirs, "count num_clipped num_zeroed num_zeroing_boundaries")
    assert 0 < ours.num_clipped < ours.count
    assert 0 < ours.num_zeroed < ours.num_zeroing_boundaries


@pytest.mark.parametrize(
    "options",
    ["clipping-threshold=0.5", "clipping-threshold=0", "clipping-threshold=2 norm-based-clipping=true"],
)
def test_clipping(kaldi, tmp_path, options):
    network = around(f"ClipGradientComponent dim=6 self-repair-scale=0 {options}")
    assert_same(*trained_by_both(kaldi, tmp_path, network, 2), "count num_clipped num_backpropped")


@pytest.mark.parametrize("delay", [-1, -3, 2])
def test_statistics_in_a_recurrence(kaldi, tmp_path, delay):
    """The peepholes barely move, since Kaldi applies natural gradient to them in each step."""
    network = network_of(f"""
        input-node name=input dim=5
        component name=gates type=AffineComponent input-dim=9 output-dim=16
        component name=lstm type=LstmNonlinearityComponent cell-dim=4 self-repair-scale=0.05 learning-rate=1e-9
        component name=limit type=BackpropTruncationComponent dim=8 clipping-threshold=1 zeroing-threshold=0.7 \
            zeroing-interval=5 recurrence-interval={abs(delay)}
        component name=norm type=BatchNormComponent dim=4 block-dim=2 epsilon=0.1
        component-node name=gates component=gates input=Append(input, IfDefined(Offset(norm, {delay})))
        component-node name=lstm component=lstm input=Append(gates, IfDefined(Offset(c, {delay})))
        component-node name=limit component=limit input=lstm
        dim-range-node name=c input-node=limit dim-offset=0 dim=4
        dim-range-node name=m input-node=limit dim-offset=4 dim=4
        component-node name=norm component=norm input=m
        output-node name=output input=lstm objective=quadratic""")
    example = random_example(network, np.random.default_rng(0), frames=range(12), context=(6, 6))
    assert train_both(kaldi, tmp_path, network, [example], "--max-param-change=0") < 1e-3
    ours, theirs = (read_model(str(tmp_path / name)).network.components for name in ("ours.raw", "kaldi.raw"))
    assert_same(ours["lstm"], theirs["lstm"], "count value_avg deriv_avg self_repair_prob")
    assert_same(ours["limit"], theirs["limit"], "count num_clipped num_zeroed num_zeroing_boundaries")
    assert_same(ours["norm"], theirs["norm"], "count stats_mean stats_var")


def test_self_repair_of_clipping(kaldi, tmp_path):
    """Each program repairs half of its steps. Where both draw alike, they agree."""
    network = around("ClipGradientComponent dim=6 clipping-threshold=2 norm-based-clipping=true self-repair-target=0.3")
    examples = [random_example(network, np.random.default_rng(0))]
    for seed in range(40):
        error = train_both(kaldi, tmp_path, network, examples, f"--srand={seed}")
        models = (read_model(str(tmp_path / name)).network for name in ("ours.raw", "kaldi.raw"))
        ours, theirs = (model.components["tested"].num_self_repaired for model in models)
        assert (error < 1e-3) == (ours == theirs)
        if ours and theirs:
            return
    pytest.fail("self-repair was never drawn by both")


@pytest.mark.parametrize(
    "text",
    [
        "<BackpropTruncationComponent> <Dim> 2 <ClippingThreshold> 30 <ZeroingThreshold> 15 <ZeroingInterval> 20"
        " <RecurrenceInterval> 3 <NumElementsClipped> 1 <NumElementsZeroed> 2 <NumElementsProcessed> 9"
        " <NumZeroingBoundaries> 4 </BackpropTruncationComponent>",
        "<ClipGradientComponent> <Dim> 2 <ClippingThreshold> 30 <NormBasedClipping> T <NumElementsClipped> 3"
        " <NumElementsProcessed> 7 </ClipGradientComponent>",
        "<DropoutMaskComponent> <OutputDim> 2 <DropoutProportion> 0.1 </DropoutMaskComponent>",
    ],
    ids=lambda text: text.split()[0],
)
def test_older_files(kaldi, tmp_path, text):
    (tmp_path / "old").write_text(
        "<Nnet3> \ninput-node name=input dim=2\ncomponent-node name=tested component=tested input=input\n"
        f"output-node name=output input=tested\n\n<NumComponents> 1 <ComponentName> tested {text} </Nnet3> "
    )
    succeed("copy", "--scale=0.5", tmp_path / "old", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == kaldi("nnet3-copy", "--scale=0.5", tmp_path / "old", "-").stdout

"""What LSTM and GRU cells and gradient limits do in training, beside Kaldi. Each runs outside a recurrence here."""

import numpy as np
import pytest

from nnet.model.files import read_model
from tests.random_data import network_of, random_example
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

"""The random masks of DropoutMaskComponent and SpecAugmentTimeMaskComponent."""

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.components.scope import Mode
from nnet.model.frame_keys import pack
from nnet.tensor.graph import Graph
from tests.random_data import network_of


def masks(options, dim, keys, sequences):
    """[frames, sequences, dim]: the output in training, for an input of ones."""
    network = network_of(f"""
        input-node name=input dim={dim}
        component name=tested type={options}
        component-node name=tested component=tested input=input
        output-node name=output input=tested""")
    backend, graph = ReferenceBackend(), Graph()
    request = Request({"input": keys}, {"output": keys}, sequences)
    trace = Trace(graph, NetworkState(network), request, Mode(training=True))
    output = trace.outputs["output"].export("output")
    for variable in trace.inputs.values():
        backend.write(variable, np.ones(output.shape))
    backend.run(lower(graph))
    return backend.read(output)


@pytest.mark.parametrize(("dim", "together"), [(2, 0), (3, 0), (4, 0.09)])
def test_an_lstms_first_two_gates_are_not_dropped_together(dim, together):
    mask = masks(f"DropoutMaskComponent output-dim={dim} dropout-proportion=0.3", dim, pack(np.arange(50)), 200)
    assert set(np.unique(mask)) == {0, 1}
    np.testing.assert_allclose(mask.mean(axis=(0, 1)), 0.7, atol=0.02)
    assert (mask[..., :2].max(axis=-1) == 0).mean() == pytest.approx(together, rel=0.15)


def test_a_continuous_mask_is_uniform_around_one():
    options = "DropoutMaskComponent output-dim=3 dropout-proportion=0.2 continuous=true"
    quartiles = np.percentile(masks(options, 3, pack(np.arange(50)), 200), [0, 25, 50, 75, 100])
    np.testing.assert_allclose(quartiles, [0.6, 0.8, 1, 1.2, 1.4], atol=0.01)


TIME_MASK = "SpecAugmentTimeMaskComponent dim=2 zeroed-proportion=0.25 time-mask-max-frames=4"


def test_time_masks_are_runs_of_whole_frames():
    mask = masks(TIME_MASK, 2, pack(np.arange(0, 900, 3)), 100)
    assert (mask[..., 0] == mask[..., 1]).all()
    # Zeroed runs have 1 to 4 frames and kept ones 1 to 12, up to the last frames.
    assert 1 - mask[-100:].mean() == pytest.approx(2.5 / (2.5 + 6.5), abs=0.02)
    lengths = {0: set(), 1: set()}
    for sequence in mask[..., 0].T:
        for run in np.split(sequence, np.flatnonzero(np.diff(sequence)) + 1):
            lengths[run[0]].add(len(run))
    assert lengths == {0: set(range(1, 5)), 1: set(range(1, 13))}


def test_a_ragged_minibatch_gets_the_same_time_masks():
    keys = pack(np.arange(40)[:, None], n=np.arange(3))
    exists = np.arange(40)[:, None] < [40, 25, 33]
    expected = masks(TIME_MASK, 2, keys[:, 0], 3)[exists]
    np.testing.assert_array_equal(masks(TIME_MASK, 2, keys[exists], 1)[:, 0], expected)

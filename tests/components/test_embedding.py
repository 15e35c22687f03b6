"""The table's lookup and its sparse update, against NumPy."""

from math import prod

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.data.examples import Example, ExampleIo
from nnet.errors import NnetError
from nnet.inference.forward import ChunkShape, ForwardPass, InferenceOptions
from nnet.tensor.program import IndexedSum
from nnet.training.trainer import Trainer, TrainingOptions
from tests.every_backend import BACKENDS, make_backend
from tests.model.kaldi_models import single_component
from tests.random_data import network_of

RATE = 0.125


def table_network(symbols=9, dim=4, options=""):
    """One table in two nodes, which read columns 0 to 1 and 1 to 2."""
    return network_of(f"""
        input-node name=input dim=3
        component name=words type=EmbeddingComponent input-dim=2 num-symbols={symbols} embedding-dim={dim} \
            learning-rate={RATE} {options}
        dim-range-node name=left input-node=input dim-offset=0 dim=2
        dim-range-node name=right input-node=input dim-offset=1 dim=2
        component-node name=first component=words input=left
        component-node name=second component=words input=right
        output-node name=output input=Append(first, second) objective=quadratic
    """)


def minibatch(random, dim=4):
    """Symbols repeat, some are -1, and 7 and 8 never occur."""
    indexes = np.array([(n, t, 0) for n in range(3) for t in range(5)], np.int32)
    numbers, targets = random.integers(-1, 7, (15, 3)), random.standard_normal((15, 4 * dim), np.float32)
    return Example([ExampleIo("input", indexes, numbers.astype(np.float32)), ExampleIo("output", indexes, targets)])


def one_hot(numbers):
    return (numbers[:, [0, 1, 1, 2]].reshape(-1, 1) == np.arange(9)).astype(float)


def computed(network, backend, numbers):
    features = np.array(numbers, np.float32)[:, None]
    return ForwardPass(network, InferenceOptions()).run(backend, ChunkShape(len(features), 0, 0), features)


@pytest.mark.parametrize("name", BACKENDS)
def test_columns_share_the_table_and_minus_one_gives_zeros(name):
    network, numbers = table_network(), np.array([[0, 8, -1], [3, 3, 3], [-1, -1, 5]])
    expected = (one_hot(numbers) @ network.components["words"].table).reshape(3, 1, -1)
    np.testing.assert_array_equal(computed(network, make_backend(name), numbers), expected)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_number_that_names_no_row_is_an_error(name):
    network, backend = table_network(), make_backend(name)
    for bad, shown in [(9, "9"), (-2, "-2"), (0.5, "0.5"), (2.0**70, r"1\.18"), (np.nan, "inf"), (-np.inf, "inf")]:
        with pytest.raises(NnetError, match=f"component 'words' takes whole numbers from -1 to 8, but got {shown}"):
            computed(network, backend, [[1, 2, 3], [4, 5, bad]])
    assert computed(network, backend, [[1, 2, 3], [4, 5, 6]]).all()


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(
    ("dim", "max_change", "l2", "momentum"), [(4, 0, 0, 0), (1, 0.5, 0, 0), (70, 0.5, 0, 0), (4, 0.5, 0.25, 0.5)]
)
def test_the_update_is_that_of_a_one_hot_product(name, dim, max_change, l2, momentum):
    network = table_network(dim=dim, options=f"max-change={max_change} l2-regularize={l2}")
    table, velocity, random = network.components["words"].table.astype(float), 0, np.random.default_rng(0)
    trainer = Trainer(network, make_backend(name), TrainingOptions(max_param_change=0, momentum=momentum))
    for _ in range(3):
        example = minibatch(random, dim)
        trainer.train(example)
        picks, targets = one_hot(example.io[0].features), example.io[1].features.reshape(-1, dim)
        change = RATE * (picks.T @ (targets - picks @ table) - 2 * 3 * l2 * table) + velocity
        factor = min(1, (max_change or np.inf) / (np.linalg.norm(change) * (1 - momentum)))
        assert factor < 1 or not max_change
        table, velocity = table + change * factor * (1 - momentum), change * momentum
    trainer.save()
    np.testing.assert_allclose(network.components["words"].table, table, atol=2e-5)


def test_a_steps_work_does_not_grow_with_the_table():
    class Recorder(ReferenceBackend):
        def _link(self, program):
            self.program = program
            return super()._link(program)

    def work(symbols):
        backend = Recorder()
        Trainer(table_network(symbols), backend, TrainingOptions()).train(minibatch(np.random.default_rng(0)))
        instructions = backend.program.instructions
        cleared = [own.output.pattern.dims for own in instructions if isinstance(own, IndexedSum) and not own.in_place]
        return [prod(own.shape) for own in instructions], cleared, backend.program.arena_size

    assert work(1000) == work(100000)


def test_a_table_from_a_file(tmp_path):
    (tmp_path / "vectors").write_text("[ 1 2\n 3 4\n 5 6 ]")
    component = single_component(f"type=EmbeddingComponent input-dim=4 matrix={tmp_path}/vectors")
    assert (component.table.tolist(), component.output_dim) == ([[1, 2], [3, 4], [5, 6]], 8)
    with pytest.raises(NnetError, match=r"num-symbols=2, but the matrix in .* gives 3"):
        single_component(f"type=EmbeddingComponent num-symbols=2 matrix={tmp_path}/vectors")

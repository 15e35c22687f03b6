"""Random models, examples and features, and the measures by which results are compared."""

import numpy as np

from nnet.cli.main import run
from nnet.components.normalization import BatchNormComponent
from nnet.data.examples import EXAMPLE, Example, ExampleIo, SparseMatrix
from nnet.io.codecs import MATRIX
from nnet.io.tables import TableWriter, read_table
from nnet.model.config import build_network
from nnet.model.context import simple_context
from nnet.model.files import read_model


def network_of(config, seed=0, statistics=False):
    """With `statistics`, batch norm gets random ones, as test mode needs."""
    network = build_network(config.splitlines(), seed)
    random = np.random.default_rng(seed)
    for component in network.components.values():
        if statistics and isinstance(component, BatchNormComponent):
            component.count = 100.0
            component.stats_mean = random.normal(0, 0.3, component.block_dim).astype(np.float32)
            component.stats_var = random.uniform(0.5, 2, component.block_dim).astype(np.float32)
    return network


def random_example(network, random, sequences=4, frames=range(8), context=None, ragged=False, labels=1):
    """A minibatch with targets for every output. `labels` is how many each row has, or 0 for dense targets."""
    left, right = context or (margin + 2 for margin in simple_context(network))
    io = []
    for name in network.input_names + network.output_names:
        indexes = []
        for n in range(sequences):
            own = frames[: len(frames) - n % 3] if ragged else frames
            times = {"input": range(own[0] - left, own[-1] + right + 1), "ivector": [0]}.get(name, own)
            indexes += [(n, t, 0) for t in times]
        rows, dim = len(indexes), network.dim(name)
        if name in network.input_names or network.nodes[name].objective == "quadratic":
            features = random.standard_normal((rows, dim), np.float32)
        elif labels:
            chosen = np.sort(random.random((rows, dim)).argsort()[:, :labels]).astype(np.int32).ravel()
            weights = random.uniform(0.5, 1, len(chosen)).astype(np.float32)
            features = SparseMatrix(dim, np.arange(rows + 1) * min(labels, dim), chosen, weights)
        else:
            features = random.random((rows, dim), np.float32) / dim
        io.append(ExampleIo(name, np.array(indexes, np.int32), features))
    return Example(io)


def write_table(path, values, codec=MATRIX):
    """Returns the table's specifier."""
    with TableWriter(f"ark:{path}", codec) as writer:
        for number, value in enumerate(values):
            writer.write(f"key{number:03}", value)
    return f"ark:{path}"


def write_examples(path, examples):
    return write_table(path, examples, EXAMPLE)


def read_matrices(path):
    return dict(read_table(f"ark:{path}", MATRIX))


def parameters_of(network):
    """All of them as one vector, from a network or a model file."""
    network = network if hasattr(network, "components") else read_model(str(network)).network
    arrays = [array.ravel() for component in network.components.values() for array in component.parameters().values()]
    return np.concatenate(arrays, dtype=np.float64)


def relative_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def succeed(*arguments):
    """Run one of our programs in this process."""
    assert run([str(argument) for argument in arguments]) == 0

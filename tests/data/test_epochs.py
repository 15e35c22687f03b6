"""Each epoch has every example once, in an order that depends only on the seed and the epoch."""

import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from nnet.data.aligned_epochs import AlignedEpochs, Cutting
from nnet.data.editing import shift_times
from nnet.data.epochs import Batching
from nnet.data.examples import CHAIN_EXAMPLE, EXAMPLE, Example, ExampleIo
from nnet.data.indexes import time_indexes
from nnet.data.merging import SizeRule
from nnet.data.store import ExampleStore
from nnet.data.stored_epochs import StoredEpochs
from nnet.errors import NnetError
from nnet.io.codecs import INTEGER_VECTOR
from nnet.io.tables import TableWriter
from tests.chain_data import random_chain_example
from tests.random_data import write_table


def numbered(count, columns=2):
    """Each example's values are its number, and its target is 1."""
    for number in range(count):
        rows = 2 + number % 3
        features = ExampleIo("input", time_indexes(0, rows), np.full((rows, columns), number, np.float32))
        yield Example([features, ExampleIo("output", time_indexes(0, 1), np.ones((1, 1), np.float32))])


def epochs_of(tmp_path, *tables, codec=EXAMPLE, size="4"):
    store = ExampleStore(tables, codec, str(tmp_path))
    return closing(StoredEpochs("egs", store, SizeRule(size), ["output"], shuffle=True, shifts=True))


def counted(minibatches):
    parts = [(own.example.io[0], own.example.io[1].features.ravel()) for own in minibatches]
    return [int(own) for part, weights in parts for own in part.features[part.indexes[:, 1] == 0, 0][weights > 0]]


@pytest.mark.parametrize("seed", range(20))
def test_batching_drops_nothing_and_has_one_size_for_each_structure(seed):
    random = np.random.default_rng(seed)
    structures = np.unique(random.integers(4, size=random.integers(1, 200)), return_inverse=True)[1]
    largest = random.integers(1, 20, structures.max() + 1)
    batching = Batching(structures, largest, shuffle=seed % 4 > 0, pads=True)
    groups = list(batching.groups(seed, 3))
    assert len(groups) == len(batching) == np.ceil(np.bincount(structures) / largest).sum()
    assert sorted(np.concatenate([numbers[:count] for numbers, count in groups])) == list(range(len(structures)))
    shapes = {(*set(structures[numbers]), len(numbers)) for numbers, _ in groups}
    assert len(shapes) == len(largest)
    assert all(size <= largest[structure] for structure, size in shapes)


@pytest.mark.parametrize("form", ["ark:{}/a", "scp:{}/s", "ark,bg:cat {}/a |", "ark:{}/text"])
def test_every_form_of_table_gives_the_same_epochs(tmp_path, form):
    for wspecifier in (f"ark,scp:{tmp_path}/a,{tmp_path}/s", f"ark,t:{tmp_path}/text"):
        with TableWriter(wspecifier, EXAMPLE) as writer:
            for number, example in enumerate(numbered(50)):
                writer.write(f"key{number}", example)
    with epochs_of(tmp_path, form.format(tmp_path)) as epochs, epochs_of(tmp_path, f"ark:{tmp_path}/a") as plain:
        order = counted(epochs.minibatches(1, 2))
        assert sorted(order) == list(range(50))
        assert (order, epochs.digest) == (counted(plain.minibatches(1, 2)), plain.digest)
        assert order not in (counted(epochs.minibatches(1, 3)), counted(epochs.minibatches(2, 2)))
        rest = counted(epochs.minibatches(1, 2, range(5, len(epochs))))
        assert rest == order[-len(rest) :] != order


@pytest.mark.parametrize("form", ["ark:{}", "ark:cat {} |"])
def test_examples_do_not_stay_in_memory(tmp_path, form):
    write_table(tmp_path / "egs", numbered(1000, 1000), EXAMPLE)
    tracemalloc.start()
    try:
        with epochs_of(tmp_path, form.format(tmp_path / "egs")) as epochs:
            assert sum(1 for _ in epochs.minibatches(0, 0)) == len(epochs)
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "egs").stat().st_size / 8
    finally:
        tracemalloc.stop()


def test_many_files_and_one_that_changes(tmp_path):
    tables = [write_table(tmp_path / str(number), [own], EXAMPLE) for number, own in enumerate(numbered(150))]
    with epochs_of(tmp_path, *tables) as epochs:
        assert sorted(counted(epochs.minibatches(0, 0))) == list(range(150))
        (tmp_path / "7").write_bytes((tmp_path / "10").read_bytes())
        with pytest.raises(NnetError, match="7 has changed since the run began"):
            list(epochs.minibatches(0, 1))


def test_three_epochs_give_a_chain_example_each_frame_shift(tmp_path):
    example = random_chain_example(np.random.default_rng(0), "constrained")

    def inner_frames(own):
        return own.io[0].features[(own.io[0].indexes[:, 1] >= -2) & (own.io[0].indexes[:, 1] <= 17)].tobytes()

    table = write_table(tmp_path / "egs", [example], CHAIN_EXAMPLE)
    with epochs_of(tmp_path, table, codec=CHAIN_EXAMPLE) as epochs:
        ours = [own.example for epoch in range(3) for own in epochs.minibatches(0, epoch)]
    assert list(map(inner_frames, ours)) == [inner_frames(shift_times(example, shift)) for shift in (-1, 0, 1)]
    assert all((own.io[0].indexes == example.io[0].indexes).all() for own in ours)


@pytest.mark.parametrize("step", [1, 3])
def test_alignments_give_each_label_once_with_its_frames(tmp_path, step):
    lengths, seen = [1, 7, 12, 40], []
    frames = [np.arange(length, dtype=np.float32)[:, None] + 100 * number for number, length in enumerate(lengths)]
    features = write_table(tmp_path / "feats", [*frames, frames[0]])  # The last has no alignment.
    labels = [own[::step, 0].astype(np.int32) for own in frames]
    alignments = write_table(tmp_path / "ali", labels, INTEGER_VECTOR)
    ivectors = write_table(tmp_path / "ivectors", [own[::10] for own in frames])
    cutting = Cutting(4, step, 2, 1, {"input": 1, "ivector": 1, "output": 400}, ivectors, 10)
    with closing(AlignedEpochs([features], alignments, cutting, SizeRule("3"), True, str(tmp_path))) as epochs:
        for example, _ in epochs.minibatches(0, 0):
            inputs, ivector, output = example.io
            values = dict(zip(map(tuple, inputs.indexes), inputs.features[:, 0], strict=True))
            for (n, t, x), label, weight in zip(
                output.indexes, output.features.indices, output.features.values, strict=True
            ):
                if weight:
                    utterance, frame = divmod(label, 100)
                    expected = frames[utterance].take(frame + np.arange(-2, 2), mode="clip")
                    assert [values[n, t + offset, x] for offset in range(-2, 2)] == list(expected)
                    assert ivector.features[n, 0] // 100 == utterance
                    seen.append(label)
    assert sorted(seen) == list(np.concatenate(labels))


@pytest.mark.parametrize("period", [1, 20])
def test_a_wrong_ivector_period_is_refused(tmp_path, period):
    frames = np.zeros((200, 1), np.float32)
    features, ivectors = write_table(tmp_path / "feats", [frames]), write_table(tmp_path / "ivectors", [frames[::10]])
    alignments = write_table(tmp_path / "ali", [np.zeros(200, np.int32)], INTEGER_VECTOR)
    cutting = Cutting(4, 1, 0, 0, {"input": 1, "ivector": 1, "output": 2}, ivectors, period)
    with pytest.raises(NnetError, match=f"'key000': it has 200 frames, but its 20 i-vectors cover {20 * period} "):
        AlignedEpochs([features], alignments, cutting, SizeRule("3"), True, str(tmp_path))

import io
from contextlib import suppress

import numpy as np
import pytest

from nnet.data.examples import EXAMPLE, Example, ExampleIo, SparseMatrix
from nnet.data.indexes import encode_indexes, read_binary_indexes
from nnet.data.records import record_codec, unpack
from nnet.errors import NnetError
from nnet.io.compressed import compress
from nnet.io.posteriors import starts_of
from nnet.io.tables import read_table
from nnet.io.tokens import Reader
from tests.io.tables import FIXTURES, damaged_copies, write_table


def random_indexes(generator, rows):
    """Steps on both sides of what fits in a byte, and values that look like the escape byte."""
    steps = generator.choice([0, 1, 1, 1, -1, 124, 125, -124, -125, 127], rows)
    n, x = (np.repeat(generator.choice([0, 0, 127, 0x7F7F], rows), 5)[:rows] for _ in range(2))
    return np.column_stack([n, np.cumsum(steps), x]).astype(np.int32)


def random_examples(seed, count):
    """A few structures, each stored in many ways."""
    generator = np.random.default_rng(seed)
    structures = [random_indexes(generator, rows) for rows in (1, 9, 9, 40)]
    for number in range(count):
        indexes = structures[generator.integers(len(structures))]
        dense = generator.normal(size=(len(indexes), generator.integers(2, 4))).astype(np.float32)
        token = [None, "CM", "CM2", "CM3"][generator.integers(4)]
        starts = starts_of(generator.integers(0, generator.choice([2, 9]), len(indexes)))
        labels = generator.integers(90, size=starts[-1], dtype=np.int32)
        sparse = SparseMatrix(90, starts, labels, generator.random(starts[-1], np.float32)).canonical()
        features = compress(dense, token) if token else dense
        yield f"eg{number}", Example([ExampleIo("output%", indexes, sparse), ExampleIo("input", indexes, features)])


def contents(example):
    return [(part.name, part.indexes.tolist(), part.dense().tolist()) for part in example.io]


@pytest.mark.parametrize("codec", [EXAMPLE, record_codec()], ids=["parsed", "packed"])
@pytest.mark.parametrize("name", ["egs", "merged"])
@pytest.mark.parametrize(("source", "target"), [("ark", "ark"), ("ark", "txt"), ("txt", "txt")])
def test_kaldis_bytes(codec, name, source, target, tmp_path):
    entries = read_table(f"ark:{FIXTURES}/{name}.{source}", codec)
    write_table(f"ark{',t' * (target == 'txt')}:{tmp_path}/ours", codec, entries)
    assert (tmp_path / "ours").read_bytes() == (FIXTURES / f"{name}.{target}").read_bytes()


@pytest.mark.parametrize("seed", range(10))
def test_index_vectors_round_trip(seed):
    indexes = random_indexes(np.random.default_rng(seed), 1 + 7 * seed)
    reader = Reader(io.BytesIO(encode_indexes(indexes) * 2 + b"\x7f" * 20), binary=True)
    for _ in range(2):
        assert np.array_equal(read_binary_indexes(reader, len(indexes)), indexes)
    assert reader.peek(99) == b"\x7f" * 20


def test_random_examples_round_trip_parsed_and_packed(tmp_path):
    examples = dict(random_examples(0, 300))
    write_table(f"ark:{tmp_path}/egs", EXAMPLE, examples.items())
    expected = [contents(example) for example in examples.values()]
    assert [contents(example) for _, example in read_table(f"ark:{tmp_path}/egs", EXAMPLE)] == expected
    records = [record for _, record in read_table(f"ark:{tmp_path}/egs", record_codec())]
    assert [contents(unpack(record)) for record in records] == expected
    assert len({layout for layout, _ in records}) <= 4 * 2 * 4


@pytest.mark.parametrize("form", ["ark", "ark,t"])
def test_kaldi_copies_random_examples_to_our_bytes(form, kaldi, tmp_path):
    write_table(f"ark:{tmp_path}/egs", EXAMPLE, random_examples(1, 50))
    write_table(f"{form}:{tmp_path}/ours", EXAMPLE, random_examples(1, 50))
    assert kaldi("nnet3-copy-egs", f"ark:{tmp_path}/egs", f"{form}:-").stdout == (tmp_path / "ours").read_bytes()


@pytest.mark.parametrize("label", [-1, 5])
@pytest.mark.parametrize("form", ["ark", "ark,t"])
def test_labels_outside_the_range_are_refused(label, form, tmp_path):
    labels = SparseMatrix(5, np.array([0, 1]), np.array([label], np.int32), np.ones(1, np.float32))
    example = Example([ExampleIo("output", np.zeros((1, 3), np.int32), labels)])
    write_table(f"{form}:{tmp_path}/egs", EXAMPLE, [("bad", example)])
    with pytest.raises(NnetError, match=f"key 'bad': 'output': .*label {label} is outside the range 0 to 4"):
        list(read_table(f"ark:{tmp_path}/egs", EXAMPLE))


@pytest.mark.parametrize("name", ["egs.ark", "merged.ark", "merged.txt"])
def test_damage_gives_a_clean_error_or_the_same_result_parsed_and_packed(name, tmp_path):
    def outcome(codec, convert):
        with suppress(NnetError):
            return repr([(key, contents(convert(value))) for key, value in read_table(f"ark:{tmp_path}/bad", codec)])

    for data in damaged_copies((FIXTURES / name).read_bytes(), np.random.default_rng(0), 100):
        (tmp_path / "bad").write_bytes(data)
        assert outcome(EXAMPLE, lambda example: example) == outcome(record_codec(), unpack)

import numpy as np
import pytest

from nnet.errors import NnetError
from nnet.io.codecs import MATRIX, STORED_MATRIX
from nnet.io.compressed import compress
from nnet.io.tables import read_table
from tests.io.tables import FIXTURES, write_table


def assert_same_as_kaldi(token, original, compressed, dense, scratch):
    entries = [(key, compress(matrix, token)) for key, matrix in read_table(f"ark:{original}", MATRIX)]
    write_table(f"ark:{scratch}", STORED_MATRIX, entries)
    assert scratch.read_bytes() == compressed.read_bytes()
    write_table(f"ark:{scratch}", MATRIX, read_table(f"ark:{compressed}", MATRIX))
    assert scratch.read_bytes() == dense.read_bytes()


@pytest.mark.parametrize("token", ["CM", "CM2", "CM3"])
def test_fixtures(token, tmp_path):
    files = (FIXTURES / f"{name}.ark" for name in ("matrices", token, f"{token}-dense"))
    assert_same_as_kaldi(token, *files, tmp_path / "ours")


@pytest.mark.parametrize(("token", "method"), [(None, 1), ("CM", 2), ("CM2", 3), ("CM3", 5)])
def test_random_matrices_match_kaldi_bit_for_bit(token, method, kaldi, tmp_path):
    generator = np.random.default_rng(method)
    matrices = [np.zeros((9, 2)), np.full((20, 3), -7.5), generator.integers(0, 2, (30, 9))]
    for rows in [*range(1, 12), 29, 200, 700] * 3:
        scales = 10 ** generator.uniform(-3, 3, generator.integers(1, 30))
        matrices.append(generator.normal(generator.choice([0, 5, 1e4]), scales, (rows, len(scales))))
    files = [tmp_path / name for name in ("original", "compressed", "dense")]
    write_table(f"ark:{files[0]}", MATRIX, ((f"m{number}", matrix) for number, matrix in enumerate(matrices)))
    kaldi("copy-feats", "--compress=true", f"--compression-method={method}", f"ark:{files[0]}", f"ark:{files[1]}")
    kaldi("copy-feats", f"ark:{files[1]}", f"ark:{files[2]}")
    assert_same_as_kaldi(token, *files, tmp_path / "ours")


@pytest.mark.parametrize("token", ["CM", "CM2", "CM3"])
def test_taking_rows_loses_nothing(token):
    generator = np.random.default_rng(0)
    matrix = compress(generator.normal(size=(30, 5)).astype(np.float32), token)
    rows = generator.integers(30, size=(3, 9))
    taken = matrix.take_rows(rows)
    assert np.array_equal([taken.matrix(number).dense() for number in range(len(rows))], matrix.dense()[rows])


def test_nan_is_refused():
    with pytest.raises(NnetError, match="NaN"):
        compress(np.array([[1, np.nan]], np.float32))

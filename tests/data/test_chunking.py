from collections import defaultdict

import numpy as np
import pytest

from nnet.data.chunking import Splitter
from nnet.data.examples import EXAMPLE
from nnet.data.shuffling import seeded
from nnet.io.codecs import MATRIX
from nnet.io.tables import read_table
from tests.io.tables import write_table

SETTINGS = [([1], 0, 1), ([8], 0, 1), ([8], 3, 1), ([10, 6, 13], 0, 1), ([12, 7], 4, 1), ([9, 5], 0, 3)]


def placement(splitter, length):
    firsts, sizes = splitter.chunks(length)
    return list(zip(firsts.tolist(), sizes, strict=True))


@pytest.mark.parametrize(("sizes", "overlap", "subsampling"), SETTINGS)
def test_chunks_are_ordered_aligned_and_inside(sizes, overlap, subsampling):
    splitter = Splitter(sizes, overlap, subsampling, seeded(0))
    for length in range(120):
        chunks = placement(splitter, length)
        assert bool(chunks) == (length >= -(-min(sizes) // subsampling) * subsampling)
        assert chunks == sorted(chunks)
        for first, frames in chunks:
            assert first % subsampling == frames % subsampling == 0 <= first
            assert first + frames < length + subsampling


@pytest.mark.parametrize(("sizes", "overlap", "subsampling"), SETTINGS)
def test_every_placement_of_kaldis_is_one_of_ours(sizes, overlap, subsampling, kaldi, tmp_path):
    lengths = {f"u{length}": length for length in range(13, 60)}
    write_table(f"ark:{tmp_path}/feats", MATRIX, ((key, np.zeros((rows, 1))) for key, rows in lengths.items()))
    posteriors = "".join(f"{key} {'[ ] ' * -(-rows // subsampling)}\n" for key, rows in lengths.items())
    flags = f"--num-frames={','.join(map(str, sizes))} --num-frames-overlap={overlap} --num-pdfs=1".split()
    tables = f"ark:{tmp_path}/feats", "ark:-", f"ark:{tmp_path}/egs"
    kaldi("nnet3-get-egs", *flags, f"--frame-subsampling-factor={subsampling}", *tables, stdin=posteriors)
    placements = defaultdict(list)
    for key, example in read_table(f"ark:{tmp_path}/egs", EXAMPLE):
        utterance, first = key.split("-")
        placements[utterance].append((int(first), len(example.io[0].indexes)))
    splitter = Splitter(sizes, overlap, subsampling, seeded(0))
    for key, length in lengths.items():
        assert any(placement(splitter, length) == placements[key] for _ in range(5000)), key

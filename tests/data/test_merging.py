import numpy as np
import pytest

from nnet.data.merging import Merger, SizeRule
from nnet.data.records import pack
from nnet.errors import NnetError
from tests.data.test_examples import random_examples


def test_size_rules():
    rule = SizeRule("128=64:128,256/256=2,32:64")
    assert [rule.largest(rows) for rows in (1, 192, 193)] == [256, 256, 64]
    assert [rule.largest(300, available) for available in (1, 2, 31, 40, 99)] == [0, 2, 2, 40, 64]


@pytest.mark.parametrize("text", ["", "0", "8:4", "a", "1,", "64/32", "8=1/8=2", "8=1/2", "-1", "1:2:3"])
def test_bad_size_rules(text):
    with pytest.raises(NnetError, match="--minibatch-size"):
        SizeRule(text)


def test_merging_keeps_every_row_however_it_was_stored():
    examples = dict(random_examples(2, 100))
    minibatches = Merger(SizeRule("1:5")).minibatches((key, pack(example)) for key, example in examples.items())

    def rows(some):
        parts = (part for example in some for part in example.io)
        return sorted(
            (part.name, *row) for part in parts for row in np.hstack([part.indexes[:, 1:], part.dense()]).tolist()
        )

    assert rows(minibatch for _, minibatch in minibatches) == rows(examples.values())

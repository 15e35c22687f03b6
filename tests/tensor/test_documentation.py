"""The public names, and the page that describes them."""

import doctest

import nnet
from tests.conftest import ROOT

PAGE = ROOT / "docs" / "tensors.md"


def test_the_examples_run():
    failed, attempted = doctest.testfile(str(PAGE), module_relative=False, encoding="utf-8")
    assert failed == 0 < attempted


def test_every_public_name_exists_and_is_described():
    for name in nnet.__all__:
        assert getattr(nnet, name).__name__ == name
        assert name in dir(nnet) and name in PAGE.read_text("utf-8")
    assert not hasattr(nnet, "np")

from pathlib import Path

import numpy as np
import pytest

from nnet.data.examples import EXAMPLE
from nnet.data.images import ImageOptions, ImageSource
from nnet.io.tables import read_table
from tests.cli.outcomes import the_error
from tests.data.image_lists import labels_of, pictures_of, write_images
from tests.random_data import succeed


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_images(tmp_path)[0]


def entries_of(flags):
    succeed("get-image-egs", *flags.split(), "list", "ark:egs")
    return dict(read_table("ark:egs", EXAMPLE))


def test_keys_are_line_numbers_and_options_reach_the_pixels(images):
    entries = entries_of("--bgr --mean=1,2,3 --scale=0.5 --crop-size=2 --train=false --num-classes=12")
    assert list(entries) == [f"image-{line:02}" for line in range(1, 11)]
    np.testing.assert_array_equal(pictures_of(entries.values()), (images[:, 1:3, 2:4, ::-1] - [1, 2, 3]) / 2)
    assert entries["image-01"].io[1].features.shape == (1, 12)


def test_the_pipe_gives_the_epochs_of_the_source():
    entries = entries_of(
        "--shuffle --mirror --crop-size=3 --rand-skip=4 --srand=5 --num-epochs=2 --rank=1 --num-ranks=2"
    )
    source = ImageSource("list", ImageOptions(shuffle=True, mirror=True, crop_size=3, rand_skip=4))
    expected = [example for epoch in range(2) for example in source.minibatches(epoch, 5, 2, 1, 2)]
    assert list(entries) == [f"image-{label + 1:02}-{at // 5}" for at, label in enumerate(labels_of(expected))]
    np.testing.assert_array_equal(pictures_of(entries.values()), pictures_of(expected))


def test_kaldi_merges_them_into_the_minibatches_of_the_source(kaldi, nnet):
    egs = nnet("get-image-egs", "--color=false", "-", "ark:-", stdin=Path("list").read_bytes()).stdout
    kaldi("nnet3-merge-egs", "--minibatch-size=5", "ark:-", "ark:merged", stdin=egs)
    ours = ImageSource("list", ImageOptions(color=False)).minibatches(0, 0, 5)
    for example, (_, theirs) in zip(ours, read_table("ark:merged", EXAMPLE), strict=True):
        for own, expected in zip(example.io, theirs.io, strict=True):
            assert own.name == expected.name
            np.testing.assert_array_equal(own.indexes, expected.indexes)
            np.testing.assert_array_equal(own.dense(), expected.dense())


def test_minibatches_cross_the_end_of_the_list():
    entries_of("--num-epochs=2")
    succeed("merge-egs", "--minibatch-size=4", "ark:egs", "ark:merged")
    assert labels_of([list(read_table("ark:merged", EXAMPLE))[2][1]]) == [8, 9, 0, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gone.png 1", "there is no image file 'gone.png'"),
        (". 1", "there is no image file '.'"),
        ("a\0b 1", r"there is no image file 'a\x00b'"),
        ("list 1", "cannot decode 'list': it is not an image"),
        ("short.png 1", "cannot decode 'short.png'"),
        ("short.png", "expected 'path label'"),
        ("my image 1.png", "the label '1.png' is not an integer"),
        ("my image 1.png cat", "the label 'cat' is not an integer"),
        ("my image 1.png -1", "the label '-1' is not an integer"),
        ("my image 1.png 1.5", "the label '1.5' is not an integer"),
        ("my image 1.png 99999999999", "is not an integer from 0 to 9"),
        ("my image 1.png 10", "the label 10 is outside the range 0 to 9"),
    ],
)
def test_a_bad_line_is_named_and_the_output_is_untouched(capfd, line, cause):
    Path("short.png").write_bytes(Path("my image 0.png").read_bytes()[:80])
    Path("list").write_text(f"my image 0.png 0\n\n{line}\n")
    Path("egs").write_text("old")
    error = the_error(capfd, "get-image-egs", "--num-classes=10", "list", "ark:egs")
    assert "list: line 3: " in error and cause in error
    assert Path("egs").read_text() == "old"


@pytest.mark.parametrize("text", ["", "\n \r\n"])
def test_an_empty_list(capfd, text):
    Path("list").write_text(text)
    error = the_error(capfd, "get-image-egs", "list", "ark:egs")
    assert "list: line 1: " in error and "the list is empty" in error


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--new-height=3", "both --new-height and --new-width"),
        ("--crop-size=5", "is 6 wide and 4 high, too small for --crop-size=5"),
        ("--rand-skip=11", "--rand-skip=11 exceeds its 10 images"),
        ("--mean=1,2", "--mean has 2 values"),
        ("--mean=1,2,3 --color=false", "--mean has 3 values"),
        ("--mean=x", "--mean=x is neither"),
        ("--mean=nan", "--mean=nan is neither"),
        ("--mean=1 --mean-image=small/mean.png", "either --mean or --mean-image"),
        ("--mean-image=gone.png", "--mean-image: cannot read 'gone.png'"),
        ("--mean-image=small/mean.png", "but --mean-image is 2 wide and 3 high"),
        ("--scale=1e38", "--scale"),
        ("--rank=2 --num-ranks=2", "rank 2 is not between 0 and 1"),
        ("--rank=10 --num-ranks=11", "leave none for --rank=10"),
    ],
)
def test_bad_options(capfd, flags, cause):
    Path("small").mkdir()
    write_images(Path("small"), 1, (3, 2))
    Path("small/my image 0.png").rename("small/mean.png")
    assert cause in the_error(capfd, "get-image-egs", *flags.split(), "list", "ark:egs")
    assert not Path("egs").exists()

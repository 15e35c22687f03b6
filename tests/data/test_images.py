import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nnet.data.image_files import Decoder, read_image_list
from nnet.data.images import ImageOptions, ImageSource
from nnet.errors import NnetError
from tests.data.image_lists import labels_of, pictures_of, write_images

RANDOM = ImageOptions(shuffle=True, crop_size=3, mirror=True, rand_skip=5)


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_images(tmp_path)[0]


def epoch_of(epoch=0, seed=0, size=4, **options):
    return list(ImageSource("list", ImageOptions(**options)).minibatches(epoch, seed, size))


def test_a_column_is_a_frame_and_the_label_is_at_time_zero(images):
    source = ImageSource("list", ImageOptions())
    assert (len(source), source.width, source.input_dim, source.num_classes) == (10, 6, 12, 10)
    inputs, outputs = next(source.minibatches(0, 0, 2)).io
    assert (inputs.name, outputs.name) == ("input", "output")
    assert inputs.indexes.tolist() == [[n, t, 0] for n in range(2) for t in range(6)]
    assert outputs.indexes.tolist() == [[0, 0, 0], [1, 0, 0]]
    row, column, channel = 2, 5, 1
    assert inputs.features[6 + column, row * 3 + channel] == images[1, row, column, channel]
    np.testing.assert_array_equal(outputs.dense(), np.eye(2, 10))


def test_by_default_every_epoch_is_the_list_unchanged(images):
    examples = epoch_of(epoch=3, seed=7)
    assert [len(labels_of([example])) for example in examples] == [4, 4, 2]
    assert labels_of(examples) == list(range(10))
    np.testing.assert_array_equal(pictures_of(examples), images)


@pytest.mark.parametrize("path", ["a.png", "a b  c 1", "a,b;c.png", "été $(x) |", "-"])
@pytest.mark.parametrize("separator", [" ", ",", ";", "\t", "  ", ", "])
def test_the_label_follows_the_last_separator(path, separator):
    Path(path).touch()
    Path("list").write_text(f"\ufeff\r\n{path}{separator}12 \r\n\r\n", "utf-8")
    assert read_image_list("list") == [(2, path, 12)]


def test_the_root_folder_starts_relative_paths(tmp_path):
    Path("root").mkdir()
    Path("root/a.png").touch()
    Path("list").write_text(f"a.png 0\n{tmp_path}/list 1\n")
    assert [image.path for image in read_image_list("list", "root")] == ["root/a.png", f"{tmp_path}/list"]


def test_resizing_takes_the_nearest_pixel(images):
    resized = pictures_of(epoch_of(new_height=8, new_width=2))
    np.testing.assert_array_equal(resized, images.repeat(2, axis=1)[:, :, [1, 4]])


def test_grey_is_a_truncated_weighted_sum(images):
    exact = images @ [0.3, 0.59, 0.11]
    np.testing.assert_array_equal(pictures_of(epoch_of(color=False), 1)[..., 0], np.floor(exact + 1e-9))


@pytest.mark.parametrize("color", [False, True])
@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "I;16"])
@pytest.mark.filterwarnings("error")
def test_every_grey_level_survives_any_mode(mode, color):
    levels = np.arange(256, dtype=np.uint8).reshape(8, 32)
    image = Image.fromarray(levels * np.uint16(257)) if mode == "I;16" else Image.fromarray(levels).convert(mode)
    image.save("grey.png", **({"transparency": bytes(range(256))} if mode == "P" else {}))
    pixels = Decoder(None, color, bgr=False).pixels("grey.png")
    np.testing.assert_array_equal(pixels, np.stack([levels.T] * (3 if color else 1), axis=2))


@pytest.mark.parametrize("ending", ["jpg", "bmp", "gif", "tiff"])
def test_other_formats(ending):
    Image.new("RGB", (5, 3), (200, 100, 50)).save(f"flat.{ending}")
    pixels = Decoder(None, color=True, bgr=False).pixels(f"flat.{ending}")
    np.testing.assert_allclose(pixels, np.broadcast_to([200, 100, 50], (5, 3, 3)), atol=2)


@pytest.mark.parametrize("mean", [(), (100,), (10, 20, 30.5)])
@pytest.mark.parametrize("bgr", [False, True])
def test_the_mean_is_subtracted_before_scaling_in_the_order_of_the_output(images, mean, bgr):
    expected = ((images[..., ::-1] if bgr else images) - np.array(mean or 0, float)) * 0.25
    np.testing.assert_array_equal(pictures_of(epoch_of(mean=mean, scale=0.25, bgr=bgr)), expected)


def test_the_mean_image_is_resized_cropped_and_mirrored_with_each_image():
    options = {"new_height": 8, "new_width": 9, "crop_size": 5, "mirror": True, "mean_image": "my image 3.png"}
    for seed in range(5):
        assert [not picture.any() for picture in pictures_of(epoch_of(seed=seed, **options))] == [
            number == 3 for number in range(10)
        ]


def test_crops_are_centred_outside_training(images):
    np.testing.assert_array_equal(pictures_of(epoch_of(crop_size=3, train=False)), images[:, 0:3, 1:4])


def test_training_crops_reach_every_position(images):
    places, seen = [(row, column) for row in range(2) for column in range(4)], set()
    for epoch in range(10):
        for image, crop in zip(images, pictures_of(epoch_of(epoch, crop_size=3)), strict=True):
            (place,) = [(y, x) for y, x in places if np.array_equal(image[y : y + 3, x : x + 3], crop)]
            seen.add(place)
    assert seen == set(places)


@pytest.mark.parametrize("train", [False, True])
def test_half_are_mirrored_in_either_phase(images, train):
    pictures = np.array([pictures_of(epoch_of(epoch, mirror=True, train=train)) for epoch in range(20)])
    mirrored, kept = ((pictures == own).all(axis=(2, 3, 4)) for own in (images[:, :, ::-1], images))
    assert (mirrored != kept).all()
    assert 0.4 < mirrored.mean() < 0.6
    assert mirrored.any(axis=0).all() and kept.any(axis=0).all()


def test_validation_leaves_nothing_to_chance(images):
    examples = list(ImageSource("list", RANDOM.for_validation()).minibatches(3, 4, 5))
    np.testing.assert_array_equal(pictures_of(examples), images[:, 0:3, 1:4])


def test_each_epoch_and_seed_has_its_own_order_and_labels_stay_with_their_images(images):
    orders = set()
    for epoch, seed in [(0, 0), (1, 0), (2, 0), (0, 1), (0, -1)]:
        examples = epoch_of(epoch, seed, shuffle=True)
        labels = labels_of(examples)
        assert sorted(labels) == list(range(10))
        np.testing.assert_array_equal(pictures_of(examples), images[labels])
        orders.add(tuple(labels))
    assert len(orders) == 5


def test_the_skip_is_drawn_once_and_the_skipped_come_last():
    starts = set()
    for seed in range(25):
        first, second = (labels_of(epoch_of(epoch, seed, rand_skip=4)) for epoch in range(2))
        assert first == second == [(first[0] + at) % 10 for at in range(10)]
        starts.add(first[0])
    assert starts == {0, 1, 2, 3}


@pytest.mark.parametrize("ranks", [1, 3, 12])
def test_ranks_deal_out_the_same_epoch(ranks):
    source = ImageSource("list", RANDOM)
    whole = list(source.minibatches(2, 5, 10))
    for rank in range(ranks):
        shard = list(source.minibatches(2, 5, 3, rank, ranks))
        assert len(shard) == source.num_minibatches(3, rank, ranks)
        assert labels_of(shard) == labels_of(whole)[rank::ranks]
        if shard:
            np.testing.assert_array_equal(pictures_of(shard), pictures_of(whole)[rank::ranks])


def test_resuming_gives_the_rest_without_reading_what_came_before():
    whole = list(ImageSource("list", RANDOM).minibatches(1, 2, 3))
    source = ImageSource("list", RANDOM)
    for number in labels_of(whole[:2]):
        Path(f"my image {number}.png").unlink()
    rest = list(source.minibatches(1, 2, 3, chosen=range(2, len(whole))))
    assert labels_of(rest) == labels_of(whole[2:])
    np.testing.assert_array_equal(pictures_of(rest), pictures_of(whole[2:]))


@pytest.mark.parametrize(("megabytes", "kept"), [(0, 0), (1, 3), (1024, 10)])
def test_later_epochs_decode_only_what_did_not_fit_in_memory(monkeypatch, megabytes, kept):
    source = ImageSource("list", ImageOptions(new_height=300, new_width=300, mean=(1,), image_cache_mb=megabytes))
    first = pictures_of(source.minibatches(0, 0, 4))
    decoded, pixels = [], Decoder.pixels
    monkeypatch.setattr(Decoder, "pixels", lambda self, path: decoded.append(path) or pixels(self, path))
    np.testing.assert_array_equal(pictures_of(source.minibatches(1, 0, 4)), first)
    assert len(decoded) == 10 - kept


def test_the_next_minibatch_is_read_before_it_is_asked_for(monkeypatch):
    source, reached, pixels = ImageSource("list", ImageOptions()), threading.Event(), Decoder.pixels
    monkeypatch.setattr(Decoder, "pixels", lambda self, path: ("3.png" in path and reached.set()) or pixels(self, path))
    minibatches = source.minibatches(0, 0, 2)
    next(minibatches)
    assert reached.wait(60)
    minibatches.close()


def test_images_of_several_sizes_need_a_crop_or_a_new_size():
    Image.new("RGB", (7, 5)).save("my image 2.png")
    assert pictures_of(epoch_of(crop_size=4)).shape == (10, 4, 4, 3)
    assert pictures_of(epoch_of(new_height=2, new_width=3)).shape == (10, 2, 3, 3)
    with pytest.raises(NnetError, match=r"^list: line 3: .* is 7 wide and 5 high, but .* first image is 6 wide and 4"):
        epoch_of()


def test_damage_to_a_file_is_reported_or_changes_no_pixel(images):
    content, decoder = Path("my image 0.png").read_bytes(), Decoder(None, color=True, bgr=False)
    truncated = [content[:end] for end in range(len(content))]
    flipped = [content[:at] + bytes([content[at] ^ 16]) + content[at + 1 :] for at in range(len(content))]
    for damaged in truncated + flipped:
        Path("damaged.png").write_bytes(damaged)
        try:
            np.testing.assert_array_equal(decoder.pixels("damaged.png").transpose(1, 0, 2), images[0])
        except NnetError as error:
            assert re.fullmatch(r"cannot decode 'damaged.png': .+", str(error))


def test_samples_of_unknown_range_are_refused():
    Image.new("F", (2, 2), 0.5).save("real.tiff")
    with pytest.raises(NnetError, match="32 bits"):
        Decoder(None, color=True, bgr=False).pixels("real.tiff")


def test_a_file_that_vanishes_is_named():
    source = ImageSource("list", ImageOptions())
    Path("my image 6.png").unlink()
    with pytest.raises(NnetError, match=r"^list: line 7: cannot read .*my image 6.png': No such file"):
        list(source.minibatches(0, 0, 4))


def test_without_pillow_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(NnetError, match=r"needs Pillow .*\[images\]"):
        epoch_of()

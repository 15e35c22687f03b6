"""A list of labelled images as a source of examples.

An image's `input` has a row for each of its columns, at t = 0, 1, 2 and so on, and feature `row * channels + channel`.
Its `output` is one label at t = 0.
"""

from collections.abc import Generator, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nnet.data.examples import Example, ExampleIo, SparseMatrix
from nnet.data.image_files import Decoder, Pixels, read_image_list
from nnet.data.indexes import Indexes
from nnet.errors import NnetError, located
from nnet.io.background import in_background
from nnet.io.files import input_name

_ORDER, _SKIP, _TRANSFORM = range(3)  # independent streams of random numbers
_IMAGES_AT_ONCE = 32
_BYTES_OF_BOOKKEEPING = 200  # for each image in memory


class ImageOptions(NamedTuple):
    """Each is the flag of `nnet-get-image-egs` with the same name."""

    root_folder: str = ""
    new_height: int = 0
    new_width: int = 0
    color: bool = True
    bgr: bool = False
    crop_size: int = 0
    mirror: bool = False
    mean: tuple[float, ...] = ()
    mean_image: str = ""
    scale: float = 1.0
    rand_skip: int = 0
    image_cache_mb: int = 1024
    shuffle: bool = False
    train: bool = True

    def for_validation(self) -> Self:
        """The same, with nothing left to chance."""
        return self._replace(train=False, mirror=False, shuffle=False, rand_skip=0)

    def check(self) -> None:
        if bool(self.new_height) != bool(self.new_width):
            raise NnetError("give both --new-height and --new-width, or neither")
        if self.mean and self.mean_image:
            raise NnetError("give either --mean or --mean-image")
        if len(self.mean) not in (0, 1, 3 if self.color else 1):
            needed = "1 or 3" if self.color else "1 with --color=false"
            raise NnetError(f"--mean has {len(self.mean)} values, but needs {needed}")


class ImageSource:
    """What an epoch holds depends only on the arguments that ask for it. Its ranks share out each image exactly once.

    With `num_classes` 0, the targets are just wide enough for the largest label.
    """

    def __init__(self, rxfilename: str, options: ImageOptions, num_classes: int = 0) -> None:
        options.check()
        self._name, self._options = input_name(rxfilename), options
        size = (options.new_width, options.new_height) if options.new_width else None
        self._decoder = Decoder(size, options.color, options.bgr)
        self.images = read_image_list(rxfilename, options.root_folder, num_classes)
        if options.rand_skip > len(self):
            raise NnetError(f"{self._name}: --rand-skip={options.rand_skip} exceeds its {len(self)} images")
        self._labels = np.array([image.label for image in self.images], np.int32)
        self.num_classes = num_classes or int(self._labels.max()) + 1
        with located("--mean-image"):
            self._mean_image = self._decoder.pixels(options.mean_image) if options.mean_image else None
        self._cache: dict[int, Pixels] = {}
        self._cache_room = options.image_cache_mb * 10**6
        self._first_shape: tuple[int, ...] | None = None
        self._first_shape = width, height, channels = self._pixels(0).shape
        self.width, self.input_dim = options.crop_size or width, (options.crop_size or height) * channels

    def __len__(self) -> int:
        return len(self.images)

    def num_minibatches(self, size: int, rank: int = 0, ranks: int = 1) -> int:
        return -(-len(range(rank, len(self), ranks)) // size)

    def minibatches(
        self, epoch: int, seed: int, size: int, rank: int = 0, ranks: int = 1, chosen: Sequence[int] | None = None
    ) -> Generator[Example, None, None]:
        """Those with the `chosen` numbers, or all, read ahead in a thread. The last may be smaller."""
        batches = self._batches(epoch, seed, size, rank, ranks, chosen)
        return in_background(self._example(numbers, inputs) for numbers, inputs in batches)

    def examples(
        self, epoch: int, seed: int, rank: int = 0, ranks: int = 1
    ) -> Generator[tuple[int, Example], None, None]:
        """The same images one by one, each with its line in the list."""
        for numbers, inputs in in_background(self._batches(epoch, seed, _IMAGES_AT_ONCE, rank, ranks, None)):
            for at, number in enumerate(numbers):
                yield self.images[number].line, self._example([number], inputs[at : at + 1])

    def _batches(
        self, epoch: int, seed: int, size: int, rank: int, ranks: int, chosen: Sequence[int] | None
    ) -> Generator[tuple[list[int], NDArray[np.float32]], None, None]:
        if not 0 <= rank < ranks:
            raise NnetError(f"rank {rank} is not between 0 and {ranks - 1}")
        count, options = len(self), self._options
        order = _random(seed, _ORDER, epoch).permutation(count) if options.shuffle else np.arange(count)
        order = np.roll(order, -_random(seed, _SKIP).integers(options.rand_skip or 1))[rank::ranks]
        # By image, so that neither the minibatch size nor the number of ranks changes what happens to one.
        draws = _random(seed, _TRANSFORM, epoch).random((count, 3))
        for turn in range(self.num_minibatches(size, rank, ranks)) if chosen is None else chosen:
            numbers = order[turn * size : (turn + 1) * size].tolist()
            yield numbers, self._transformed([self._pixels(number) for number in numbers], draws[numbers])

    def _transformed(self, images: list[Pixels], draws: NDArray[np.float64]) -> NDArray[np.float32]:
        """[images, width, height, channels]. Each image's three draws place its crop and decide on its mirror."""
        options = self._options
        if self._mean_image is not None:
            images = [np.subtract(image, self._mean_image, dtype=np.float32) for image in images]
        if side := options.crop_size:
            slack = np.array([image.shape[:2] for image in images]) - side
            corners = (draws[:, :2] * (slack + 1)).astype(int) if options.train else slack // 2
            images = [image[x : x + side, y : y + side] for image, (x, y) in zip(images, corners.tolist(), strict=True)]
        inputs = np.array(images, np.float32)
        if options.mirror:
            mirrored = draws[:, 2] < 0.5
            inputs[mirrored] = inputs[mirrored, ::-1]
        inputs -= np.array(options.mean or 0, np.float32)
        inputs *= np.float32(options.scale)
        return inputs

    def _example(self, numbers: list[int], inputs: NDArray[np.float32]) -> Example:
        count = len(numbers)
        labels = SparseMatrix(self.num_classes, np.arange(count + 1), self._labels[numbers], np.ones(count, np.float32))
        return Example(
            [
                ExampleIo("input", _indexes(count, self.width), inputs.reshape(-1, self.input_dim)),
                ExampleIo("output", _indexes(count, 1), labels),
            ]
        )

    def _pixels(self, number: int) -> Pixels:
        """The first images to be read stay in memory. Evicting would not help, since an epoch reads each once."""
        if (pixels := self._cache.get(number)) is None:
            line, path, _ = self.images[number]
            with located(f"{self._name}: line {line}"):
                pixels = self._decoder.pixels(path)
                self._check_size(path, pixels.shape)
            if (cost := pixels.nbytes + _BYTES_OF_BOOKKEEPING) <= self._cache_room:
                self._cache[number] = pixels
                self._cache_room -= cost
        return pixels

    def _check_size(self, path: str, shape: tuple[int, ...]) -> None:
        side = self._options.crop_size
        if min(shape[:2]) < side:
            problem = f"too small for --crop-size={side}"
        elif self._mean_image is not None and shape != self._mean_image.shape:
            problem = f"but --mean-image is {_describe(self._mean_image.shape)}"
        elif not side and self._first_shape not in (None, shape):
            first = _describe(self._first_shape or ())
            problem = f"but the list's first image is {first}; give --new-height and --new-width, or --crop-size"
        else:
            return
        raise NnetError(f"{path!r} is {_describe(shape)}, {problem}")


def _describe(shape: tuple[int, ...]) -> str:
    return f"{shape[0]} wide and {shape[1]} high"


def _random(seed: int, stream: int, epoch: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed % 2**32, stream, epoch])


@lru_cache(16)
def _indexes(images: int, frames: int) -> Indexes:
    indexes = np.indices((images, frames, 1), np.int32).reshape(3, -1).T.copy()
    indexes.flags.writeable = False
    return indexes

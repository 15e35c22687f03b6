"""Epochs over a list of images."""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from nnet.data.epochs import Minibatch
from nnet.data.images import ImageOptions, ImageSource
from nnet.data.merging import SizeRule
from nnet.errors import located
from nnet.io.files import input_name
from nnet.io.spool import file_digest


class ImageEpochs:
    def __init__(self, rxfilename: str, options: ImageOptions, num_classes: int, rule: SizeRule) -> None:
        self.name, self._source = input_name(rxfilename), ImageSource(rxfilename, options, num_classes)
        self._size = rule.largest(self._source.width)
        content = hashlib.sha256(file_digest(options.mean_image).encode() if options.mean_image else b"")
        for line, path, label in self._source.images:
            with located(f"{self.name}: line {line}"):
                content.update(f"{label} {file_digest(path)}".encode())
        self.digest = content.hexdigest()

    def __len__(self) -> int:
        return self._source.num_minibatches(self._size)

    def minibatches(
        self, seed: int, epoch: int, numbers: Sequence[int] | None = None
    ) -> Generator[Minibatch, None, None]:
        with closing(self._source.minibatches(epoch, seed, self._size, chosen=numbers)) as examples:
            yield from (Minibatch(example, lambda: self.name) for example in examples)

    def costs(self, seed: int, epoch: int) -> list[int]:
        return [1] * len(self)

    def samples(self) -> Iterator[Minibatch]:
        with closing(self._source.minibatches(0, 0, 1)) as examples:
            yield Minibatch(next(examples), lambda: self.name)

    def close(self) -> None:
        """No file stays open."""

"""Lists of labelled images, and decoding the files that they name."""

import io
import os
import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.errors import NnetError, located
from nnet.io.files import input_name, read_lines

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]  # [width, height, channels], since a column of the image is a frame

_PATH_AND_LABEL = re.compile(r"(.+?)(?:\s*[,;]\s*|\s+)([^\s,;]+)")
_GREY_PERCENTAGES = np.array([30, 59, 11], np.uint16)


class ListedImage(NamedTuple):
    line: int
    path: str
    label: int


def read_image_list(rxfilename: str, root_folder: str = "", num_classes: int = 0) -> list[ListedImage]:
    """Every file must exist, and every label be below `num_classes` unless that is 0."""
    images = []
    for number, line in enumerate(read_lines(rxfilename), start=1):
        if line.strip():
            with located(f"{input_name(rxfilename)}: line {number}"):
                images.append(ListedImage(number, *_parse_line(line.strip(), root_folder, num_classes)))
    if not images:
        raise NnetError(f"{input_name(rxfilename)}: line 1: expected 'path label', but the list is empty")
    return images


def _parse_line(line: str, root_folder: str, num_classes: int) -> tuple[str, int]:
    if not (match := _PATH_AND_LABEL.fullmatch(line)):
        raise NnetError(f"expected 'path label', found {line[:200]!r}")
    path, label = os.path.join(root_folder, match[1]), match[2]
    if not re.fullmatch(r"[0-9]{1,9}", label):
        raise NnetError(f"the label {label[:200]!r} is not an integer from 0 to {(num_classes or 10**9) - 1}")
    if num_classes and int(label) >= num_classes:
        raise NnetError(f"the label {label} is outside the range 0 to {num_classes - 1}")
    if not os.path.isfile(path):
        raise NnetError(f"there is no image file {path!r}")
    return path, int(label)


class Decoder:
    """`size` is the (width, height) to resize to, if any."""

    def __init__(self, size: tuple[int, int] | None, color: bool, bgr: bool) -> None:
        try:
            import PIL.Image
        except ImportError as error:
            advice = "install the 'images' extra, with `pip install '.[images]'` in the checkout"
            raise NnetError(f"reading images needs Pillow ({error}): {advice}") from None
        self._pillow, self._size, self._color, self._bgr = PIL.Image, size, color, bgr

    def pixels(self, path: str) -> Pixels:
        from PIL import UnidentifiedImageError

        try:
            with open(path, "rb") as stream:
                content = stream.read()
        except OSError as error:
            raise NnetError(f"cannot read {path!r}: {error.strerror}") from None
        try:
            pixels = self._decode(content)
        except UnidentifiedImageError:
            raise NnetError(f"cannot decode {path!r}: it is not an image of a known format") from None
        except Exception as error:  # Each of Pillow's formats reports damage with exceptions of its own choice.
            raise NnetError(f"cannot decode {path!r}: {str(error) or type(error).__name__}") from None
        if pixels.ndim == 2:
            pixels = pixels[:, :, None].repeat(3 if self._color else 1, axis=2)
        elif not self._color:
            pixels = (pixels @ _GREY_PERCENTAGES // 100)[:, :, None]
        elif self._bgr:
            pixels = pixels[:, :, ::-1]
        return np.ascontiguousarray(pixels.transpose(1, 0, 2), np.uint8)

    def _decode(self, content: bytes) -> Pixels:
        """[height, width] of grey, or [height, width, 3] of red, green and blue."""
        pillow = self._pillow
        pillow.open(io.BytesIO(content)).verify()  # Loading alone skips a PNG's checksums.
        image: Image = pillow.open(io.BytesIO(content))
        if image.format == "EPS":
            raise ValueError("it is PostScript, which Pillow would run as a program")
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):  # Pillow widens a 16-bit PGM.
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError("its samples have 32 bits, and so no known range")
        elif image.mode not in ("L", "RGB"):
            image = image.convert("RGBA").convert("RGB")  # Pillow warns if a transparent palette skips the first.
        return np.asarray(image.resize(self._size, pillow.Resampling.NEAREST) if self._size else image)

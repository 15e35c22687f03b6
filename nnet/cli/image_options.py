"""How a list of images is read: the options that nnet-get-image-egs and nnet-fit share."""

import math
from typing import TYPE_CHECKING, Any

import click

from nnet.cli.groups import group
from nnet.cli.program import option
from nnet.errors import NnetError

if TYPE_CHECKING:
    from nnet.data.images import ImageOptions

_LONGEST_SIDE = 2**14
_LARGEST = 1e18  # so that a mean times a scale stays finite in single precision


def _parse_mean(_context: click.Context, _parameter: click.Parameter, text: str) -> tuple[float, ...]:
    try:
        values = tuple(map(float, text.split(","))) if text else ()
    except ValueError:
        values = (math.nan,)
    if not all(abs(value) <= _LARGEST for value in values):
        raise NnetError(f"--mean={text} is neither a number nor three, such as 123.7,116.3,103.5")
    return values


image_options = group(
    option("root-folder", "", "Folder in which the image list's relative paths start."),
    option("new-height", 0, "Resize images to this height; 0 keeps their size.", minimum=0, maximum=_LONGEST_SIDE),
    option("new-width", 0, "Resize images to this width; 0 keeps their size.", minimum=0, maximum=_LONGEST_SIDE),
    option("color", True, "Read images as red, green and blue; otherwise as grey.", aliases=["is-color"]),
    option("bgr", False, "Put an image's channels in the order blue, green, red."),
    option("crop-size", 0, "Side of a square to cut from each image; 0 for none.", minimum=0),
    option("mirror", False, "Swap left and right in a random half of the images."),
    option("mean", "", "Subtract this from each pixel: one number, or one for each channel.", callback=_parse_mean),
    option("mean-image", "", "Subtract this image file instead, before cropping."),
    option(
        "scale",
        1.0,
        "Factor on the pixels, which run from 0 to 255, after subtracting the mean.",
        minimum=-_LARGEST,
        maximum=_LARGEST,
    ),
    option("rand-skip", 0, "Start at a random one of the list's first this many images.", minimum=0),
    option("image-cache-mb", 1024, "Megabytes of decoded images to keep for later epochs.", minimum=0),
)


def take_image_options(given: dict[str, Any]) -> "ImageOptions":
    """Remove the values of `image_options` from a program's, and those of `shuffle` and `train` if it has them."""
    from nnet.data.images import ImageOptions

    return ImageOptions(**{name: given.pop(name) for name in ImageOptions._fields if name in given})

"""nnet-get-image-egs"""

import logging
from typing import Any

from nnet.cli.image_options import image_options, take_image_options
from nnet.cli.program import argument, option, program, progress
from nnet.errors import NnetError

_log = logging.getLogger(__name__)


@program(
    "nnet-get-image-egs --root-folder=photos --new-height=36 --new-width=36 --crop-size=32 --mirror --shuffle \\\n"
    "--mean=128 --scale=0.016 --num-classes=10 train.list ark:- | nnet-merge-egs ark:- ark:- |\n"
    "nnet-train 0.raw ark:- 1.raw"
)
@image_options
@option("train", True, "Place each crop at random; otherwise in the centre.")
@option("shuffle", False, "Give each epoch a random order.")
@option("num-classes", 0, "Dimension of the targets; 0 means one more than the largest label.", minimum=0)
@option("num-epochs", 1, "Passes over the list.", minimum=1)
@option("srand", 0, "Seed for the order, the skip, the crops and the mirroring. All ranks need the same.")
@option("rank", 0, "Which shard of each epoch to write, counting from 0.", minimum=0)
@option("num-ranks", 1, "Shards that each epoch is divided into.", minimum=1)
@argument("image-list")
@argument("egs-wspecifier")
def command(
    image_list: str,
    egs_wspecifier: str,
    num_classes: int,
    num_epochs: int,
    srand: int,
    rank: int,
    num_ranks: int,
    **given: Any,
) -> None:
    """Make one example of each image in a list of `path label` lines.

    A column of the image is a frame of `input`, whose features are row * channels + channel. The label is `output` at
    t = 0. A key is `image-LINE`, and with several epochs `image-LINE-EPOCH`.
    """
    from nnet.data.examples import EXAMPLE
    from nnet.data.images import ImageSource
    from nnet.io.files import input_name
    from nnet.io.tables import TableWriter

    options = take_image_options(given)
    source = ImageSource(image_list, options if num_epochs > 1 else options._replace(image_cache_mb=0), num_classes)
    if len(source) <= rank < num_ranks:
        raise NnetError(f"{input_name(image_list)}: its {len(source)} images leave none for --rank={rank}")
    digits = len(str(source.images[-1].line))  # so that the keys of an unshuffled list are sorted
    entries = (
        (f"image-{line:0{digits}}" + f"-{epoch}" * (num_epochs > 1), example)
        for epoch in range(num_epochs)
        for line, example in source.examples(epoch, srand, rank, num_ranks)
    )
    count = 0
    with TableWriter(egs_wspecifier, EXAMPLE) as writer:
        for key, example in progress(entries, "examples"):
            writer.write(key, example)
            count += 1
    shape = f"{source.width} frames of dimension {source.input_dim}"
    _log.info("Wrote %d examples, each of %s, with %d classes", count, shape, source.num_classes)

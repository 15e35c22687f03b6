"""nnet-copy-egs"""

import re
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from nnet.cli.groups import group
from nnet.cli.program import argument, option, program, progress
from nnet.errors import NnetError

if TYPE_CHECKING:
    from nnet.data.examples import Example
    from nnet.io.codecs import Codec

copying_parameters = group(
    option("random", False, "Send each example to a random output, instead of to each in turn."),
    option("keep-proportion", 1.0, "Copies of each example, on average.", minimum=0, maximum=1e6),
    option("srand", 0, "Seed for every random choice."),
    option("left-context", -1, "Keep only this much left context; -1 keeps all.", minimum=-1),
    option("right-context", -1, "Keep only this much right context; -1 keeps all.", minimum=-1),
    option("weights", "", "Table of a factor for each example's output."),
    option("outputs", "", "Table of a new name for each example's output."),
    argument("egs-rspecifier"),
    argument("egs-wspecifier", many=True),
)


@program("nnet-copy-egs ark:train.egs ark,t:-", "nnet-copy-egs --random ark:train.egs ark:1.egs ark:2.egs")
@option("frame", "", "Keep only the labelled frame with this t, or a 'random' one.")
@option("frame-shift", 0, "Add this to every t but the i-vector's, after selecting frames.")
@copying_parameters
def command(**given: Any) -> None:
    """Copy examples to one or more tables, converting, subsampling or trimming them on the way."""
    from nnet.data.examples import EXAMPLE

    copy_examples(EXAMPLE, **given)


def copy_examples(
    codec: "Codec[Example]",
    egs_rspecifier: str,
    egs_wspecifier: tuple[str, ...],
    random: bool,
    keep_proportion: float,
    srand: int,
    left_context: int,
    right_context: int,
    weights: str,
    outputs: str,
    frame: str = "",
    frame_shift: int = 0,
    early_shift: int = 0,
) -> None:
    """`early_shift` comes before trimming, and `frame_shift` after."""
    from nnet.data.copying import Copier
    from nnet.data.editing import Relabeller, Trimmer
    from nnet.data.records import record_codec
    from nnet.data.shuffling import seeded
    from nnet.io.codecs import REAL, TOKEN
    from nnet.io.tables import RandomAccessTable, TableWriter, read_table

    generator = seeded(srand)
    left, right = (None if context < 0 else context for context in (left_context, right_context))
    trims = frame or left is not None or right is not None
    trimmer = Trimmer(_parse_frame(frame), left, right, generator) if trims else None
    with ExitStack() as stack:
        writers = [stack.enter_context(TableWriter(wspecifier, record_codec(codec))) for wspecifier in egs_wspecifier]
        copier = Copier(
            generator,
            Relabeller(frame_shift),
            keep_proportion,
            to_random_output=random,
            trimmer=trimmer,
            weights=stack.enter_context(RandomAccessTable(weights, REAL)) if weights else None,
            output_names=stack.enter_context(RandomAccessTable(outputs, TOKEN)) if outputs else None,
        )
        entries = progress(read_table(egs_rspecifier, record_codec(codec)), "examples")
        copier.copy(Relabeller(early_shift).shifted(entries) if early_shift else entries, writers)


def _parse_frame(frame: str) -> int | str | None:
    if re.fullmatch(r"-?[0-9]{1,9}", frame):
        return int(frame)
    if frame not in ("", "random"):
        raise NnetError(f"--frame={frame} is neither an integer nor 'random'")
    return frame or None

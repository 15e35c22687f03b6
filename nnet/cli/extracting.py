"""What nnet-get-egs and nnet-get-egs-dense-targets share: all but the kind of target."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from nnet.cli.program import option, progress
from nnet.errors import NnetError

F = TypeVar("F", bound=Callable[..., Any])


def extraction_options(function: F) -> F:
    """Declares the options that `extract` takes by name."""
    decorators: list[Callable[[F], F]] = [
        option(
            "num-frames",
            "1",
            "Labelled frames in an example. In a list such as 40,25,50, the later sizes are used at most twice an "
            "utterance, to fit its length. -1 keeps utterances whole.",
        ),
        option("num-frames-overlap", 0, "Overlap to aim for between neighbouring examples.", minimum=0),
        option("frame-subsampling-factor", 1, "Input frames for each label.", minimum=1),
        option("left-context", 0, "Input frames before the labelled ones.", minimum=0),
        option("right-context", 0, "Input frames after the labelled ones.", minimum=0),
        option("left-context-initial", -1, "Left context of an utterance's first example, if not negative."),
        option("right-context-final", -1, "Right context of an utterance's last example, if not negative."),
        option("compress", True, "Compress inputs and dense targets. Features that are compressed already stay so."),
        option("online-ivectors", "", "Table of i-vector matrices; an example gets one row.", aliases=["ivectors"]),
        option("online-ivector-period", 1, "Frames for each row of --online-ivectors.", minimum=1),
        option(
            "length-tolerance", 100, "Frames by which the i-vectors' span may differ from the features'.", minimum=0
        ),
        option("targets-length-tolerance", 2, "Labels that an utterance may have too many or too few.", minimum=0),
        option("srand", 0, "Seed for placing the examples and choosing their i-vectors."),
    ]
    for decorator in reversed(decorators):
        function = decorator(function)
    return function


def extract(
    features_rspecifier: str,
    targets_rspecifier: str,
    egs_wspecifier: str,
    *,
    dense: bool,
    num_frames: str,
    online_ivectors: str,
    **settings: Any,
) -> None:
    from nnet.data.extraction import ExtractionOptions, Extractor
    from nnet.data.records import record_codec
    from nnet.io.codecs import MATRIX, POSTERIOR, STORED_MATRIX, Codec
    from nnet.io.tables import RandomAccessTable, TableWriter, read_table

    options = ExtractionOptions(num_frames=_parse_sizes(num_frames), **settings)
    codec: Codec[Any] = MATRIX if dense else POSTERIOR
    with (
        TableWriter(egs_wspecifier, record_codec()) as writer,
        RandomAccessTable(targets_rspecifier, codec) as targets,
        RandomAccessTable(online_ivectors, MATRIX) if online_ivectors else nullcontext() as ivectors,
    ):
        extractor = Extractor(options, targets, ivectors)
        for utterance, features in progress(read_table(features_rspecifier, STORED_MATRIX), "utterances"):
            for key, record in extractor.examples(utterance, features):
                writer.write(key, record)
        extractor.report()


def _parse_sizes(num_frames: str) -> list[int]:
    if num_frames == "-1":
        return []
    if not re.fullmatch(r"[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*", num_frames):
        raise NnetError(f"--num-frames={num_frames} is neither -1 nor a list of positive integers such as 40,25,50")
    return [int(size) for size in num_frames.split(",")]

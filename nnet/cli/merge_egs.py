"""nnet-merge-egs"""

from typing import TYPE_CHECKING, Any

from nnet.cli.groups import group
from nnet.cli.program import argument, no_effect, option, program, progress
from nnet.errors import located

if TYPE_CHECKING:
    from nnet.data.examples import Example
    from nnet.io.codecs import Codec

SIZES_HELP = (
    "Allowed sizes, such as 64 or 16:32,64. The largest is used until the input ends; what then fills no allowed size "
    "is dropped, with a warning. 128=1:64/256=1:32 chooses by the nearest number of input rows in an example."
)

merging_parameters = group(
    option("compress", False, "Compress the merged inputs, which loses precision."),
    no_effect("measure-output-frames", "discard-partial-minibatches"),
    argument("egs-rspecifier"),
    argument("egs-wspecifier"),
)


@program("nnet-merge-egs --minibatch-size=1:64 ark:shuffled.egs ark:- | nnet-train 0.raw ark:- 1.raw")
@option("minibatch-size", "1:256", SIZES_HELP)
@no_effect("multilingual-eg")
@merging_parameters
def command(**given: Any) -> None:
    """Merge examples that have the same frames into minibatches."""
    from nnet.data.examples import EXAMPLE

    merge_table(EXAMPLE, **given)


def merge_table(
    codec: "Codec[Example]", egs_rspecifier: str, egs_wspecifier: str, minibatch_size: str, compress: bool
) -> None:
    from nnet.data.merging import Merger, SizeRule
    from nnet.data.records import record_codec
    from nnet.io.tables import TableWriter, read_table

    merger = Merger(SizeRule(minibatch_size), compress)
    with TableWriter(egs_wspecifier, codec) as writer:
        for key, minibatch in merger.minibatches(progress(read_table(egs_rspecifier, record_codec(codec)), "examples")):
            with located(f"minibatch '{key}'"):
                writer.write(key, minibatch)
        merger.report()

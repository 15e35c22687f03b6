"""nnet-merge-egs"""

from nnet.cli.program import argument, no_effect, option, program, progress


@program("nnet-merge-egs --minibatch-size=1:64 ark:shuffled.egs ark:- | nnet-train 0.raw ark:- 1.raw")
@option(
    "minibatch-size",
    "1:256",
    "Allowed sizes, such as 64 or 16:32,64. The largest is used until the input ends; what then fills no allowed size "
    "is dropped, with a warning. 128=1:64/256=1:32 chooses by the nearest number of input rows in an example.",
)
@option("compress", False, "Compress the merged inputs, which loses precision.")
@no_effect("measure-output-frames", "discard-partial-minibatches", "multilingual-eg")
@argument("egs-rspecifier")
@argument("egs-wspecifier")
def command(egs_rspecifier: str, egs_wspecifier: str, minibatch_size: str, compress: bool) -> None:
    """Merge examples that have the same frames into minibatches."""
    from nnet.data.examples import EXAMPLE
    from nnet.data.merging import Merger, SizeRule
    from nnet.data.records import record_codec
    from nnet.io.tables import TableWriter, read_table

    merger = Merger(SizeRule(minibatch_size), compress)
    with TableWriter(egs_wspecifier, EXAMPLE) as writer:
        for key, minibatch in merger.minibatches(progress(read_table(egs_rspecifier, record_codec()), "examples")):
            writer.write(key, minibatch)
        merger.report()

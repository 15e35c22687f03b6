"""nnet-compute."""

import time
from collections.abc import Callable
from typing import Any

from nnet.cli.computing import computing_options
from nnet.cli.groups import F
from nnet.cli.program import argument, option, program, progress
from nnet.errors import NnetError, located
from nnet.inference.options import INFERENCE_LIMITS, InferenceOptions


def _option(flag: str, help: str) -> Callable[[F], F]:
    name = flag.replace("-", "_")
    least, most = INFERENCE_LIMITS.get(name, (None, None))
    return option(flag, InferenceOptions._field_defaults[name], help, minimum=least, maximum=most)


@program(
    "nnet-compute final.raw scp:feats.scp ark:output.ark",
    "nnet-compute --frame-subsampling-factor=3 final.mdl scp:feats.scp ark:- | latgen-faster-mapped ...",
)
@_option("frame-subsampling-factor", "Give one output frame for this many input frames.")
@_option("frames-per-chunk", "Input frames in a chunk, where chunks affect the result.")
@_option("extra-left-context", "Frames before a chunk, beyond those it needs.")
@_option("extra-right-context", "Frames after a chunk, beyond those it needs.")
@_option("extra-left-context-initial", "If not negative, replaces --extra-left-context at the start.")
@_option("extra-right-context-final", "If not negative, replaces --extra-right-context at the end.")
@option("ivectors", "", "Table of one i-vector for each utterance, or for each speaker with --utt2spk.")
@option("utt2spk", "", "Table of each utterance's speaker, for --ivectors.")
@option("online-ivectors", "", "Table of a matrix of i-vectors for each utterance.")
@_option("online-ivector-period", "Frames between the rows of --online-ivectors.")
@_option("use-priors", "Subtract the logarithms of the priors in a .mdl.")
@_option("acoustic-scale", "Factor on the output.")
@_option("apply-exp", "Give the exponential of the output.")
@computing_options()
@argument("model-in")
@argument("features")
@argument("output")
def command(
    model_in: str,
    features: str,
    output: str,
    ivectors: str,
    utt2spk: str,
    online_ivectors: str,
    use_gpu: str,
    num_threads: int,
    **options: Any,
) -> None:
    """Run a network on each utterance in a table of features, and write a table of its outputs."""
    from nnet.api.model import load
    from nnet.inference.reading import UtteranceReader
    from nnet.io.codecs import MATRIX
    from nnet.io.specifiers import parse_wspecifier
    from nnet.io.tables import TableWriter

    started = time.perf_counter()
    if online_ivectors and not options["online_ivector_period"]:
        raise NnetError("--online-ivectors needs --online-ivector-period")
    model = load(model_in, use_gpu=use_gpu, num_threads=num_threads)
    # Whoever asks for each output to be flushed may be waiting for it before sending more input.
    read_ahead = not parse_wspecifier(output).flush
    reader = UtteranceReader(model, features, ivectors, utt2spk, online_ivectors)
    with located(model_in):
        results = model.compute(reader, read_ahead=read_ahead, **options)
    with TableWriter(output, MATRIX) as writer:
        for key, matrix in progress(results, "utterances"):
            writer.write(key, matrix)
        reader.require_results()
    reader.log_totals(time.perf_counter() - started)

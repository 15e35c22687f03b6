"""nnet-compute."""

import logging
import time
from typing import Any

from nnet.cli.computing import computing_options
from nnet.cli.program import argument, option, program, progress
from nnet.errors import NnetError, located

_log = logging.getLogger(__name__)


@program(
    "nnet-compute final.raw scp:feats.scp ark:output.ark",
    "nnet-compute --frame-subsampling-factor=3 final.mdl scp:feats.scp ark:- | latgen-faster-mapped ...",
)
@option("frame-subsampling-factor", 1, "Give one output frame for this many input frames.", minimum=1, maximum=10000)
@option("frames-per-chunk", 50, "Input frames in a chunk, where chunks affect the result.", minimum=1, maximum=10**7)
@option("extra-left-context", 0, "Frames before a chunk, beyond those it needs.", minimum=0, maximum=10**6)
@option("extra-right-context", 0, "Frames after a chunk, beyond those it needs.", minimum=0, maximum=10**6)
@option("extra-left-context-initial", -1, "If not negative, replaces --extra-left-context at the start.", maximum=10**6)
@option("extra-right-context-final", -1, "If not negative, replaces --extra-right-context at the end.", maximum=10**6)
@option("ivectors", "", "Table of one i-vector for each utterance, or for each speaker with --utt2spk.")
@option("utt2spk", "", "Table of each utterance's speaker, for --ivectors.")
@option("online-ivectors", "", "Table of a matrix of i-vectors for each utterance.")
@option("online-ivector-period", 0, "Frames between the rows of --online-ivectors.", minimum=0)
@option("use-priors", False, "Subtract the logarithms of the priors in a .mdl.")
@option("acoustic-scale", 1.0, "Factor on the output.")
@option("apply-exp", False, "Give the exponential of the output.")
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
    use_priors: bool,
    use_gpu: str,
    num_threads: int,
    **options: Any,
) -> None:
    """Run a network on each utterance in a table of features, and write a table of its outputs."""
    from nnet.backends.selection import select_backend
    from nnet.inference.forward import ForwardPass, InferenceOptions
    from nnet.inference.reading import UtteranceReader
    from nnet.inference.utterances import compute_utterances
    from nnet.io.codecs import MATRIX
    from nnet.io.specifiers import parse_wspecifier
    from nnet.io.tables import TableWriter
    from nnet.model.files import read_model

    started = time.perf_counter()
    if online_ivectors and not options["online_ivector_period"]:
        raise NnetError("--online-ivectors needs --online-ivector-period")
    model = read_model(model_in)
    with located(model_in):
        if use_priors and model.transition_model is None:
            raise NnetError("--use-priors=true needs a .mdl, but this is a raw model")
        forward = ForwardPass(model.network, InferenceOptions(**options), model.priors if use_priors else None)
    reader = UtteranceReader(forward.network, features, ivectors, utt2spk, online_ivectors)
    # Whoever asks for each output to be flushed may be waiting for it before sending more input.
    results = compute_utterances(
        forward, select_backend(use_gpu, num_threads), reader, not parse_wspecifier(output).flush
    )
    with TableWriter(output, MATRIX) as writer:
        for key, matrix in progress(results, "utterances"):
            writer.write(key, matrix)
        if not reader.done:
            raise NnetError(f"{features}: there is no utterance to compute ({reader.failed} failed)")
    seconds = time.perf_counter() - started
    _log.info("Time taken %gs: real-time factor assuming 100 frames/sec is %g", seconds, seconds * 100 / reader.frames)
    _log.info("Done %d utterances, failed for %d", reader.done, reader.failed)

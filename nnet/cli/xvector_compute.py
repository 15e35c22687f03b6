"""nnet-xvector-compute."""

import time

from nnet.cli.computing import computing_options
from nnet.cli.program import argument, no_effect, option, program, progress
from nnet.errors import NnetError, located

# Kaldi's program accepts the options of nnet3-compute too, and never reads them.
_UNUSED = """cache-capacity use-shortcut cached-compiler-in cached-compiler-out acoustic-scale frame-subsampling-factor
frames-per-chunk extra-left-context extra-right-context extra-left-context-initial extra-right-context-final"""


@program(
    "nnet-xvector-compute final.raw scp:feats.scp ark,scp:xvector.ark,xvector.scp",
    "nnet-xvector-compute --chunk-size=10000 'nnet-copy --nnet-config=extract.config final.raw - |' ark:- ark:-",
)
@option(
    "chunk-size", -1, "Average the embeddings of chunks of this many frames; -1 takes whole utterances.", minimum=-1
)
@option("min-chunk-size", 100, "A chunk with fewer frames is padded, or else left out.", maximum=10**7)
@option("pad-input", True, "Pad a short chunk by repeating its first and last frames.")
@no_effect(*_UNUSED.split())
@computing_options()
@argument("model-in")
@argument("features")
@argument("vectors-out")
def command(
    model_in: str,
    features: str,
    vectors_out: str,
    chunk_size: int,
    min_chunk_size: int,
    pad_input: bool,
    use_gpu: str,
    num_threads: int,
) -> None:
    """Write one embedding for each utterance in a table of features: the network's output at t=0."""
    from nnet.backends.selection import select_backend
    from nnet.inference.xvectors import XvectorExtractor, XvectorOptions
    from nnet.io.codecs import VECTOR
    from nnet.io.specifiers import parse_wspecifier
    from nnet.io.tables import TableWriter
    from nnet.model.files import read_model

    started = time.perf_counter()
    if chunk_size == 0:
        raise NnetError("--chunk-size must be positive, or -1 for whole utterances")
    if not pad_input and 0 < chunk_size < min_chunk_size:
        raise NnetError(f"--pad-input=false would leave out every chunk: --min-chunk-size exceeds {chunk_size}")
    model = read_model(model_in)
    with located(model_in):
        extractor = XvectorExtractor(model.network, XvectorOptions(chunk_size, min_chunk_size, pad_input))
    reader = extractor.reader(features)
    results = extractor.compute(select_backend(use_gpu, num_threads), reader, not parse_wspecifier(vectors_out).flush)
    with TableWriter(vectors_out, VECTOR) as writer:
        for key, vector in progress(results, "utterances"):
            writer.write(key, vector)
        reader.require_results(extractor.too_short)
    reader.log_totals(time.perf_counter() - started)

"""nnet-export."""

import logging
from typing import Any

from nnet.cli.program import argument, option, program
from nnet.errors import NnetError, located

_log = logging.getLogger(__name__)

_MIN_CHUNK_SIZE = 100


@program(
    "nnet-export --frame-subsampling-factor=3 final.mdl final.onnx",
    "nnet-export --int8 'nnet-copy --nnet-config=extract.config final.raw - |' xvector.onnx",
)
@option("frame-subsampling-factor", 1, "Give one output frame for this many input frames.", minimum=1, maximum=10000)
@option("extra-left-context", 0, "Copies of the first frame, beyond those that are needed.", minimum=0, maximum=10**4)
@option("extra-right-context", 0, "Copies of the last frame, beyond those that are needed.", minimum=0, maximum=10**4)
@option("use-priors", False, "Subtract the logarithms of the priors in a .mdl.")
@option("acoustic-scale", 1.0, "Factor on the output.")
@option("apply-exp", False, "Give the exponential of the output.")
@option(
    "xvector",
    "auto",
    "Give one embedding for each utterance; auto does if the network pools over the whole of it.",
    choices=("auto", "true", "false"),
)
@option("min-chunk-size", _MIN_CHUNK_SIZE, "For an x-vector, pad an utterance to this many frames.", maximum=10**4)
@option("int8", False, "Quantise the weights of matrix products to 8-bit integers.")
@argument("model-in")
@argument("onnx-out")
def command(
    model_in: str, onnx_out: str, use_priors: bool, xvector: str, min_chunk_size: int, int8: bool, **given: Any
) -> None:
    """Write a model as ONNX, for any batch size and length, after comparing it with ours under onnxruntime."""
    try:
        from nnet.export.framing import Embedding, Frames, is_embedding
        from nnet.export.model import build_model
        from nnet.export.runtime import check_model, quantize
    except ImportError as error:
        raise NnetError(f"{error}: install the 'onnx' extra, with `pip install '.[onnx]'` in the checkout") from None
    from nnet.inference.forward import InferenceOptions
    from nnet.io.files import check_output_folder, open_output, output_name
    from nnet.model.files import read_model

    check_output_folder(onnx_out)
    model, options = read_model(model_in), InferenceOptions(**given)
    with located(model_in):
        if use_priors and model.transition_model is None:
            raise NnetError("--use-priors=true needs a .mdl, but this is a raw model")
        embeds = is_embedding(model.network) if xvector == "auto" else xvector == "true"
        if embeds and (use_priors or options != InferenceOptions()):
            raise NnetError("an x-vector takes none of nnet-compute's options, only --min-chunk-size and --int8")
        if not embeds and min_chunk_size != _MIN_CHUNK_SIZE:
            raise NnetError("--min-chunk-size needs an x-vector network, or --xvector=true")
        priors = model.priors if use_priors else None
        framing = Embedding(model.network, min_chunk_size) if embeds else Frames(model.network, options, priors)
        built = build_model(framing)
        difference = check_model(built, framing)
        content = quantize(built.model) if int8 else built.model.SerializeToString()
    with open_output(onnx_out) as stream:
        stream.write(content)
    stage = "Before quantisation, the" if int8 else "The"
    _log.info("%s model equals %s, within %.1g of its largest value", stage, framing.metadata["equals"], difference)
    _log.info("Wrote %d bytes to %s", len(content), output_name(onnx_out))

"""nnet-export."""

from typing import Any

from nnet.cli.program import argument, option, program
from nnet.errors import located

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
def command(model_in: str, onnx_out: str, xvector: str, **given: Any) -> None:
    """Write a model as ONNX, for any batch size and length, after comparing it with ours under onnxruntime."""
    from nnet.api.model import load
    from nnet.io.files import check_output_folder

    check_output_folder(onnx_out)
    model = load(model_in)
    with located(model_in):
        model.export(onnx_out, xvector={"true": True, "false": False}.get(xvector), **given)

"""Writes a model as ONNX. Imports are late, since they need an extra."""

import logging
from collections.abc import Mapping
from typing import Any

from nnet.api.arguments import Limits, checked_options
from nnet.errors import NnetError
from nnet.inference.options import INFERENCE_LIMITS, InferenceOptions
from nnet.io.files import open_output, output_name
from nnet.model.files import Model

_log = logging.getLogger(__name__)

_OWN = {"min_chunk_size": 100, "int8": False}
_SHARED = "frame_subsampling_factor extra_left_context extra_right_context use_priors acoustic_scale apply_exp"
EXPORT_DEFAULTS = {name: InferenceOptions._field_defaults[name] for name in _SHARED.split()} | _OWN
EXPORT_LIMITS: Limits = INFERENCE_LIMITS | {
    "extra_left_context": (0, 10**4),
    "extra_right_context": (0, 10**4),
    "min_chunk_size": (None, 10**4),
}


def onnx_of(model: Model, xvector: bool | None, given: Mapping[str, Any]) -> bytes:
    """With `xvector` None, the network's form decides."""
    shared = checked_options(given, EXPORT_DEFAULTS, EXPORT_LIMITS)
    min_chunk_size, int8 = map(shared.pop, _OWN)
    if xvector not in (None, True, False):
        raise NnetError(f"xvector must be True, False or None, not {xvector!r}")
    try:
        from nnet.export.framing import Embedding, Frames, is_embedding
        from nnet.export.model import build_model
        from nnet.export.runtime import check_model, quantize
    except ImportError as error:
        raise NnetError(f"{error}: install the 'onnx' extra, with `pip install '.[onnx]'` in the checkout") from None
    from nnet.inference.forward import priors_to_use

    options, network = InferenceOptions(**shared), model.network
    priors, embeds = priors_to_use(model, options), is_embedding(network) if xvector is None else xvector
    if embeds and options != InferenceOptions():
        raise NnetError("an x-vector takes none of nnet-compute's options, only --min-chunk-size and --int8")
    if not embeds and min_chunk_size != _OWN["min_chunk_size"]:
        raise NnetError("--min-chunk-size needs an x-vector network, or --xvector=true")
    framing = Embedding(network, min_chunk_size) if embeds else Frames(network, options, priors)
    built = build_model(framing)
    difference = check_model(built, framing)
    stage = "Before quantisation, the" if int8 else "The"
    _log.info("%s model equals %s, within %.1g of its largest value", stage, framing.metadata["equals"], difference)
    return quantize(built.model) if int8 else bytes(built.model.SerializeToString())


def write_onnx(content: bytes, wxfilename: str) -> None:
    with open_output(wxfilename) as stream:
        stream.write(content)
    _log.info("Wrote %d bytes to %s", len(content), output_name(wxfilename))

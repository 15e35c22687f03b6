"""The options of inference. This module imports nothing heavy, so that a program can declare its flags from it."""

from typing import NamedTuple


class InferenceOptions(NamedTuple):
    """Each is the flag of `nnet-compute` with the same name."""

    frame_subsampling_factor: int = 1
    frames_per_chunk: int = 50
    extra_left_context: int = 0
    extra_right_context: int = 0
    extra_left_context_initial: int = -1
    extra_right_context_final: int = -1
    online_ivector_period: int = 0
    use_priors: bool = False
    acoustic_scale: float = 1.0
    apply_exp: bool = False


# The least and the greatest value, where there is one.
INFERENCE_LIMITS: dict[str, tuple[float | None, float | None]] = {
    "frame_subsampling_factor": (1, 10000),
    "frames_per_chunk": (1, 10**7),
    "extra_left_context": (0, 10**6),
    "extra_right_context": (0, 10**6),
    "extra_left_context_initial": (None, 10**6),
    "extra_right_context_final": (None, 10**6),
    "online_ivector_period": (0, None),
}

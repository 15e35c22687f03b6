"""Filterbank and MFCC features, as Kaldi computes them."""

import logging
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import kaldi_native_fbank
import numpy as np
from numpy.typing import NDArray

from nnet.data.audio import Audio
from nnet.errors import NnetError, located
from nnet.io import text

logger = logging.getLogger(__name__)

# The longest frame, in samples: 5 seconds at 192 kHz. The mel filters take memory in proportion.
_LONGEST_FRAME = 1 << 20


@dataclass(frozen=True)
class FeatureOptions:
    """Each field is the option of nnet-compute-feats with the same name. None is the feature type's default."""

    feature_type: str
    sample_frequency: float
    frame_length: float
    frame_shift: float
    dither: float
    preemphasis_coefficient: float
    remove_dc_offset: bool
    window_type: str
    blackman_coeff: float
    round_to_power_of_two: bool
    snip_edges: bool
    num_mel_bins: int
    low_freq: float
    high_freq: float
    energy_floor: float
    raw_energy: bool
    htk_compat: bool
    subtract_mean: bool
    channel: int
    min_duration: float
    use_energy: bool | None
    use_log_fbank: bool | None
    use_power: bool | None
    num_ceps: int | None
    cepstral_lifter: float | None

    def __post_init__(self) -> None:
        length, shift = (self._samples(milliseconds) for milliseconds in (self.frame_length, self.frame_shift))
        if not (2 <= length <= _LONGEST_FRAME and 1 <= shift <= _LONGEST_FRAME):
            raise NnetError(
                f"--frame-length and --frame-shift come to {length:g} and {shift:g} samples at --sample-frequency; "
                f"they need at least 2 and 1, and at most {_LONGEST_FRAME}"
            )
        if length % 2 and not self.round_to_power_of_two:
            raise NnetError(f"--round-to-power-of-two=false needs an even number of samples a frame, not {length:g}")
        if self.num_mel_bins > length:
            raise NnetError(f"--num-mel-bins={self.num_mel_bins} is too many for frames of {length:g} samples")
        foreign = ("num_ceps", "cepstral_lifter") if self.feature_type == "fbank" else ("use_log_fbank", "use_power")
        for name in self.given().keys() & foreign:
            raise NnetError(f"--{name.replace('_', '-')} does not apply to --feature-type={self.feature_type}")

    def given(self) -> dict[str, Any]:
        """Those of the options that depend on the feature type which are not left to its default."""
        names = ("use_energy", "use_log_fbank", "use_power", "num_ceps", "cepstral_lifter")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _samples(self, milliseconds: float) -> float:
        return float(np.floor(self.sample_frequency * 0.001 * np.float32(milliseconds).item()))


class FeatureExtractor:
    """Turns utterances into matrices of (frame, feature)."""

    def __init__(self, options: FeatureOptions) -> None:
        self._options = options
        frames = kaldi_native_fbank.FrameExtractionOptions(
            samp_freq=options.sample_frequency,
            frame_length_ms=options.frame_length,
            frame_shift_ms=options.frame_shift,
            dither=0,  # The library's dither cannot be seeded.
            preemph_coeff=options.preemphasis_coefficient,
            remove_dc_offset=options.remove_dc_offset,
            window_type=options.window_type,
            blackman_coeff=options.blackman_coeff,
            round_to_power_of_two=options.round_to_power_of_two,
            snip_edges=options.snip_edges,
        )
        if options.feature_type == "fbank":
            self._stream_type, settings_type = kaldi_native_fbank.OnlineFbank, kaldi_native_fbank.FbankOptions
        else:
            self._stream_type, settings_type = kaldi_native_fbank.OnlineMfcc, kaldi_native_fbank.MfccOptions
        self._settings = settings_type(
            frames,
            kaldi_native_fbank.MelBanksOptions(options.num_mel_bins, options.low_freq, options.high_freq),
            energy_floor=options.energy_floor,
            raw_energy=options.raw_energy,
            htk_compat=options.htk_compat,
            **options.given(),
        )
        try:
            self._stream_type(self._settings)
        except ValueError as error:
            raise NnetError(f"the feature options do not fit together: {error}") from None

    def compute_all(self, utterances: Iterable[tuple[str, Audio]]) -> Iterator[tuple[str, float, NDArray[np.float32]]]:
        """The key, duration and features of each utterance that is long enough."""
        for key, audio in utterances:
            if audio.duration < self._options.min_duration:
                logger.warning("Skipping %s: %g s is below --min-duration", key, audio.duration)
                continue
            with located(f"utterance '{key}'"):
                features = self._compute(self._waveform(key, audio))
            if not len(features):
                logger.warning("%s is too short for one frame, so its matrix is empty", key)
            yield key, audio.duration, features

    def _waveform(self, key: str, audio: Audio) -> NDArray[np.float32]:
        """The chosen channel, dithered."""
        options = self._options
        if audio.rate != options.sample_frequency:
            raise NnetError(
                f"the audio is sampled at {audio.rate} Hz, but --sample-frequency is {options.sample_frequency:g}: "
                "change the option, or resample with a command in wav.scp"
            )
        if options.channel == -1 and audio.samples.shape[1] > 1:
            logger.warning("%s has %d channels and --channel is not given: using 0", key, audio.samples.shape[1])
        samples = np.ascontiguousarray(audio.channel(max(options.channel, 0)).samples[:, 0])
        if not options.dither:
            return samples
        # Seeded by the key, so that an utterance's features do not depend on how a corpus is ordered or split.
        noise = np.random.default_rng(zlib.crc32(text.encode(key))).standard_normal(len(samples), np.float32)
        return samples + np.float32(options.dither) * noise

    def _compute(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        stream = self._stream_type(self._settings)
        # The library takes samples one Python object at a time, which a memoryview makes quicker than an array does.
        stream.accept_waveform(self._options.sample_frequency, samples.data)
        stream.input_finished()
        features = np.array([stream.get_frame(frame) for frame in range(stream.num_frames_ready)], np.float32)
        features = features.reshape(-1, stream.dim)
        if self._options.subtract_mean and len(features):
            features -= features.mean(axis=0, dtype=np.float64)
        return features

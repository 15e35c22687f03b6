"""Filterbank and MFCC features, as Kaldi computes them.

kaldi-native-fbank designs the window and the mel filters. NumPy applies them to blocks of frames, which is several
times as fast as that library's frame-by-frame extractors, and lets the dither be seeded.
"""

import logging
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import kaldi_native_fbank
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from nnet.data.audio import Audio
from nnet.errors import NnetError, located
from nnet.io import text

logger = logging.getLogger(__name__)

Floats = NDArray[np.float32]

_LONGEST_FRAME = 1 << 15  # In samples. The mel filters are a dense matrix with half as many rows.
_BLOCK_SAMPLES = 1 << 15  # A block of frames and its spectra stay in the cache.
_EPSILON = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class FeatureOptions:
    """Each field is the option of nnet-compute-feats with the same name."""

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
    vtln_warp: float
    vtln_low: float
    vtln_high: float
    use_energy: bool | None  # None: only for MFCCs.
    energy_floor: float
    raw_energy: bool
    htk_compat: bool
    use_log_fbank: bool
    use_power: bool
    num_ceps: int
    cepstral_lifter: float
    subtract_mean: bool
    channel: int
    min_duration: float

    def __post_init__(self) -> None:
        length, shift = self.samples(self.frame_length), self.samples(self.frame_shift)
        if not (2 <= length <= _LONGEST_FRAME and shift >= 1):
            raise NnetError(
                f"--frame-length and --frame-shift come to {length:g} and {shift:g} samples at --sample-frequency; "
                f"the length must be from 2 to {_LONGEST_FRAME}, and the shift at least 1"
            )
        if length % 2 and not self.round_to_power_of_two:
            raise NnetError(f"--round-to-power-of-two=false needs an even number of samples a frame, not {length}")
        if self.num_mel_bins > length:
            raise NnetError(f"--num-mel-bins={self.num_mel_bins} is too many for frames of {length} samples")
        if self.feature_type == "mfcc" and self.num_ceps > self.num_mel_bins:
            raise NnetError(f"--num-ceps={self.num_ceps} is more than --num-mel-bins={self.num_mel_bins}")

    def samples(self, milliseconds: float) -> int:
        """Kaldi holds both options as float32, which decides how the product is rounded down."""
        rate, time = np.array([self.sample_frequency, milliseconds], np.float32).tolist()
        return int(rate * 0.001 * time)


def _design_filters(options: FeatureOptions) -> tuple[Floats, Floats]:
    """The window, and the mel filters as a matrix of (FFT bin, mel bin)."""
    frames = kaldi_native_fbank.FrameExtractionOptions(
        samp_freq=options.sample_frequency,
        frame_length_ms=options.frame_length,
        window_type=options.window_type,
        blackman_coeff=options.blackman_coeff,
        round_to_power_of_two=options.round_to_power_of_two,
    )
    bins = kaldi_native_fbank.MelBanksOptions(
        options.num_mel_bins, options.low_freq, options.high_freq, options.vtln_low, options.vtln_high
    )
    try:
        filters = kaldi_native_fbank.MelBanks(bins, frames, options.vtln_warp).get_matrix()
    except ValueError as error:
        raise NnetError(f"the options do not give usable mel filters: {error}") from None
    window = kaldi_native_fbank.FeatureWindowFunction(frames).window
    return np.array(window, np.float32), np.ascontiguousarray(filters.T, np.float32)


def _cepstral_transform(options: FeatureOptions) -> Floats:
    """The orthonormal DCT and the lifter, as a matrix of (mel bin, coefficient)."""
    count, lifter = options.num_mel_bins, options.cepstral_lifter
    orders = np.arange(options.num_ceps)
    transform: NDArray[np.float64] = np.cos(np.pi / count * np.outer(np.arange(count) + 0.5, orders))
    transform *= np.sqrt(2 / count)
    if not options.htk_compat:
        transform[:, 0] /= np.sqrt(2)
    if lifter:
        transform *= 1 + lifter / 2 * np.sin(np.pi * orders / lifter)
    return transform.astype(np.float32)


class FeatureExtractor:
    """Turns utterances into matrices of (frame, feature)."""

    def __init__(self, options: FeatureOptions) -> None:
        self._options = options
        self._window, self._filters = _design_filters(options)
        is_mfcc = options.feature_type == "mfcc"
        self._transform = _cepstral_transform(options) if is_mfcc else None
        self._use_energy = is_mfcc if options.use_energy is None else options.use_energy

    def compute_all(self, utterances: Iterable[tuple[str, Audio]]) -> Iterator[tuple[str, float, Floats]]:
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

    def _waveform(self, key: str, audio: Audio) -> Floats:
        """The chosen channel, dithered."""
        options = self._options
        if audio.rate != options.sample_frequency:
            raise NnetError(
                f"the audio is sampled at {audio.rate} Hz, but --sample-frequency is {options.sample_frequency:g}: "
                "change the option, or resample with a command in wav.scp"
            )
        if options.channel == -1 and audio.samples.shape[1] > 1:
            logger.warning("%s has %d channels and --channel is not given: using 0", key, audio.samples.shape[1])
        samples = audio.channel(max(options.channel, 0)).samples[:, 0]
        if not options.dither:
            return samples
        # Seeded by the key, so that an utterance's features do not depend on how a corpus is ordered or split.
        noise = np.random.default_rng(zlib.crc32(text.encode(key))).standard_normal(len(samples), np.float32)
        noise *= options.dither
        noise += samples
        return noise

    def _compute(self, samples: Floats) -> Floats:
        frames = self._frames(samples)
        if not len(frames):
            return np.empty((0, 0), np.float32)
        step = _BLOCK_SAMPLES // len(self._window)
        features = np.concatenate([self._block(frames[first : first + step]) for first in range(0, len(frames), step)])
        if self._options.subtract_mean:
            features -= features.mean(axis=0, dtype=np.float64)
        return features

    def _frames(self, samples: Floats) -> Floats:
        """Overlapping rows of (frame, sample)."""
        length, shift = len(self._window), self._options.samples(self._options.frame_shift)
        snip = self._options.snip_edges
        count = 1 + (len(samples) - length) // shift if snip else (len(samples) + shift // 2) // shift
        if count <= 0:
            return np.empty((0, length), np.float32)
        if not snip:
            # Frames are centred on the middle of each shift, and the audio is mirrored at both ends.
            samples = np.pad(samples, length, "symmetric")[length + shift // 2 - length // 2 :]
        return sliding_window_view(samples, length)[::shift][:count]

    def _block(self, frames: Floats) -> Floats:
        options = self._options
        if options.remove_dc_offset:
            frames = frames - frames.mean(axis=1, keepdims=True)
        padded = np.zeros((len(frames), 2 * (len(self._filters) - 1)), np.float32)
        windowed = padded[:, : len(self._window)]
        np.multiply(frames[:, :-1], -options.preemphasis_coefficient, out=windowed[:, 1:])
        windowed[:, 0] = -options.preemphasis_coefficient * frames[:, 0]
        windowed += frames
        windowed *= self._window

        spectra = np.fft.rfft(padded)
        power = np.square(spectra.real) + np.square(spectra.imag)
        features: Floats = (power if options.use_power else np.sqrt(power)) @ self._filters
        if options.use_log_fbank:
            features = np.log(np.maximum(features, _EPSILON))
        if self._transform is not None:
            features = features @ self._transform
        if self._use_energy:
            measured = frames if options.raw_energy else windowed
            energy = np.log(np.maximum(np.vecdot(measured, measured), max(options.energy_floor, _EPSILON)))
            # Energy joins a filterbank, and takes the place of C0.
            features = np.column_stack([energy, features if self._transform is None else features[:, 1:]])
        if options.htk_compat and (self._use_energy or self._transform is not None):
            features = np.roll(features, -1, axis=1)
        return features

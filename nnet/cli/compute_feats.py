"""nnet-compute-feats."""

import logging
from contextlib import ExitStack, closing
from typing import Any

import click
from click.core import ParameterSource

from nnet.cli.program import argument, no_effect, option, program, progress, refused
from nnet.errors import NnetError

logger = logging.getLogger(__name__)

_WINDOWS = ("povey", "hamming", "hanning", "rectangular", "sine", "blackman")
_NO_RESAMPLING = "resample with a command in wav.scp, such as 'sox a.wav -r 16000 -t wav - |'"
_OWN_OPTIONS = {"fbank": ("use-log-fbank", "use-power"), "mfcc": ("num-ceps", "cepstral-lifter")}


def _refuse_other_types_options(feature_type: str) -> None:
    """Kaldi has a program for each type, so an option of the other one means that --feature-type was forgotten."""
    source = click.get_current_context().get_parameter_source
    for owner, names in _OWN_OPTIONS.items():
        for name in names:
            if owner != feature_type and source(name.replace("-", "_")) != ParameterSource.DEFAULT:
                raise NnetError(f"--{name} does not apply to --feature-type={feature_type}")


@program(
    "nnet-compute-feats --num-mel-bins=40 scp:wav.scp ark,scp:feats.ark,feats.scp",
    "nnet-compute-feats --feature-type=mfcc --config=mfcc.conf --segments=segments scp:wav.scp ark:feats.ark",
)
@option("feature-type", "fbank", "As compute-fbank-feats or compute-mfcc-feats.", choices=("fbank", "mfcc"))
@option("compress", False, "Write compressed matrices, of about a byte a value.")
@option("write-utt2dur", "", "Table to write each utterance's duration in seconds to.")
@option("segments", "", "File with lines of UTTERANCE RECORDING START END [CHANNEL], in seconds.")
@option("min-segment-length", 0.1, "Skip shorter segments, in seconds.", minimum=0)
@option("max-overshoot", 0.5, "Seconds by which a segment may pass the end of its recording.", minimum=0)
@option("min-duration", 0.0, "Skip shorter utterances, in seconds.")
@option("channel", -1, "Channel to use, from 0; -1 expects only one.", minimum=-1)
@option("sample-frequency", 16000.0, "The audio's sample rate, in Hz.", minimum=1, maximum=1e9)
@option("frame-length", 25.0, "In milliseconds.", minimum=0, maximum=1e9)
@option("frame-shift", 10.0, "In milliseconds.", minimum=0, maximum=1e9)
@option("snip-edges", True, "Keep only frames that lie wholly inside the audio; otherwise mirror its ends.")
@option("dither", 1.0, "Standard deviation of added noise, in steps of a 16-bit sample. It is the same on each run.")
@option("remove-dc-offset", True, "Subtract each frame's mean.")
@option("preemphasis-coefficient", 0.97, "Part of the previous sample to subtract.", minimum=0, maximum=1)
@option("window-type", "povey", "Shape of the window.", choices=_WINDOWS)
@option("blackman-coeff", 0.42, "Constant term of the Blackman window.")
@option("round-to-power-of-two", True, "Pad frames to a power of two for the FFT.")
@option("num-mel-bins", 23, "Number of triangular filters.", minimum=3)
@option("low-freq", 20.0, "Lower edge of the filters, in Hz.", minimum=0)
@option("high-freq", 0.0, "Upper edge of the filters, in Hz; if not positive, relative to the Nyquist frequency.")
@option("vtln-warp", 1.0, "Factor by which vocal tract length normalisation warps frequencies.", minimum=0.01)
@option("vtln-low", 100.0, "Where the warp starts, in Hz.")
@option("vtln-high", -500.0, "Where the warp ends, in Hz; if negative, relative to the Nyquist frequency.")
@option("use-energy", None, "fbank: add log energy (default false). mfcc: put it for C0 (default true).", type=bool)
@option("energy-floor", 0.0, "Lowest energy; useful with --dither=0.")
@option("raw-energy", True, "Measure energy before pre-emphasis and windowing.")
@option("htk-compat", False, "Put energy or C0 last, and scale C0 by the root of 2.")
@option("use-log-fbank", True, "fbank only: take the logarithm.")
@option("use-power", True, "fbank only: filter the power, not the magnitude.")
@option("num-ceps", 13, "mfcc only: number of coefficients, with C0.", minimum=1)
@option("cepstral-lifter", 22.0, "mfcc only: scaling of the coefficients; 0 for none.")
@option("subtract-mean", False, "Subtract each utterance's mean.")
@refused("allow-downsample", False, _NO_RESAMPLING)
@refused("allow-upsample", False, _NO_RESAMPLING)
@refused("output-format", "kaldi")
@refused("vtln-map", "")
@refused("utt2spk", "")
@no_effect("debug-mel", "max-feature-vectors")
@argument("wav-rspecifier")
@argument("feats-wspecifier")
def command(
    wav_rspecifier: str,
    feats_wspecifier: str,
    compress: bool,
    write_utt2dur: str,
    segments: str,
    min_segment_length: float,
    max_overshoot: float,
    **options: Any,
) -> None:
    """Compute filterbank or MFCC features from audio.

    The audio may be WAV, FLAC, Ogg or anything else that libsndfile reads, in files or from commands.
    """
    try:
        from nnet.data.audio import AUDIO, read_segments
        from nnet.data.features import FeatureExtractor, FeatureOptions
    except (ImportError, OSError) as error:
        raise NnetError(f"{error}: install the 'feats' extra, with `pip install '.[feats]'` in the checkout") from None
    from nnet.io import compressed
    from nnet.io.codecs import REAL, STORED_MATRIX
    from nnet.io.tables import TableWriter, read_table

    _refuse_other_types_options(options["feature_type"])
    extractor = FeatureExtractor(FeatureOptions(**options))
    if segments:
        utterances = read_segments(wav_rspecifier, segments, min_segment_length, max_overshoot)
    else:
        utterances = read_table(wav_rspecifier, AUDIO)
    count, seconds = 0, 0.0
    with ExitStack() as stack:
        durations = stack.enter_context(TableWriter(write_utt2dur, REAL)) if write_utt2dur else None
        writer = stack.enter_context(TableWriter(feats_wspecifier, STORED_MATRIX))
        stack.enter_context(closing(utterances))
        for key, duration, features in progress(extractor.compute_all(utterances), "utterances"):
            writer.write(key, compressed.compress(features) if compress and len(features) else features)
            if durations:
                durations.write(key, duration)
            count, seconds = count + 1, seconds + duration
        if not count:
            raise NnetError(f"{wav_rspecifier} gave no utterance to compute features for")
    logger.info("Done %d utterances, %.1f seconds of audio.", count, seconds)

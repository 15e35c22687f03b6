"""Tables of audio (wav.scp), and the segments files that cut them into utterances."""

import io
import logging
import math
import struct
from collections.abc import Generator
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import soundfile
from numpy.typing import NDArray

from nnet.errors import NnetError, located
from nnet.io.codecs import Codec
from nnet.io.files import input_name, read_lines
from nnet.io.specifiers import parse_rspecifier
from nnet.io.tables import RandomAccessTable
from nnet.io.tokens import Reader, Writer

logger = logging.getLogger(__name__)

_FULL_SCALE = 32768
_CHUNK_HEADER = struct.Struct("<4sI")
# What programs that write to a pipe put for a length they do not know yet.
_UNKNOWN_SIZES = (0, 0x7FFFF000, 0xFFFFFFFF)


@dataclass(frozen=True)
class Audio:
    samples: NDArray[np.float32]  # (time, channel), on the scale of 16-bit integers whatever the file's format.
    rate: int

    @property
    def duration(self) -> float:
        return len(self.samples) / self.rate

    def channel(self, index: int) -> "Audio":
        if index >= self.samples.shape[1]:
            raise NnetError(f"there is no channel {index}: the audio has {self.samples.shape[1]}, counted from 0")
        return Audio(self.samples[:, index : index + 1], self.rate)


def _read_to_end(reader: Reader) -> bytes:
    pieces = []
    while reader.fill(1):
        pieces.append(reader.raw(len(reader.buffer) - reader.position))
    return b"".join(pieces)


def _read_wave_file(reader: Reader) -> bytes:
    """One WAV file, with true lengths in its header.

    libsndfile would accept a truncated file, and could not tell where one ends inside an archive.
    """
    reader.raw(_CHUNK_HEADER.size)
    pieces = [reader.raw(len(b"WAVE"))]
    while True:
        name, size = _CHUNK_HEADER.unpack(reader.raw(_CHUNK_HEADER.size))
        if name == b"data":
            break
        pieces += [_CHUNK_HEADER.pack(name, size), reader.raw(size + size % 2)]
    samples = _read_to_end(reader) if size in _UNKNOWN_SIZES else reader.raw(size)
    pieces += [_CHUNK_HEADER.pack(name, len(samples)), samples]
    return b"".join([_CHUNK_HEADER.pack(b"RIFF", sum(map(len, pieces))), *pieces])


def _read_audio(reader: Reader) -> Audio:
    content = _read_wave_file(reader) if reader.peek(4) == b"RIFF" else _read_to_end(reader)
    try:
        samples, rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise NnetError(f"cannot decode this as audio: {error.error_string}") from None
    samples *= _FULL_SCALE
    if not np.isfinite(samples).all():
        raise NnetError("the audio holds samples that are NaN or infinite")
    return Audio(samples, rate)


def _refuse_to_write(writer: Writer, audio: Audio) -> NoReturn:
    raise NnetError("tables of audio can only be read")


AUDIO: Codec[Audio] = Codec(_read_audio, _refuse_to_write)


@dataclass(frozen=True)
class _Segment:
    utterance: str
    recording: str
    start: float
    end: float  # -1 for the end of the recording.
    channel: int | None

    @classmethod
    def parse(cls, line: str) -> "_Segment":
        try:
            utterance, recording, start, end, *rest = line.split()
            (channel,) = map(int, rest) if rest else [None]
            segment = cls(utterance, recording, float(start), float(end), channel)
        except ValueError:
            raise NnetError(f"expected UTTERANCE RECORDING START END [CHANNEL], found '{line.strip()}'") from None
        if not 0 <= segment.start < (math.inf if segment.end == -1 else segment.end):
            raise NnetError(f"the times {start} to {end} do not make a segment")
        if channel is not None and channel < 0:
            raise NnetError(f"the channel {channel} is negative")
        return segment

    def cut(self, audio: Audio, max_overshoot: float) -> Audio:
        if self.start > audio.duration or self.end > audio.duration + max_overshoot:
            raise NnetError(f"the segment goes beyond the end of '{self.recording}', at {audio.duration:g} s")
        end = audio.duration if self.end == -1 else min(self.end, audio.duration)
        piece = Audio(audio.samples[int(self.start * audio.rate + 0.5) : int(end * audio.rate + 0.5)], audio.rate)
        return piece if self.channel is None else piece.channel(self.channel)


def read_segments(
    rspecifier: str, segments: str, min_length: float, max_overshoot: float
) -> Generator[tuple[str, Audio], None, None]:
    """The utterances that the file `segments` marks in a table of recordings. Lengths are in seconds."""
    permissive = parse_rspecifier(rspecifier).permissive
    lines = read_lines(segments)
    with RandomAccessTable(rspecifier, AUDIO) as recordings:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            with located(f"{input_name(segments)}: line {number}"):
                segment = _Segment.parse(line)
                if permissive and segment.recording not in recordings:
                    logger.warning("Skipping %s: there is no recording %s", segment.utterance, segment.recording)
                    continue
                audio = segment.cut(recordings[segment.recording], max_overshoot)
            if audio.duration < min_length:
                logger.warning("Skipping %s: %g s is below --min-segment-length", segment.utterance, audio.duration)
            else:
                yield segment.utterance, audio

"""Join a corpus's words into utterances of several digits, in DIRECTORY/{train,test_seen,test_unseen}."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import soundfile

SAMPLE_RATE = 8000
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
PARTS = ["train", "test_seen", "test_unseen"]
NAME = re.compile(r"([0-9])_(\w+)_([0-9]+)", re.ASCII)


class Word(NamedTuple):
    digit: int
    speaker: str
    take: int
    samples: np.ndarray


def read_audio(path):
    try:
        samples, rate = soundfile.read(path, dtype="int16")
    except soundfile.LibsndfileError as error:
        raise click.ClickException(f"{path}: {error.error_string}") from None
    if rate != SAMPLE_RATE or samples.ndim != 1:
        raise click.ClickException(f"{path} must have one channel at {SAMPLE_RATE} Hz")
    return samples


def named_word(name, samples):
    digit, speaker, take = NAME.fullmatch(name).groups()
    return Word(int(digit), speaker, int(take), samples)


def read_voices(folder):
    """The words of one half of the synthetic corpus, which has a file for each voice."""
    voices = {path.stem: read_audio(path) for path in folder.glob("*.ogg")}
    segments = map(str.split, (folder / "segments").read_text(encoding="utf-8-sig").splitlines())
    return [
        named_word(name, voices[voice][round(float(start) * SAMPLE_RATE) : round(float(end) * SAMPLE_RATE)])
        for name, voice, start, end in filter(None, segments)
    ]


def split_corpus(corpus):
    """The words of each part."""
    if (corpus / "train" / "segments").exists():
        seen, unseen = read_voices(corpus / "train"), read_voices(corpus / "test")
        tested_speakers, tested_takes = sorted({word.speaker for word in seen})[::4], {0}
    else:
        folder = corpus / "recordings" if (corpus / "recordings").is_dir() else corpus
        paths = [path for path in sorted(folder.glob("*.wav")) if NAME.fullmatch(path.stem)]
        words = [named_word(path.stem, read_audio(path)) for path in paths]
        # The first speaker by name is held out. Takes 0 to 4 are the official test set.
        tested_speakers, tested_takes = sorted({word.speaker for word in words})[1:], range(5)
        seen = [word for word in words if word.speaker in tested_speakers]
        unseen = [word for word in words if word.speaker not in tested_speakers]
    parts = {"train": [], "test_seen": [], "test_unseen": unseen}
    for word in seen:
        parts["test_seen" if word.speaker in tested_speakers and word.take in tested_takes else "train"].append(word)
    return parts


def utterances(words, random):
    """Names, each with 3 to 7 words of one speaker, whose last utterance may have fewer. Each word is used once."""
    by_speaker = defaultdict(list)
    for index in random.permutation(len(words)):
        by_speaker[words[index].speaker].append(words[index])
    for speaker, remaining in sorted(by_speaker.items()):
        while remaining:
            count = random.integers(3, 8)
            yield f"{speaker}-{len(remaining):05}", remaining[:count]
            del remaining[:count]


def join(words, random):
    """With 50 to 250 ms of faint noise around each word."""
    gaps = [random.normal(0, 8, random.integers(400, 2000)).astype(np.int16) for _ in range(len(words) + 1)]
    return np.concatenate(
        [gaps[0], *(piece for word, gap in zip(words, gaps[1:], strict=True) for piece in (word.samples, gap))]
    )


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def main(corpus, directory):
    parts = split_corpus(corpus)
    if not all(parts.values()):
        raise click.ClickException(
            f"{corpus} needs recordings/DIGIT_SPEAKER_TAKE.wav of two speakers or more, "
            "with takes 0 to 4 for testing and others for training"
        )
    random = np.random.default_rng(0)
    for part in PARTS:
        (directory / part / "wav").mkdir(parents=True, exist_ok=True)
        tables = {name: defaultdict(list) for name in ("wav.scp", "text", "utt2spk", "spk2utt")}
        for name, words in sorted(utterances(parts[part], random), key=lambda pair: pair[0]):
            audio = f"{part}/wav/{name}.wav"  # relative to DIRECTORY, where the recipe runs
            soundfile.write(directory / audio, join(words, random), SAMPLE_RATE)
            tables["wav.scp"][name].append(audio)
            tables["text"][name] += [DIGITS[word.digit] for word in words]
            tables["utt2spk"][name].append(words[0].speaker)
            tables["spk2utt"][words[0].speaker].append(name)
        for name, table in tables.items():
            (directory / part / name).write_text("".join(f"{key} {' '.join(row)}\n" for key, row in table.items()))


if __name__ == "__main__":
    main()

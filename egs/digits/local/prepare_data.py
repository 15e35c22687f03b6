"""List a corpus's audio in DIRECTORY/train and DIRECTORY/test. Utterances are named DIGIT_SPEAKER_TAKE."""

import re
import shutil
from pathlib import Path

import click

# The official split of the Free Spoken Digit Dataset.
TEST_TAKES = range(5)


def find_recordings(corpus):
    """The audio files of each part: one for each voice in the synthetic corpus, one for each word in the real one."""
    if (corpus / "train" / "segments").exists():
        return {part: sorted((corpus / part).glob("*.ogg")) for part in ("train", "test")}
    recordings = {"train": [], "test": []}
    folder = corpus / "recordings" if (corpus / "recordings").is_dir() else corpus
    for path in sorted(folder.glob("*.wav")):
        if name := re.fullmatch(r"[0-9]_\S+_([0-9]+)", path.stem):
            recordings["test" if int(name[1]) in TEST_TAKES else "train"].append(path)
    return recordings


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def main(corpus, directory):
    recordings = find_recordings(corpus)
    if not all(recordings.values()):
        raise click.ClickException(
            f"{corpus} needs recordings/DIGIT_SPEAKER_TAKE.wav, with takes 0 to 4 for testing and others for training"
        )
    for part, paths in recordings.items():
        folder = directory / part
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "wav.scp").write_text("".join(f"{path.stem} {path}\n" for path in paths), encoding="utf-8")
        if (corpus / part / "segments").exists():
            shutil.copyfile(corpus / part / "segments", folder / "segments")
        else:
            (folder / "segments").unlink(missing_ok=True)


if __name__ == "__main__":
    main()

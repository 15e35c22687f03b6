"""Splits a pronouncing dictionary, and writes its symbol tables and the network's config.

usage: prepare_data.py DICTIONARY DIR

Of the distinct words in sorted order, every tenth is for testing, and one in a hundred for validation.
"""

import re
import sys
from pathlib import Path

from nnet.data.symbols import SENTENCE_END, SENTENCE_START, SymbolTable, read_sentences
from nnet.errors import NnetError

NETWORK = Path(__file__).resolve().parent.parent / "conf" / "network.config"


def read_dictionary(path):
    """Each word's pronunciations. CMUdict writes a second one as `word(2)`."""
    entries = {}
    for place, (word, *phones) in read_sentences(str(path)):
        if not phones:
            raise NnetError(f"{place}: '{word}' has no pronunciation")
        entries.setdefault(re.sub(r"(?<=.)\(\d+\)$", "", word), []).append(phones)
    if len(entries) < 100:
        raise NnetError(f"{path} has {len(entries)} words, and at least 100 are needed")
    return entries


def part_of(number):
    """For words numbered from 1."""
    return "test" if number % 10 == 0 else "valid" if number % 100 == 55 else "train"


def write_lines(path, lines):
    path.write_text("".join(f"{' '.join(line)}\n" for line in lines), encoding="utf-8")


def prepare(dictionary, folder):
    entries = read_dictionary(dictionary)
    letters = SymbolTable.from_text(entries, ["<eps>"])
    phones = SymbolTable.from_text(
        (one for own in entries.values() for one in own), ["<eps>", SENTENCE_START, SENTENCE_END]
    )
    folder.mkdir(parents=True, exist_ok=True)
    letters.write(str(folder / "letters.txt"))
    phones.write(str(folder / "phones.txt"))
    config = NETWORK.read_text().replace("=LETTERS", f"={letters.size}").replace("=PHONES", f"={phones.size}")
    (folder / "network.config").write_text(config)
    for part in ("train", "valid", "test"):
        words = [word for number, word in enumerate(sorted(entries), 1) if part_of(number) == part]
        write_lines(folder / f"{part}.words", ([word, *word] for word in words))
        write_lines(folder / f"{part}.letters", ([word, *word] for word in words for _ in entries[word]))
        write_lines(folder / f"{part}.phones", ([word, *one] for word in words for one in entries[word]))


if __name__ == "__main__":
    try:
        prepare(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute())
    except (NnetError, OSError) as error:
        sys.exit(f"prepare_data.py: {error}")

"""prepare_text.py TEXT DIR: splits a text into DIR/{train,valid,test}.txt, and writes DIR/words.txt.

Of every 20 lines, the 10th and 20th are for testing and the 5th for validation. Words outside the vocabulary become
<unk> here, so that the network and the baseline see the same text.
"""

import re
import sys
from collections import Counter
from pathlib import Path

from nnet.data.symbols import SENTENCE_END, SENTENCE_START, SymbolTable
from nnet.errors import NnetError
from nnet.io.files import input_name, read_lines

UNKNOWN = "<unk>"
RESERVED = ("<eps>", SENTENCE_START, SENTENCE_END, UNKNOWN)
MOST_SYMBOLS = 10000
HELD_OUT = {5: "valid", 10: "test", 20: "test"}
CYCLE = 20
# Whatever lies between white space and punctuation, with any apostrophes inside it.
LETTERS = r"[^\x00-/:-@\[-`{-\xa9\xab-\xbf\u2000-\u206f\u3000-\u3002\s]+"
WORD = re.compile(rf"{LETTERS}(?:['\u2019]{LETTERS})*")


def prepare(text: str, folder: Path) -> None:
    sentences = [words for line in read_lines(text) if (words := WORD.findall(line.lower()))]
    if len(sentences) < CYCLE:
        raise NnetError(f"{input_name(text)} has {len(sentences)} lines with words, and at least {CYCLE} are needed")
    parts: dict[str, list[list[str]]] = {"train": [], "valid": [], "test": []}
    for number, words in enumerate(sentences):
        parts[HELD_OUT.get(number % CYCLE + 1, "train")].append(words)
    # Words seen once are left out, so that both models learn how often unknown words come.
    counts = Counter(word for words in parts["train"] for word in words)
    size = len(RESERVED) + sum(count > 1 for count in counts.values())
    table = SymbolTable.from_text(parts["train"], RESERVED, min(size, MOST_SYMBOLS))
    folder.mkdir(parents=True, exist_ok=True)
    table.write(str(folder / "words.txt"))
    for name, part in parts.items():
        lines = (" ".join(word if word in table.numbers else UNKNOWN for word in words) + "\n" for words in part)
        (folder / f"{name}.txt").write_text("".join(lines), encoding="utf-8")
    sizes = ", ".join(f"{sum(map(len, part))} {name}" for name, part in parts.items())
    print(f"Words: {sizes}; {table.size} symbols")


if __name__ == "__main__":
    try:
        prepare(sys.argv[1], Path(sys.argv[2]))
    except (NnetError, OSError) as error:
        sys.exit(f"{sys.argv[0]}: {error}")

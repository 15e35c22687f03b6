"""kneser_ney.py DIR PART...: trains IRSTLM's 4-gram on DIR/train.txt, and prints its perplexity on each DIR/PART.txt.

The model is interpolated modified Kneser-Ney, unpruned. It is made to predict exactly the words that the network does:

- IRSTLM gives `<unk>` a probability of its own choosing, so ours goes by another name, and is an ordinary word.
- It refuses a vocabulary that has lost its rarest words, so a line of fillers is added to the text.
- What it then gives to its `<unk>`, to `<s>` and to the fillers is handed back to the real words after each history.
"""

import math
import subprocess
import sys
from pathlib import Path

ORDER = 4
START, END, FILLER = b"<s>", b"</s>", b"<filler>"
Ngram = tuple[bytes, ...]


def read_sentences(path: Path) -> list[Ngram]:
    return [(START, *line.split(), END) for line in path.read_bytes().replace(b"<unk>", b"<rare>").splitlines()]


def train(folder: Path) -> Path:
    sentences, text, arpa = read_sentences(folder / "train.txt"), folder / "kneser_ney.txt", folder / "kneser_ney.arpa"
    fillers = [FILLER + b"%d" % number for number in range(len(set().union(*sentences)))]
    text.write_bytes(b"".join(b" ".join(words) + b"\n" for words in [*sentences, fillers]))
    command = ["irstlm", "tlm", f"-tr={text.name}", f"-n={ORDER}", "-lm=ikn", "-bo=no", "-ps=no", f"-o={arpa.name}"]
    if subprocess.run(command, cwd=folder, stdout=sys.stderr).returncode:
        sys.exit("IRSTLM failed; the text may be too short for Kneser-Ney smoothing")
    return arpa


class Model:
    def __init__(self, arpa: Path) -> None:
        self._probabilities: dict[Ngram, float] = {}
        self._backoffs: dict[Ngram, float] = {}
        for line in arpa.read_bytes().splitlines():
            probability, *rest = line.split(b"\t")
            if rest:
                ngram = tuple(rest[0].split())
                self._probabilities[ngram] = 10 ** float(probability)
                if len(rest) > 1:
                    self._backoffs[ngram] = 10 ** float(rest[1])
        words = {ngram[0] for ngram in self._probabilities if len(ngram) == 1}
        self.words = {word for word in words - {START, b"<unk>"} if not word.startswith(FILLER)}
        self._wasted = 1 - sum(self._probabilities[word,] for word in self.words)

    def probability(self, history: Ngram, word: bytes) -> float:
        """No history is followed by the symbols that waste probability, so they all back off to their unigrams."""
        found, weight = None, 1.0
        for start in range(len(history) + 1):
            if found is None and (ngram := (*history[start:], word)) in self._probabilities:
                found = weight * self._probabilities[ngram]
            weight *= self._backoffs.get(history[start:], 1.0)
        if found is None:
            sys.exit(f"the word {word.decode()} is not in the training text")
        return found / (1 - weight * self._wasted)

    def perplexity(self, sentences: list[Ngram]) -> float:
        logarithms = [
            math.log(self.probability(words[max(at - ORDER + 1, 0) : at], words[at]))
            for words in sentences
            for at in range(1, len(words))
        ]
        return math.exp(-math.fsum(logarithms) / len(logarithms))


if __name__ == "__main__":
    model = Model(train(Path(sys.argv[1])))
    print(*(f"{model.perplexity(read_sentences(Path(sys.argv[1], f'{part}.txt'))):g}" for part in sys.argv[2:]))

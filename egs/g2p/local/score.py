"""Word and phone error rates of a lexicon, in percent.

usage: score.py REFERENCE LEXICON

A word is right if it matches any of its references, and its phones are counted against the nearest one.
"""

import sys

from nnet.data.symbols import read_sentences


def distance(first, second):
    row = list(range(len(second) + 1))
    for count, own in enumerate(first, 1):
        above, row = row, [count]
        for at, other in enumerate(second):
            row.append(min(above[at] + (own != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def error_rates(references, hypotheses):
    """A word without a hypothesis counts as one with no phones."""
    nearest = [
        min((distance(hypotheses.get(word, []), phones), len(phones)) for phones in own)
        for word, own in references.items()
    ]
    errors, lengths = zip(*nearest, strict=True)
    return 100 * sum(map(bool, errors)) / len(errors), 100 * sum(errors) / sum(lengths)


if __name__ == "__main__":
    references = {}
    for _, (word, *phones) in read_sentences(sys.argv[1]):
        references.setdefault(word, []).append(phones)
    hypotheses = {word: phones for _, (word, *phones) in read_sentences(sys.argv[2])}
    print("wer={:.2f} per={:.2f}".format(*error_rates(references, hypotheses)))

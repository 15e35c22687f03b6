"""Write, as text in DIRECTORY, the symbols, topologies, lexicon and grammar for any sequence of LEXICON's words."""

import math
from pathlib import Path

import click

SILENCE = 1
HALF = math.log(2)  # the cost of a probability of 0.5


def topology(states, phones):
    """The same left-to-right HMM for every phone. Each state is given by its pdf classes."""
    return [
        "<Topology> <TopologyEntry>",
        f"<ForPhones> {' '.join(map(str, phones))} </ForPhones>",
        *(
            f"<State> {number} {classes} <Transition> {number} 0.5 <Transition> {number + 1} 0.5 </State>"
            for number, classes in enumerate(states)
        ),
        f"<State> {len(states)} </State>",
        "</TopologyEntry> </Topology>",
    ]


def lexicon_arcs(entries, phones, words):
    """From phones to words. State 0 is before an optional silence, and state 1 is after it."""
    yield f"0 1 0 0 {HALF}"
    yield f"0 1 {SILENCE} 0 {HALF}"
    unused = 2
    for word, *spelling in entries:
        states = [1, *range(unused, unused + len(spelling) - 1), 0]
        unused += len(spelling) - 1
        for position, phone in enumerate(spelling):
            yield f"{states[position]} {states[position + 1]} {phones[phone]} {0 if position else words[word]}"
    yield "1"


def numbered(symbols):
    return {symbol: number for number, symbol in enumerate(["<eps>", *symbols])}


@click.command(help=__doc__)
@click.argument("lexicon", type=click.File(encoding="utf-8-sig"))
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def main(lexicon, directory):
    entries = [line.split() for line in lexicon if line.strip()]
    words = numbered(dict.fromkeys(word for word, *_ in entries))
    phones = numbered(["SIL", *sorted({phone for _, *spelling in entries for phone in spelling})])
    numbers = range(1, len(phones))
    files = {
        "words.txt": [f"{word} {number}" for word, number in words.items()],
        "phones.txt": [f"{phone} {number}" for phone, number in phones.items()],
        "sets.int": numbers,
        "roots.int": [f"shared split {number}" for number in numbers],
        "gmm.topo": topology([f"<PdfClass> {number}" for number in range(3)], numbers),
        "chain.topo": topology(["<ForwardPdfClass> 0 <SelfLoopPdfClass> 1"], numbers),
        "L.txt": lexicon_arcs(entries, phones, words),
        "G.txt": [*(f"0 0 {number} {number} {math.log(len(words))}" for number in range(1, len(words))), "0"],
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (directory / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    main()

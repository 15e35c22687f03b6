"""Where the time of runs goes, by layer and by pass."""

from collections import Counter, defaultdict
from collections.abc import Callable, Set
from itertools import groupby
from weakref import WeakKeyDictionary

from nnet.tensor.listing import aligned
from nnet.tensor.program import Origin, Program

PHASES = ("forward", "backward", "update")
_MOST_NAMED_LAYERS = 4
_OUTSIDE = {"forward": "(objective)", "backward": "(objective)", "update": "(max-change)"}

Account = tuple[frozenset[str], str]  # layers that were fused, and a phase


class Profile:
    """Runs a program in pieces, each of the neighbouring instructions that serve the same layers and pass."""

    def __init__(self) -> None:
        self.seconds: defaultdict[Account, float] = defaultdict(float)
        self.passes: Counter[Account] = Counter()
        self._ranks: dict[str, int] = {}
        self._pieces: WeakKeyDictionary[Program, list[tuple[Account, Program]]] = WeakKeyDictionary()

    def run(self, program: Program, flags: frozenset[str], timed: Callable[[Program, frozenset[str]], float]) -> None:
        if program not in self._pieces:
            self._pieces[program] = self._cut(program)
        due = [(account, piece) for account, piece in self._pieces[program] if piece.selected(flags)]
        for account, piece in due:
            self.seconds[account] += timed(piece, flags)
        self.passes.update({account for account, _ in due})

    def _cut(self, program: Program) -> list[tuple[Account, Program]]:
        for origin in sorted(set().union(*program.origins), key=lambda origin: origin.rank):
            self._ranks.setdefault(origin.layer, len(self._ranks))
        pairs = zip(map(_account, program.origins), program.instructions, strict=True)
        return [
            (account, Program([instruction for _, instruction in run], program.offsets, 0, program.dtype))
            for account, run in groupby(pairs, lambda pair: pair[0])
        ]

    def lines(self) -> list[str]:
        """A table with a row for each layer or fused group, in the order of the network."""

        def ranks(layers: frozenset[str]) -> list[int]:
            return sorted(self._ranks.get(layer, len(self._ranks)) for layer in layers)

        def times(seconds: list[float]) -> list[str]:
            return [*(f"{1e3 * own:.2f}" if own else "-" for own in seconds), f"{sum(seconds) / total:.1%}"]

        total = sum(self.seconds.values())
        rows = [["Layers", "Forward passes", "Backward passes", "Forward ms", "Backward ms", "Update ms", "Share"]]
        for layers in sorted({layers for layers, _ in self.seconds}, key=lambda own: (ranks(own), sorted(own))):
            names = sorted(layers, key=lambda layer: ranks(frozenset([layer])))
            if len(names) > _MOST_NAMED_LAYERS:
                names = [*names[: _MOST_NAMED_LAYERS - 2], f"{len(names) - _MOST_NAMED_LAYERS + 1} more", names[-1]]
            passes = [str(self.passes[layers, phase] or "-") for phase in PHASES[:2]]
            rows.append([" + ".join(names), *passes, *times([self.seconds.get((layers, p), 0) for p in PHASES])])
        by_phase = [sum(spent for (_, own), spent in self.seconds.items() if own == phase) for phase in PHASES]
        return aligned([*rows, ["Total", "", "", *times(by_phase)]])


def _account(origins: Set[Origin]) -> Account:
    """A backward loop may repeat a little forward work, which does not count."""
    phase = max((origin.phase for origin in origins), key=PHASES.index)
    layers = frozenset(origin.layer for origin in origins if origin.phase == phase and origin.layer)
    return layers or frozenset([_OUTSIDE[phase]]), phase

"""Random graphs and chain examples, a small chain network, and a plain forward-backward to compare with."""

from pathlib import Path

import numpy as np

from nnet.data.chain import ChainSupervision
from nnet.data.examples import Example, ExampleIo
from nnet.io.fst import Arcs, arcs_of

FIXTURES = Path(__file__).parent / "fixtures" / "chain"
KINDS = ("constrained", "end-to-end")
PDFS, INPUT_DIM = 9, 5
FLAGS = ("--leaky-hmm-coefficient=0.1", "--xent-regularize=0.1", "--l2-regularize=0.01")

CONFIG = f"""
input-node name=input dim={INPUT_DIM}
component name=affine type=NaturalGradientAffineComponent input-dim={3 * INPUT_DIM} output-dim=12 l2-regularize=0.01
component name=tanh type=TanhComponent dim=12
component name=norm type=BatchNormComponent dim=12
component name=top type=NaturalGradientAffineComponent input-dim=12 output-dim={PDFS} max-change=0.75
component name=other type=NaturalGradientAffineComponent input-dim=12 output-dim={PDFS}
component name=xent.norm type=BatchNormComponent dim=12
component name=xent type=NaturalGradientAffineComponent input-dim=12 output-dim={PDFS} learning-rate-factor=5
component name=softmax type=LogSoftmaxComponent dim={PDFS}
component-node name=affine component=affine input=Append(Offset(input, -1), input, Offset(input, 1))
component-node name=tanh component=tanh input=affine
component-node name=norm component=norm input=tanh
component-node name=top component=top input=norm
component-node name=other component=other input=norm
component-node name=xent.norm component=xent.norm input=tanh
component-node name=xent component=xent input=xent.norm
component-node name=softmax component=softmax input=xent
output-node name=output input=top
output-node name=output-xent input=softmax
output-node name=output-1 input=other
output-node name=output-1-xent input=softmax
"""


def random_graph(random, states, pdfs=PDFS, arcs_a_state=3):
    """With cycles. Each state leads to the next, and the last is final. Nothing leads back to the start."""
    own = np.arange(states)
    sources = np.repeat(own, arcs_a_state)
    targets = np.column_stack([own, (own + 1) % states, random.integers(states, size=(states, arcs_a_state - 2))])
    labels = random.permutation(np.arange(len(sources)) % pdfs + 1)
    final_costs = np.where((own == states - 1) | (random.random(states) < 0.3), random.random(states), np.inf)
    return Arcs(
        sources, np.maximum(targets.ravel(), 1), labels, random.uniform(0.5, 2, len(sources)), final_costs
    ).packed()


def random_lattice(random, frames, pdfs=PDFS, most_states=3):
    """Constrained supervision: the states of each frame all lead to those of the next."""
    ends = np.cumsum([0, 1, *random.integers(1, most_states + 1, frames)])
    pairs = [(a, b) for t in range(frames) for a in range(*ends[t : t + 2]) for b in range(*ends[t + 1 : t + 3])]
    sources, targets = np.array(pairs).T
    final_costs = np.where(np.arange(ends[-1]) >= ends[-2], random.random(ends[-1]), np.inf)
    labels = random.integers(1, pdfs + 1, len(pairs))
    return Arcs(sources, targets, labels, random.uniform(0, 3, len(pairs)), final_costs).packed()


def path_through(arcs, state, frames, random):
    """Constrained supervision that is one random walk through a graph."""
    taken = []
    for _ in range(frames):
        taken.append(random.choice(np.flatnonzero(arcs.sources == state)))
        state = arcs.targets[taken[-1]]
    final_costs = np.append(np.full(frames, np.inf), 0)
    return Arcs(np.arange(frames), np.arange(frames) + 1, arcs.labels[taken], arcs.costs[taken], final_costs).packed()


def random_fsts(random, kind, sequences, frames, pdfs=PDFS):
    if kind == "constrained":
        return [random_lattice(random, frames, pdfs) for _ in range(sequences)]
    return [random_graph(random, random.integers(2, frames + 2), pdfs) for _ in range(sequences)]


def chain_example(random, outputs, frames, pdfs, input_dim, is_end_to_end, step=3, context=3, weight=1.0):
    """`outputs` has the FST of each sequence, by name."""
    sequences = len(next(iter(outputs.values())))
    times = range(-context, (frames - 1) * step + context + 1)
    indexes = np.array([(n, t, 0) for n in range(sequences) for t in times], np.int32)
    io = [ExampleIo("input", indexes, random.standard_normal((len(indexes), input_dim), np.float32))]
    for name, fsts in outputs.items():
        indexes = np.array([(n, t * step, 0) for t in range(frames) for n in range(sequences)], np.int32)
        alignment = random.integers(pdfs, size=frames).tolist() if is_end_to_end and sequences == 1 else []
        weights, by_frame = np.full(sequences, weight, np.float32), random.random(len(indexes), np.float32)
        supervision = ChainSupervision(weights, frames, pdfs, is_end_to_end, fsts, alignment, by_frame)
        io.append(ExampleIo(name, indexes, supervision))
    return Example(io)


def random_chain_example(random, kind, sequences=1, frames=6, names=("output",), pdfs=PDFS, weight=1.0):
    """For the network of CONFIG."""
    outputs = {name: random_fsts(random, kind, sequences, frames, pdfs) for name in names}
    return chain_example(random, outputs, frames, pdfs, INPUT_DIM, kind == "end-to-end", weight=weight)


def forward_backward(fst, scores, initial=None, leak=0.0):
    """The log-likelihood and the posteriors of one sequence. With `initial` probabilities, every state is final."""
    (sources, targets, labels, costs, final_costs), _ = arcs_of([fst])
    states = len(final_costs)
    with np.errstate(divide="ignore"):
        start = np.log(np.eye(states)[0] if initial is None else initial)
        mixing = np.log(np.eye(states) + (0 if initial is None else leak * initial))
    end = -final_costs.astype(float) if initial is None else np.zeros(states)
    gains = scores[:, labels - 1] - costs

    def into(rows, values):
        total = np.full(states, -np.inf)
        np.logaddexp.at(total, rows, values)
        return total

    alphas = [np.logaddexp.reduce(start[:, None] + mixing, 0)]
    for gain in gains:
        alphas.append(np.logaddexp.reduce(into(targets, alphas[-1][sources] + gain)[:, None] + mixing, 0))
    total, beta, posteriors = np.logaddexp.reduce(alphas[-1] + end), end, np.zeros(scores.shape)
    for t in reversed(range(len(scores))):
        onward = gains[t] + np.logaddexp.reduce(mixing + beta, 1)[targets]
        np.add.at(posteriors[t], labels - 1, np.exp(alphas[t][sources] + onward - total))
        beta = into(sources, onward)
    return total, posteriors

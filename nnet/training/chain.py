"""The chain (lattice-free MMI) objective: the log-likelihood of the supervision, less that of all label sequences."""

import logging
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.tracing import Trace
from nnet.components.scope import Mode
from nnet.data.chain import ChainSupervision
from nnet.data.examples import CHAIN_EXAMPLE, ExampleIo
from nnet.errors import NnetError, located
from nnet.model.network import Network
from nnet.tensor.expression import Tensor, concatenate
from nnet.tensor.program import Buffer
from nnet.training.forward_backward import IMPOSSIBLE, OUTPUT_LIMIT, Capacity, Denominator, Numerator
from nnet.training.minibatch import Layout
from nnet.training.objectives import Criterion, Score, Seed, Term

_log = logging.getLogger(__name__)

_FAILED_OBJECTIVE = -10.0  # per frame
_MOST_LOST_POSTERIOR = 2.0  # of a minibatch's first frames, each of which has a total of 1


class ChainOptions(NamedTuple):
    """Each is the flag of `nnet-chain-train` with the same name."""

    leaky_hmm_coefficient: float = 1e-5
    xent_regularize: float = 0.0
    l2_regularize: float = 0.0
    out_of_range_regularize: float = 0.01
    apply_deriv_weights: bool = True


class ChainCriterion(Criterion):
    codec = CHAIN_EXAMPLE

    def __init__(self, denominator: Denominator, options: ChainOptions) -> None:
        self._denominator, self._options = denominator, options
        # The largest so far, by layers and frames. A new size of minibatch starts from it, and so seldom outgrows it.
        self._capacities: dict[tuple[int, int], Capacity] = {}

    def measure(self, network: Network, output: str) -> str:
        return "log-probability"

    def term(self, network: Network, layout: Layout, io: ExampleIo, mode: Mode) -> Term:
        supervision, denominator = _supervision_of(io), self._denominator
        if denominator.columns > (dim := network.dim(io.name)):
            raise NnetError(
                f"{denominator.name} has {denominator.columns} pdfs, but the network's '{io.name}' has dimension {dim}"
            )
        xent = f"{io.name}-xent"
        # Fresh statistics must cover the layers under that output too.
        is_counted = mode.store_statistics and not mode.training and xent in network.output_names
        has_xent = bool(self._options.xent_regularize) or is_counted
        if has_xent and xent not in network.output_names:
            raise NnetError(f"--xent-regularize needs an output '{xent}', which the network does not have")
        if has_xent and network.dim(xent) != dim:
            raise NnetError(f"the network's '{xent}' has dimension {network.dim(xent)}, but '{io.name}' has {dim}")
        with located(f"'{io.name}'"):
            needed = Capacity.of(supervision.trellis)
        key = needed.layers, supervision.frames
        self._capacities[key] = Capacity(*map(max, needed, self._capacities.get(key, needed)))
        numerator = Numerator(io.name, supervision.frames, supervision.sequences, self._capacities[key])
        return _ChainTerm([io.name] + [xent] * has_xent, supervision, numerator, denominator, self._options)


class _ChainTerm(Term):
    """The second output, if there is one, learns the numerator's posteriors by cross-entropy."""

    def __init__(
        self,
        outputs: list[str],
        supervision: ChainSupervision,
        numerator: Numerator,
        denominator: Denominator,
        options: ChainOptions,
    ) -> None:
        self.outputs, self._numerator, self._denominator, self._options = outputs, numerator, denominator, options
        self._shape = (supervision.frames, supervision.sequences, supervision.columns)
        self._weights = Buffer(f"{outputs[0]}.weights", (1, supervision.sequences, 1))
        self._derivative_weights = Buffer(f"{outputs[0]}.derivative_weights", (*self._shape[:2], 1))
        # Whether all went well, the l2 term, and each output's objective.
        self._results = Buffer(f"{outputs[0]}.results", (2 + len(outputs),))
        self._weight = 0.0

    def trace(self, trace: Trace) -> list[Seed]:
        options, is_training = self._options, trace.mode.training
        output, *xent = (trace.outputs[name].detach().reshape(*self._shape) for name in self.outputs)
        weights = Tensor.read(trace.graph, self._weights)
        numerator = self._numerator.likelihood(output)
        denominator = self._denominator.likelihood(output, options.leaky_hmm_coefficient)
        objective = ((numerator.log - denominator.log) * weights).total()
        is_sound = objective.is_finite() * ((-numerator.log).max().reshape() < -IMPOSSIBLE / 2)
        squares = (output.square().sum(2) * weights).total() if options.l2_regularize else output.constant(0)
        results = [squares * (-0.5 * options.l2_regularize), objective]
        gradients = []
        if is_training or xent:
            wanted = numerator.posteriors()
            results += [((own * wanted).sum(2) * weights).total() for own in xent]
        if is_training:
            expected = denominator.posteriors()
            lost = expected.slice(0, range(1)).total() - self._shape[1]
            is_sound *= lost.square() < _MOST_LOST_POSTERIOR**2
            excess = output - output.maximum(-OUTPUT_LIMIT).minimum(OUTPUT_LIMIT)
            gradient = (wanted - expected - output * options.l2_regularize) * weights
            gradients = [gradient - excess * options.out_of_range_regularize]
            gradients += [wanted * (weights * options.xent_regularize) for _ in xent]
        concatenate([result.broadcast((1,)) for result in (is_sound, *results)]).store(self._results)
        by_frame = Tensor.read(trace.graph, self._derivative_weights) if options.apply_deriv_weights else 1
        return [
            (trace.outputs[name], is_sound.choose(gradient * by_frame, 0).reshape(*trace.outputs[name].shape))
            for name, gradient in zip(self.outputs, gradients, strict=False)
        ]

    def fits(self, io: ExampleIo) -> bool:
        with located(f"'{io.name}'"):
            return self._numerator.capacity.holds(_supervision_of(io).trellis)

    def write(self, backend: Backend, io: ExampleIo) -> None:
        supervision, denominator = _supervision_of(io), self._denominator
        # A denominator graph may lack the last few pdfs of its tree, but then no supervision made for it has them.
        if (used := int(supervision.trellis.moves.columns.max())) >= denominator.columns:
            raise NnetError(
                f"{denominator.name} has {denominator.columns} pdfs, but '{io.name}' has dimension "
                f"{supervision.columns} and uses pdf {used}"
            )
        by_frame = supervision.derivative_weights
        if not np.isfinite(by_frame).all():
            raise NnetError(f"a derivative weight of '{io.name}' is NaN or infinite")
        self._numerator.write(backend, supervision.trellis)
        backend.write(self._weights, supervision.weights)
        backend.write(self._derivative_weights, by_frame if len(by_frame) else np.ones(len(supervision)))
        self._weight = supervision.frames * float(supervision.weights.sum(dtype=np.float64))

    def scores(self, backend: Backend) -> dict[str, Score]:
        is_sound, penalty, objective, *xent = backend.read(self._results).tolist()
        if is_sound:
            scores = [Score(objective, self._weight, penalty), *(Score(total, self._weight) for total in xent)]
        else:
            _log.warning(
                "Objective function is %g for '%s' and the forward-backward computation failed, setting objective "
                "function to %g per frame. The minibatch gives no derivative.",
                *(-np.inf if objective < IMPOSSIBLE / 2 else objective, self.outputs[0], _FAILED_OBJECTIVE),
            )
            scores = [Score(each * self._weight, self._weight, failures=1) for each in (_FAILED_OBJECTIVE, 0)]
        return dict(zip(self.outputs, scores, strict=False))


def _supervision_of(io: ExampleIo) -> ChainSupervision:
    if not isinstance(io.features, ChainSupervision):
        raise NnetError(f"'{io.name}' is an output of the network, but has no chain supervision")
    return io.features

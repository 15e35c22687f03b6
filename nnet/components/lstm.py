"""The gates and the cell of an LSTM with peepholes, as one component."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnet.components import summaries
from nnet.components.base import UpdatableComponent, rounded_average
from nnet.components.config_line import ConfigLine, parse_integer, parse_real
from nnet.components.fields import (
    AVERAGE,
    DIMENSION,
    NON_NEGATIVE,
    PROPORTION,
    Array,
    Declarer,
    InFile,
    Kind,
    average,
    boolean,
    counter,
    matrix,
    vector,
)
from nnet.components.preconditioning import Estimate, Preconditioning
from nnet.components.scope import Scope
from nnet.components.statistics import RunningAverages
from nnet.components.weights import gaussian
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor, concatenate


class _Curve(NamedTuple):
    """A nonlinearity. Its slope, and the direction in which self-repair moves its input, are functions of its value."""

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    inward: Callable[[Tensor], Tensor]


_SIGMOID = _Curve(Tensor.sigmoid, lambda y: y * (1 - y), lambda y: 1 - 2 * y)
_TANH = _Curve(Tensor.tanh, lambda y: 1 - y * y, lambda y: -y)
CURVES = {
    "i_t_sigmoid": _SIGMOID,
    "f_t_sigmoid": _SIGMOID,
    "c_t_tanh": _TANH,
    "o_t_sigmoid": _SIGMOID,
    "m_t_tanh": _TANH,
}
_PEEPHOLES = ("w_ic", "w_fc", "w_oc")

# Flat, as all statistics are. A file holds a row for each curve.
_curve_averages = Declarer[Array](
    Kind(
        lambda reader: reader.matrix(np.float64).ravel(),
        lambda writer, values: writer.matrix(values.reshape(len(CURVES), -1)),
    )
)


class LstmNonlinearityComponent(UpdatableComponent):
    """From the columns (i, f, g, o, c'), each of `cell_dim`, to (c, m):

        c = sigmoid(f + w_fc c') c' + sigmoid(i + w_ic c') tanh(g),    m = sigmoid(o + w_oc c) tanh(c).

    With `use_dropout`, three last columns scale the gates i, f and o.
    """

    peepholes = matrix(token="<Params>")
    value_avg = _curve_averages(lambda self: np.zeros(len(CURVES) * self.cell_dim))
    deriv_avg = _curve_averages(lambda self: np.zeros(len(CURVES) * self.cell_dim))
    self_repair_config = vector()  # for each curve the lowest healthy slope, then for each the strength of repair
    self_repair_prob = average(lambda self: np.zeros(len(CURVES)))
    use_dropout = boolean(False, in_file=InFile.IF_SET)
    count = counter(0.0)

    examples = (
        "cell-dim=3 self-repair-scale=0",
        "cell-dim=2 use-dropout=true param-stddev=0.5 tanh-self-repair-threshold=0 sigmoid-self-repair-threshold=0",
    )

    @property
    def cell_dim(self) -> int:
        return int(self.peepholes.shape[1])

    @property
    def input_dim(self) -> int:
        return 5 * self.cell_dim + 3 * self.use_dropout

    @property
    def output_dim(self) -> int:
        return 2 * self.cell_dim

    def parameters(self) -> dict[str, Array]:
        return {"peepholes": self.peepholes}

    def preconditioning(self) -> Sequence[Preconditioning]:
        return [Preconditioning(("peepholes",), Estimate(rank=20, update_period=2, num_samples_history=1000.0))]

    def forward(self, scope: Scope) -> Tensor:
        x, size = scope.input(), self.cell_dim
        i, f, g, o, previous = (x.slice(-1, range(start, start + size)) for start in range(0, 5 * size, size))
        peepholes = scope.parameter("peepholes")
        w_ic, w_fc, w_oc = (peepholes.slice(0, range(row, row + 1)) for row in range(len(_PEEPHOLES)))
        saturated = self._saturated(scope) if scope.mode.training else None
        values: list[Tensor] = []

        def squash(argument: Tensor, mask_column: int | None = None) -> Tensor:
            """Applies the next of the curves."""
            number = len(values)
            curve, strength = list(CURVES.values())[number], float(self.self_repair_config[len(CURVES) + number])
            if saturated is not None and strength:
                push = saturated.slice(0, range(number, number + 1)) * strength
                argument = argument.with_gradient((argument, lambda slope: slope + curve.inward(values[number]) * push))
            y = curve.value(argument)
            values.append(y.detach())
            if mask_column is None or not self.use_dropout:
                return y
            return y * x.detach().slice(-1, range(5 * size + mask_column, 5 * size + mask_column + 1))

        input_gate, forget_gate = squash(i + w_ic * previous, 0), squash(f + w_fc * previous, 1)
        cell = forget_gate * previous + input_gate * squash(g)
        output = squash(o + w_oc * cell, 2) * squash(cell)
        if saturated is not None:
            self._store(scope, values, saturated)
        return concatenate([cell, output])

    def _saturated(self, scope: Scope) -> Tensor:
        """[curves, cell_dim]: the units to repair, by the earlier minibatches. With none, that is all of them."""
        slopes, count = scope.statistic("deriv_avg", len(CURVES), self.cell_dim)[0], scope.statistic("count")[0]
        thresholds = slopes.constant(self.self_repair_config[: len(CURVES), None])
        return (slopes * (count / (count + 1)) < thresholds).snapshot()

    def _store(self, scope: Scope, values: list[Tensor], saturated: Tensor) -> None:
        averages = RunningAverages(scope, "count", values[0])
        slopes = [curve.slope(value) for curve, value in zip(CURVES.values(), values, strict=True)]
        for name, parts in (("value_avg", values), ("deriv_avg", slopes)):
            means = concatenate([averages.mean(part).reshape(1, -1) for part in parts], axis=0)
            averages.mix(name, means, saturated.shape)
        averages.mix("self_repair_prob", saturated.mean(1), (len(CURVES), 1))

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        def option(name: str, default: float) -> float:
            return NON_NEGATIVE.check(name, line.get(name, parse_real, default))

        size = DIMENSION.check("cell-dim", line.require("cell-dim", parse_integer))
        self.peepholes = gaussian(random, (len(_PEEPHOLES), size), option("param-stddev", 1.0))
        lowest = {
            curve: PROPORTION.check(name, option(name, default))
            for curve, name, default in (
                (_SIGMOID, "sigmoid-self-repair-threshold", 0.05),
                (_TANH, "tanh-self-repair-threshold", 0.2),
            )
        }
        strengths = [option("self-repair-scale", 1e-5)] * len(CURVES)
        self.self_repair_config = np.array([lowest[curve] for curve in CURVES.values()] + strengths, np.float32)

    def check(self) -> None:
        if len(self.peepholes) != len(_PEEPHOLES) or not self.cell_dim:
            raise NnetError(f"<Params> must have {len(_PEEPHOLES)} rows, not {len(self.peepholes)}")
        columns = {
            "value_avg": self.cell_dim,
            "deriv_avg": self.cell_dim,
            "self_repair_config": 2,
            "self_repair_prob": 1,
        }
        for name, size in columns.items():
            if (found := getattr(self, name).size) != len(CURVES) * size:
                raise NnetError(f"{self.fields[name].tokens[0]} must have {len(CURVES) * size} elements, not {found}")

    def statistic_names(self, kind: Kind) -> list[str]:
        return super().statistic_names(kind) + (["value_avg", "deriv_avg"] if kind is AVERAGE else [])

    def statistics_as_written(self) -> dict[str, Any]:
        return {
            "value_avg": rounded_average(self.value_avg, self.count),
            "deriv_avg": rounded_average(self.deriv_avg, self.count),
            "self_repair_prob": rounded_average(self.self_repair_prob, self.count * self.cell_dim),
        }

    def describe(self, singular_values: bool) -> list[str]:
        entries = self.entries(f"{self.info_entries} cell-dim use-dropout")
        entries += map(summaries.rms, _PEEPHOLES, self.peepholes)
        entries += [f"count={self.count:.3g}"] * (self.count > 0)
        written = self.statistics_as_written()
        for number, name in enumerate(CURVES):
            threshold, strength = self.self_repair_config[number :: len(CURVES)].tolist()
            own = [f"self-repair-lower-threshold={threshold:g}", f"self-repair-scale={strength:g}"]
            if self.count:
                own.append(f"self-repaired-proportion={self.self_repair_prob[number]:g}")
                for label in ("value-avg", "deriv-avg"):
                    rows = written[label.replace("-", "_")].reshape(len(CURVES), -1)
                    own.append(summaries.distribution(label, rows[number]))
            entries.append(f"{name}={{ {', '.join(own)} }}")
        return entries

"""From matched operations to ONNX values. A cycle becomes a Scan."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import groupby

from nnet.errors import NnetError, located
from nnet.export.elementwise import elementwise, reduction
from nnet.export.layout import assemble, pick_rows, sum_into_rows, view
from nnet.export.matching import Operation, Region, Steps, place
from nnet.export.products import product, windowed_product
from nnet.export.serialization import Body
from nnet.export.sizes import IrregularError, Probe, Size, Sizes, grows
from nnet.export.tables import table
from nnet.export.values import (
    ARGUMENT,
    RESULT,
    Value,
    apply,
    concatenate,
    constant,
    credited,
    cut,
    expand,
    reshape,
    zeros,
)
from nnet.tensor.operations import REDUCTIONS

_Values = Mapping[Operation, Value]


def translate(operations: Sequence[Operation], inputs: Mapping[str, Value], probes: tuple[Probe, ...]) -> Value:
    """The value of the last operation."""
    values: dict[Operation, Value] = {}
    for steps, run in groupby(operations, lambda operation: operation.steps):
        if steps:
            used = {source for operation in operations if operation.steps != steps for source in operation.sources}
            values |= _Scan(steps, list(run), values).results(used)
            continue
        for operation in run:
            with located(place(operation.layer)):
                if operation.name == "input":
                    value = inputs[operation.attribute]
                elif operation.name == "constant":
                    value = table(operation.attribute, operation.shape, probes)
                else:
                    value = _value(operation, operation.shape, values)
            values[operation] = credited(value, operation.layer)
    return values[operations[-1]]


def _value(operation: Operation, shape: Sizes, values: _Values) -> Value:
    """`shape` is that of one step, in a cycle."""
    name, attribute, sources = operation.name, operation.attribute, [values[own] for own in operation.sources]
    if name == "scalar":
        return constant(attribute)
    if name == "reshape":
        return reshape(sources[0], shape)
    if name == "view":
        return view(sources[0], shape, attribute)
    if name == "assemble":
        regions = [Region(at.starts, (shape[0], *at.dims[1:])) for at in attribute] if operation.steps else attribute
        return assemble(list(zip(regions, sources, strict=True)))
    if name == "product":
        patches, (left, right) = operation.sources[0], sources
        is_windowed = patches.name == "view" and not operation.steps and not patches.steps
        windowed = is_windowed and windowed_product(values[patches.sources[0]], left.shape, patches.attribute, right)
        return windowed or product(left, right, shape)
    if name == "indexed":
        return _indexed_sum(operation, shape, values)
    return reduction(name, shape, sources[0]) if name in REDUCTIONS else elementwise(name, shape, sources)


def _indexed_sum(operation: Operation, shape: Sizes, values: _Values) -> Value:
    kind, (*have_tables, has_targets) = operation.attribute
    if kind != "sum":
        raise NnetError(f"ONNX has no form of an indexed {kind}")
    tables, factors = list(operation.sources[len(have_tables) :]), []
    for source, has_table in zip(operation.sources, have_tables, strict=False):
        factors.append(values[source])
        if has_table:
            rows = tables.pop(0)
            has_gaps = rows.name != "constant" or any(array.min() < 0 for array in rows.attribute)
            factors[-1] = pick_rows(factors[-1], values[rows], has_gaps)
    full = (*shape[:2], factors[0].shape[2], shape[3])
    terms = reduce(lambda total, factor: apply("Mul", full, total, factor), factors[1:], expand(factors[0], full))
    return sum_into_rows(terms, values[tables[0]], shape[2]) if has_targets else terms


class _Scan:
    """Each delay is a state, which holds as many of the latest frames as it is long."""

    def __init__(self, steps: Steps, operations: Sequence[Operation], outer: dict[Operation, Value]) -> None:
        self._steps, self._operations, self._outer = steps, operations, outer
        self._inner: dict[Operation, Value] = {}
        self._values = ChainMap(self._inner, outer)
        self._delays = [operation for operation in operations if operation.name == "delay"]
        self._scanned: list[Operation] = []
        for operation in operations:
            with located(place(operation.layer)):
                for source in operation.sources:
                    self._admit(source)
                self._inner[operation] = credited(self._value(operation), operation.layer)
        if not self._scanned:
            raise NnetError(f"{place(operations[0].layer)}: its recurrence reads no frames of the input")

    def _one_step(self, shape: Sizes) -> Sizes:
        frames = shape[0] // self._steps.total
        if any(map(grows, (frames, *shape[1:]))) or frames * self._steps.total != shape[0]:
            raise IrregularError("the steps of its recurrence grow with the input")
        return (frames, *shape[1:])

    def _admit(self, source: Operation) -> None:
        """A value from before the cycle is cut into steps if it has frames."""
        if source.steps != self._steps and source not in self._inner and any(map(grows, source.shape[:1])):
            self._inner[source] = apply(ARGUMENT, self._one_step(source.shape))
            self._scanned.append(source)

    def _value(self, operation: Operation) -> Value:
        if operation.name == "delay":
            return apply(ARGUMENT, (operation.attribute, *operation.shape[1:]))
        shape = self._one_step(operation.shape)
        if operation.name == "view" and operation.sources[0] in self._delays:
            return self._end(self._inner[operation.sources[0]], shape[0], is_oldest=True)
        if self._mixes_steps(operation):
            raise NnetError("it mixes frames from different steps of a recurrence")
        return _value(operation, shape, self._values)

    def _mixes_steps(self, operation: Operation) -> bool:
        if operation.name == "assemble":
            return any(region.dims[0] != operation.shape[0] for region in operation.attribute)
        if operation.name != "view":
            return False
        (axes, steps, _), frames = operation.attribute, operation.sources[0].shape[0]
        return bool(axes[0] != 0 or steps[0] * operation.shape[0] != frames)

    def _end(self, frames: Value, count: Size, is_oldest: bool) -> Value:
        return cut(frames, {0: (0 if is_oldest != self._steps.is_reversed else frames.shape[0] - count, count, 1)})

    def _followed_by(self, older: Value, newer: Value) -> Value:
        return concatenate([newer, older] if self._steps.is_reversed else [older, newer], 0)

    def _fed(self, delay: Operation) -> Value:
        shape = self._one_step((delay.shape[0] - delay.attribute, *delay.shape[1:]))
        return expand(self._values[delay.sources[0]], shape)

    def _next_state(self, delay: Operation) -> Value:
        state, fed = self._inner[delay], self._fed(delay)
        kept = state.shape[0] - fed.shape[0]
        return self._followed_by(self._end(state, kept, is_oldest=False), fed) if kept else fed

    def results(self, used: set[Operation]) -> dict[Operation, Value]:
        """The values, over all frames, of the cycle's operations that are `used` after it."""
        count, direction = self._steps.total, int(self._steps.is_reversed)
        wanted = [operation for operation in self._operations if operation in used]
        outputs = [self._fed(own) if own in self._delays else self._inner[own] for own in wanted]
        initial = {delay: zeros(self._inner[delay].shape) for delay in self._delays}
        scanned = [reshape(self._outer[own], (count, *self._inner[own].shape)) for own in self._scanned]
        arguments = [self._inner[own] for own in self._delays + self._scanned]
        scan = apply(
            "Scan",
            (),
            *initial.values(),
            *scanned,
            body=Body(arguments, [*map(self._next_state, self._delays), *outputs]),
            num_scan_inputs=len(scanned),
            scan_input_directions=[direction] * len(scanned),
            scan_output_directions=[direction] * len(outputs),
        )
        scan.layer, results = self._operations[0].layer, {}
        for index, (operation, step) in enumerate(zip(wanted, outputs, strict=True), len(initial)):
            stacked = apply(RESULT, (count, *step.shape), scan, index=index)
            whole = reshape(stacked, (count * step.shape[0], *step.shape[1:]))
            results[operation] = self._followed_by(initial[operation], whole) if operation in initial else whole
        return results

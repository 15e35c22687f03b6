"""What all components share: config parsing, file I/O, the info line and scaling, driven by their fields."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from nnet.components.config_line import ConfigLine, quoted, single_precision
from nnet.components.fields import AVERAGE, COUNT, NON_NEGATIVE, Array, Field, InFile, Kind, boolean, real, show
from nnet.components.preconditioning import Preconditioning
from nnet.components.scope import Scope
from nnet.errors import NnetError
from nnet.io.tokens import Reader, Writer
from nnet.tensor.expression import Tensor

COMPONENT_TYPES: dict[str, type[Component]] = {}


class Component:
    """A layer. A subclass is registered under its own name unless it is declared with `abstract=True`.

    `without` names inherited fields that the type's configs and files lack. They keep their defaults.
    """

    fields: ClassVar[dict[str, Field]] = {}
    # The info line's entries after the type; see `entries`.
    info_entries: ClassVar[str] = "input-dim output-dim"
    # Small config options that between them use every feature. The tests run on each.
    examples: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, abstract: bool = False, without: Sequence[str] = ()) -> None:
        declared = {name: field for name, field in vars(cls).items() if isinstance(field, Field)}
        # A field that is declared again takes its new place in the file.
        cls.fields = {name: field for name, field in cls.fields.items() if name not in declared} | declared
        for name in without:
            setattr(cls, name, cls.fields.pop(name).default)
        if not abstract:
            COMPONENT_TYPES[cls.__name__] = cls

    @property
    def input_dim(self) -> int:
        raise NotImplementedError

    @property
    def output_dim(self) -> int:
        return self.input_dim

    @property
    def time_offsets(self) -> tuple[int, ...]:
        """The input frames that an output frame reads, relative to it."""
        return (0,)

    @property
    def required_time_offsets(self) -> tuple[int, ...]:
        """Those without which the output frame does not exist. The others count as zero where they are absent."""
        return self.time_offsets

    def input_indexes(self, t: Array, x: Array) -> tuple[Array, Array]:
        """From t and x [frames, 1] of output frames, those of the input frames they read, broadcast to [frames, taps].

        Override this and `can_compute` where `time_offsets` cannot say it.
        """
        return t + np.array(self.time_offsets, np.int64), x

    def can_compute(self, t: Array, present: Array) -> Array:
        """Which output frames exist, from their t [frames] and which of their taps exist [frames, taps]."""
        required = [self.time_offsets.index(offset) for offset in self.required_time_offsets]
        return np.asarray(present[:, required].all(axis=1))

    def members(self) -> Sequence[Component]:
        """The components inside this one."""
        return ()

    def forward(self, scope: Scope) -> Tensor:
        """The output, with its columns flat or in blocks. The backward pass is derived from this."""
        raise NotImplementedError

    def parameters(self) -> dict[str, Array]:
        """The trainable arrays themselves, by attribute name, in Kaldi's order. Members list their own."""
        return {}

    @property
    def num_parameters(self) -> int:
        own = sum(array.size for array in self.parameters().values())
        return own + sum(member.num_parameters for member in self.members())

    def scale(self, factor: float) -> None:
        """Scale the parameters, and the weight of the stored statistics."""
        for array in self.parameters().values():
            if factor == 0:
                array.fill(0)  # which also clears NaNs
            else:
                array *= np.float32(factor)
        for name in self.statistic_names(COUNT):
            setattr(self, name, getattr(self, name) * factor)

    def zero_statistics(self) -> None:
        for name in self.statistic_names(COUNT):
            setattr(self, name, 0.0)
        for name in self.statistic_names(AVERAGE):
            setattr(self, name, np.zeros_like(getattr(self, name)))

    def statistic_names(self, kind: Kind) -> list[str]:
        """The attributes that hold its counts (`COUNT`) or its averages (`AVERAGE`)."""
        return [attribute for field in self.fields.values() if field.kind is kind for attribute in field.attributes]

    @classmethod
    def from_config(cls, line: ConfigLine, random: np.random.Generator) -> Self:
        component = cls()
        for field in cls.fields.values():
            if field.option and field.kind.parse and line.has(field.option):
                value = line.require(field.option, field.kind.parse)
                # Kaldi's scripts ask for a computed default with -1.
                if not (callable(field.default) and isinstance(value, int) and value < 0):
                    field.assign(component, value)
            elif field.default is not None and not callable(field.default):
                field.assign(component, field.default)
        component.initialize(line, random)
        component._complete(line)
        line.finish()
        component.check()
        return component

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        """Take the options that are not fields, and create the parameters. Computed defaults are filled in later."""

    def require(self, line: ConfigLine, *names: str) -> None:
        """Refuse a config line that has not set these fields."""
        for name in names:
            if name not in vars(self):
                line.require(self.fields[name].label, str)

    def _complete(self, line: ConfigLine | None) -> None:
        for name, field in self.fields.items():
            if field.source in vars(self) or field.in_file is InFile.FORMER:
                continue
            if line is None and field.in_file is InFile.ALWAYS:
                raise NnetError(f"{field.tokens[-1]} is missing")
            if line is not None and field.default is None:
                self.require(line, name)
            field.assign(self, field.default_for(self))

    def check(self) -> None:
        """Refuse fields that are valid alone but do not fit together."""

    @classmethod
    def read(cls, reader: Reader) -> Self:
        """Read what follows the opening token."""
        component = cls()
        groups: dict[str, list[Field]] = {}  # each token, with the values that follow it
        for field in cls.fields.values():
            if field.tokens:
                group = groups[field.tokens[0]] = []
            group.append(field)
        # Some older writers closed a component with its opening token.
        while (token := reader.token()) not in (f"</{cls.__name__}>", f"<{cls.__name__}>"):
            if token not in groups:
                raise NnetError(f"unexpected token {quoted(token)} in a {cls.__name__}")
            for expected in groups[token][0].tokens[1:]:
                reader.expect(expected)
            for field in groups[token]:
                field.assign(component, field.kind.read(reader))
        component._complete(None)
        component.check()
        return component

    def write(self, writer: Writer) -> None:
        with np.errstate(all="ignore"):
            values = vars(self) | self.statistics_as_written()
        writer.token(f"<{type(self).__name__}>")
        for field in self.fields.values():
            if field.in_file is InFile.FORMER or (field.in_file is InFile.IF_SET and field.is_default(self)):
                continue
            for token in field.tokens:
                writer.token(token)
            field.kind.write(writer, values[field.source])
        writer.token(f"</{type(self).__name__}>")

    def statistics_as_written(self) -> dict[str, Any]:
        """The stored averages, by field name, after the rounding that Kaldi's own copy gives them."""
        return {}

    def info(self, singular_values: bool = False) -> str:
        with np.errstate(all="ignore"):  # the info line of a diverged model shows its NaNs
            return ", ".join([type(self).__name__, *self.describe(singular_values)])

    def describe(self, singular_values: bool) -> list[str]:
        return self.entries(self.info_entries)

    def entries(self, labels: str) -> list[str]:
        """`label=value` for the attributes named in `labels`; one ending in "?" is left out at its default."""
        entries = []
        for label in labels.split():
            name = label.rstrip("?").replace("-", "_")
            if not (label.endswith("?") and (name not in self.fields or self.fields[name].is_default(self))):
                entries.append(f"{label.rstrip('?')}={show(getattr(self, name))}")
        return entries

    def check_blocks(self, block_dim: int) -> None:
        check_divides("block-dim", block_dim, self.input_dim)


class UpdatableComponent(Component, abstract=True):
    """A component with trainable parameters. `learning_rate` already includes `learning_rate_factor`."""

    learning_rate_factor = real(1.0, allowed=NON_NEGATIVE, in_file=InFile.IF_SET)
    is_gradient = boolean(False, in_file=InFile.IF_SET, option=None)
    max_change = real(0.0, allowed=NON_NEGATIVE, in_file=InFile.IF_SET)
    l2_regularize = real(0.0, allowed=NON_NEGATIVE, in_file=InFile.IF_SET)
    learning_rate = real(single_precision(0.001), allowed=NON_NEGATIVE, in_file=InFile.NEWER)

    info_entries = (
        "input-dim output-dim learning-rate is-gradient? l2-regularize? learning-rate-factor? max-change? weight-decay?"
    )

    def preconditioning(self) -> Sequence[Preconditioning]:
        """The parameters that train with natural gradient, and how. It is ignored if `is_gradient` is set."""
        return ()

    def set_learning_rate(self, rate: float) -> None:
        """Set the rate before this component's factor."""
        self.learning_rate = single_precision(single_precision(rate) * self.learning_rate_factor)


def check_divides(option: str, divisor: int, dim: int) -> None:
    if dim % divisor:
        raise NnetError(f"{option}={divisor} does not divide the dimension {dim}")


def rounded_average(average: Array, count: float) -> Array:
    """An average as Kaldi writes it back: it keeps the sum in double precision, and divides in single."""
    total: Array = (average.astype(np.float64) * count).astype(np.float32)
    return total * np.float32(1 / count) if count else total

"""A chain of components that acts as one."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nnet.components import registry
from nnet.components.base import Component, UpdatableComponent
from nnet.components.config_line import ConfigLine, quoted, single_precision
from nnet.components.fields import NON_NEGATIVE, Declarer, InFile, Kind, boolean, integer, real
from nnet.components.scope import Scope
from nnet.components.weights import configured_dim
from nnet.errors import NnetError
from nnet.io.tokens import Reader, Writer
from nnet.tensor.expression import Tensor

# The types that draw random numbers or need the indexes of their frames, and the composite itself.
_NEVER_MEMBERS = (
    "BackpropTruncation Composite Constant Distribute Dropout DropoutMask GeneralDropout RestrictedAttention "
    "SpecAugmentTimeMask StatisticsExtraction StatisticsPooling Tdnn TimeHeightConvolution"
)


def _member_type(name: str) -> type[Component]:
    if name.removesuffix("Component") in _NEVER_MEMBERS.split():
        raise NnetError(f"a {name} cannot be part of a CompositeComponent")
    return registry.component_type(name)


def _read_chain(reader: Reader) -> tuple[Component, ...]:
    return tuple(_member_type(reader.token().strip("<>")).read(reader) for _ in range(reader.count()))


def _write_chain(writer: Writer, chain: Sequence[Component]) -> None:
    writer.integer(len(chain))
    for member in chain:
        member.write(writer)


_chain = Declarer[tuple[Component, ...]](Kind(_read_chain, _write_chain))


class CompositeComponent(UpdatableComponent, without=["max_change", "l2_regularize"]):
    """Applies its members in turn. A config gives them their own learning rates."""

    learning_rate_factor = real(1.0, allowed=NON_NEGATIVE, in_file=InFile.IF_SET, option=None)
    is_gradient = boolean(False, in_file=InFile.IF_SET, option=None)
    learning_rate = real(single_precision(0.001), allowed=NON_NEGATIVE, in_file=InFile.NEWER, option=None)
    max_rows_process = integer(4096)
    chain = _chain(token="<NumComponents>")

    examples = (
        "num-components=2 component1='type=TanhComponent dim=6'"
        " component2='type=PnormComponent input-dim=6 output-dim=2'",
        "num-components=4 max-rows-process=2048"
        " component1='type=NaturalGradientAffineComponent input-dim=4 output-dim=6 max-change=0.001 l2-regularize=1'"
        " component2='type=PermuteComponent column-map=0,3,1,4,2,5' component3='type=RectifiedLinearComponent dim=6'"
        " component4='type=RepeatedAffineComponent input-dim=6 output-dim=8 num-repeats=2 learning-rate=0.003'",
    )

    @property
    def input_dim(self) -> int:
        return self.chain[0].input_dim

    @property
    def output_dim(self) -> int:
        return self.chain[-1].output_dim

    def members(self) -> Sequence[Component]:
        return self.chain

    def forward(self, scope: Scope) -> Tensor:
        value = scope.input()
        for number in range(len(self.chain)):
            value = scope.apply(number, value)
        return value

    def set_learning_rate(self, rate: float) -> None:
        super().set_learning_rate(rate)
        for member in self.chain:
            if isinstance(member, UpdatableComponent):
                member.set_learning_rate(self.learning_rate)

    def scale(self, factor: float) -> None:
        for member in self.chain:
            member.scale(factor)

    def zero_statistics(self) -> None:
        for member in self.chain:
            member.zero_statistics()

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        def parse_member(text: str) -> Component:
            options = ConfigLine(text)
            if options.keyword:
                raise NnetError(f"expected name=value, found {quoted(options.keyword)}")
            return _member_type(options.require("type", str)).from_config(options, random)

        numbers = range(1, configured_dim(line, "num-components") + 1)
        self.chain = tuple(line.require(f"component{number}", parse_member) for number in numbers)

    def check(self) -> None:
        if not self.chain:
            raise NnetError("a CompositeComponent needs at least one member")
        for number, (first, second) in enumerate(pairwise(self.chain), start=2):
            if first.output_dim != second.input_dim:
                raise NnetError(f"component{number} takes {second.input_dim} columns, but gets {first.output_dim}")

    def info(self, singular_values: bool = False) -> str:
        lines = (member.info(singular_values) for member in self.chain)
        return "CompositeComponent " + ", ".join(
            f"sub-component{at} = {{ {line} }}" for at, line in enumerate(lines, 1)
        )

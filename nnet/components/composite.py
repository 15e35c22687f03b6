"""A chain of components that acts as one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnet.components import registry
from nnet.components.base import Component, UpdatableComponent
from nnet.components.config_line import ConfigLine, parse_boolean, parse_integer, quoted, single_precision
from nnet.components.fields import NON_NEGATIVE, Declarer, InFile, Kind, boolean, integer, real, show
from nnet.components.scope import Scope
from nnet.components.weights import configured_dim
from nnet.errors import NnetError
from nnet.io.tokens import Reader, Writer
from nnet.tensor.expression import Tensor

# The types that draw random numbers or need the indexes of their frames.
_NEVER_MEMBERS = (
    "BackpropTruncation Constant Distribute Dropout DropoutMask GeneralDropout RestrictedAttention "
    "SpecAugmentTimeMask StatisticsExtraction StatisticsPooling Tdnn TimeHeightConvolution"
)
_DEEPEST_NESTING = 32


class Link(NamedTuple):
    """How a chain holds a member. Any but the default is an extension.

    Without its forward pass a member is the identity. Without its backward pass it is not updated and passes no
    gradient. A network's members that have the same positive `share_id` are one layer.
    """

    forward: bool = True
    backward: bool = True
    share_id: int = 0

    @classmethod
    def from_config(cls, line: ConfigLine) -> Link:
        passes = line.get("forward", parse_boolean, True), line.get("backward", parse_boolean, True)
        return cls(*passes, NON_NEGATIVE.check("share-id", line.get("share-id", parse_integer, 0)))

    def entries(self) -> list[str]:
        """The options that are not at their defaults."""
        changed = {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}
        return [f"{name.replace('_', '-')}={show(value)}" for name, value in changed.items()]


def parse_member(line: ConfigLine, random: np.random.Generator) -> Component:
    """From `type` and the rest of the line's options."""
    return _member_type(line.require("type", str)).from_config(line, random)


def outline(component: Component) -> str:
    return f"a {type(component).__name__} from {component.input_dim} to {component.output_dim}"


def _member_type(name: str) -> type[Component]:
    if name.removesuffix("Component") in _NEVER_MEMBERS.split():
        raise NnetError(f"a {name} cannot be part of a CompositeComponent")
    return registry.component_type(name)


def _read_chain(reader: Reader) -> tuple[Component, ...]:
    try:
        return tuple(_member_type(reader.token().strip("<>")).read(reader) for _ in range(reader.count()))
    except RecursionError:
        raise NnetError(f"chains are nested more than {_DEEPEST_NESTING} deep") from None


def _write_chain(writer: Writer, chain: Sequence[Component]) -> None:
    writer.integer(len(chain))
    for member in chain:
        member.write(writer)


def _read_links(reader: Reader) -> tuple[Link, ...]:
    return tuple(Link(reader.boolean(), reader.boolean(), reader.count()) for _ in range(reader.count()))


def _write_links(writer: Writer, links: Sequence[Link]) -> None:
    writer.integer(len(links))
    for forward, backward, share_id in links:
        writer.boolean(forward)
        writer.boolean(backward)
        writer.integer(share_id)


_chain = Declarer[tuple[Component, ...]](Kind(_read_chain, _write_chain))
_links = Declarer[tuple[Link, ...]](Kind(_read_links, _write_links))
_PLAIN_LINK = Link()


class CompositeComponent(UpdatableComponent, without=["max_change", "l2_regularize"]):
    """Applies its members in turn. A config gives them their own learning rates.

    Positions count from 1, as in `component1`. An edit that fails changes nothing.
    """

    learning_rate_factor = real(1.0, allowed=NON_NEGATIVE, in_file=InFile.IF_SET, option=None)
    is_gradient = boolean(False, in_file=InFile.IF_SET, option=None)
    learning_rate = real(single_precision(0.001), allowed=NON_NEGATIVE, in_file=InFile.NEWER, option=None)
    max_rows_process = integer(4096)
    chain = _chain(token="<NumComponents>")
    links = _links(lambda self: (_PLAIN_LINK,) * len(self.chain), in_file=InFile.IF_SET)

    examples = (
        "num-components=2 component1='type=TanhComponent dim=6'"
        " component2='type=PnormComponent input-dim=6 output-dim=2'",
        "num-components=4 max-rows-process=2048"
        " component1='type=NaturalGradientAffineComponent input-dim=4 output-dim=6 max-change=0.001 l2-regularize=1'"
        " component2='type=PermuteComponent column-map=0,3,1,4,2,5' component3='type=RectifiedLinearComponent dim=6'"
        " component4='type=RepeatedAffineComponent input-dim=6 output-dim=8 num-repeats=2 learning-rate=0.003'",
    )

    @classmethod
    def of(cls, *members: Component) -> CompositeComponent:
        """It may be empty for now, but cannot be run or written until it has a member."""
        composite = cls()
        composite.chain = ()
        for field in cls.fields.values():
            if field.default is not None:
                field.assign(composite, field.default_for(composite))
        for member in members:
            composite.append(member)
        return composite

    @property
    def input_dim(self) -> int:
        return self.chain[0].input_dim if self.chain else 0

    @property
    def output_dim(self) -> int:
        return self.chain[-1].output_dim if self.chain else 0

    def members(self) -> Sequence[Component]:
        return self.chain

    def append(self, member: Component, link: Link = _PLAIN_LINK) -> None:
        self.insert(len(self.chain) + 1, member, link)

    def insert(self, position: int, member: Component, link: Link = _PLAIN_LINK) -> None:
        """The new member gets this position, and the later ones move up."""
        at = _index(position, len(self.chain) + 1)
        _member_type(type(member).__name__)
        if {part for part, _ in _descendants(self)} & {part for part, _ in _descendants(member)}:
            raise NnetError("a component can be in a chain only once; add a copy of it")
        self._replace((*self.chain[:at], member, *self.chain[at:]), (*self.links[:at], link, *self.links[at:]))

    def delete_last(self) -> Component:
        if not self.chain:
            raise NnetError("the chain is empty, so there is no member to delete")
        last, self.chain, self.links = self.chain[-1], self.chain[:-1], self.links[:-1]
        return last

    def activate(self, position: int, forward: bool = True, backward: bool = True) -> None:
        """Switch a member's passes on or off; see `Link`."""
        links, at = list(self.links), _index(position, len(self.chain))
        links[at] = links[at]._replace(forward=forward, backward=backward)
        self._replace(self.chain, tuple(links))

    def _replace(self, chain: tuple[Component, ...], links: tuple[Link, ...]) -> None:
        _check_chain(chain, links)
        self.chain, self.links = chain, links

    def forward(self, scope: Scope) -> Tensor:
        self.check()  # since a member that is a chain may have been edited
        value = scope.input()
        for number, link in enumerate(self.links):
            value = scope.apply(number, value) if link.forward else value
            value = value if link.backward else value.detach()
        return value

    def write(self, writer: Writer) -> None:
        self.check()
        super().write(writer)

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
        def parse(text: str) -> tuple[Component, Link]:
            options = ConfigLine(text)
            if options.keyword:
                raise NnetError(f"expected name=value, found {quoted(options.keyword)}")
            link = Link.from_config(options)
            return parse_member(options, random), link

        numbers = range(1, configured_dim(line, "num-components") + 1)
        self.chain, self.links = zip(*(line.require(f"component{number}", parse) for number in numbers), strict=True)

    def check(self) -> None:
        _check_chain(self.chain, self.links)

    def info(self, singular_values: bool = False) -> str:
        pairs = zip(self.chain, self.links, strict=True)
        lines = (", ".join([member.info(singular_values), *link.entries()]) for member, link in pairs)
        return "CompositeComponent " + ", ".join(
            f"sub-component{at} = {{ {line} }}" for at, line in enumerate(lines, 1)
        )


def _index(position: int, last: int) -> int:
    if not 1 <= position <= last:
        raise NnetError(f"position must be between 1 and {last}, not {position}")
    return position - 1


def _descendants(component: Component, depth: int = 0) -> Iterator[tuple[Component, int]]:
    yield component, depth
    for member in component.members():
        yield from _descendants(member, depth + 1)


def _check_chain(chain: Sequence[Component], links: Sequence[Link]) -> None:
    if not chain:
        raise NnetError("a CompositeComponent needs at least one member")
    if len(links) != len(chain):
        raise NnetError(f"a CompositeComponent has {len(links)} links for {len(chain)} members")
    if max(depth for member in chain for _, depth in _descendants(member, 1)) > _DEEPEST_NESTING:
        raise NnetError(f"chains are nested more than {_DEEPEST_NESTING} deep")
    for number, (first, second) in enumerate(pairwise(chain), start=2):
        if first.output_dim != second.input_dim:
            raise NnetError(
                f"component{number} takes {second.input_dim} columns, but gets {first.output_dim}: "
                f"component{number - 1} is {outline(first)}, and component{number} is {outline(second)}"
            )
    for number, (member, link) in enumerate(zip(chain, links, strict=True), start=1):
        if not link.forward and member.input_dim != member.output_dim:
            raise NnetError(f"component{number} is {outline(member)}, so its forward pass cannot be left out")
        if link.share_id and not member.parameters():
            raise NnetError(f"component{number} has a share-id, but is {outline(member)} with no parameters of its own")

"""All that a component's mathematics can see of the computation around it."""

from typing import NamedTuple, Protocol

from nnet.tensor.expression import Tensor
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer
from nnet.tensor.windows import Block, Spliced


class Mode(NamedTuple):
    """The two test modes act on top of those that components hold themselves."""

    training: bool = False
    store_statistics: bool = False
    batch_norm_test_mode: bool = False
    dropout_test_mode: bool = False


TEST_MODE = Mode(batch_norm_test_mode=True, dropout_test_mode=True)


class Scope(Protocol):
    """One node that applies a component. Tensors are [frames, sequences, columns], or have their columns in blocks."""

    mode: Mode

    def input(self, block_dim: int | None = None) -> Tensor:
        """With a `block_dim` below the dimension, [frames, sequences, blocks, block_dim]."""

    def taps(self) -> Array:
        """[frames, taps]: the row of `input` for each of the component's `input_indexes`, or -1 where it is absent."""

    def window(self, *column_shape: int) -> Block:
        """The input, with its columns in this shape, under the component's time offsets."""

    def spliced(self) -> Spliced:
        """The input under the component's time offsets, with the parts of an Append left where they lie."""

    def affine(self, regular_frames: bool = False) -> Tensor:
        """`spliced()` times the component's weights, plus its bias. Natural gradient learns from its rows.

        With `regular_frames`, those rows also fill the gaps between the frames, at their greatest common spacing.
        """

    def parameter(self, name: str) -> Tensor:
        """An array attribute of the component. It has a gradient if it is being trained."""

    def times(self, value: Tensor, name: str) -> Tensor:
        """`value` times the transpose of a matrix parameter. Natural gradient learns from the rows of both sides."""

    def per_row(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A vector parameter, broadcast to `shape`. Natural gradient learns from the gradient at each row."""

    def lookup(self, name: str, numbers: Tensor) -> Tensor:
        """The row of a matrix parameter for each of `numbers`, on a new last axis. Only those rows are updated.

        -1 gives zeros. Any other number that names no row makes the run fail.
        """

    def statistic(self, name: str, *shape: int) -> tuple[Tensor, Buffer]:
        """The present value of a stored statistic, and the variable that takes its next one."""

    def counted(self, value: Tensor) -> Tensor:
        """The frames of `value` that belong in stored statistics. A recurrence computes others as well."""

    def call_mean(self, value: Tensor) -> Tensor:
        """The mean over the rows that Kaldi computes in one call: all of them, or one step's in a recurrence."""

    def apply(self, member: int, value: Tensor) -> Tensor:
        """The output of one of the component's `members`, which reads only the frame that it computes."""

    def random(self) -> Tensor:
        """A uniform number that is new for each step and node. Hash it to get more."""

    def frame_indexes(self) -> tuple[Array, Array]:
        """t as [frames, 1], and n as [frames or 1, sequences]."""

    def x_indexes(self) -> Array:
        """x as [frames]."""

    def memory(self) -> tuple[Tensor, Array]:
        """Every frame of the node's memory, in order of t, and the n of each."""

    def expose(self, name: str, value: Tensor) -> None:
        """Let a decoder read this value."""

    def carried(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        """Where a decoder computes one frame a run: what the run before exposed, or zeros at the start."""

    def unchanging(self, value: Tensor) -> Tensor:
        """A value that depends only on the memory, so that such a decoder computes it only at the start."""

    def warn(self, message: str) -> None:
        """Said once for the component."""

"""Convolutions over time and height, alone and in residual blocks. A column is height * filters + filter."""

from nnet.components.config_line import parse_boolean, parse_integer
from nnet.components.fields import POSITIVE
from nnet.errors import NnetError
from nnet.model.xconfig.layer import Layer, divide_input
from nnet.model.xconfig.options import Settings, boolean, choice, forwarded, integer, offsets, optional_size, real, size
from nnet.model.xconfig.signals import Signal, total

_TRAINING = """param-stddev bias-stddev use-natural-gradient max-change rank-in rank-out num-minibatches-history
    alpha-in alpha-out l2-regularize"""


class Convolutional(Layer):
    param_stddev = forwarded()
    bias_stddev = forwarded()
    use_natural_gradient = forwarded(parse_boolean)
    max_change = real(0.75)
    rank_in = forwarded(parse_integer)
    rank_out = forwarded(parse_integer)
    num_minibatches_history = forwarded()
    alpha_in = forwarded()
    alpha_out = forwarded()
    l2_regularize = forwarded()
    self_repair_scale = real(2e-5)

    def convolve(self, part: str, x: Signal, heights: tuple[int, int], filters: int, *groups: Settings) -> Signal:
        """`heights` are those of the input and the output."""
        shape = {
            "num-filters-in": x.dim // heights[0],
            "num-filters-out": filters,
            "height-in": heights[0],
            "height-out": heights[1],
        }
        type = "TimeHeightConvolutionComponent"
        return self.add(part, type, x, heights[1] * filters, shape, *groups, self.pick(_TRAINING))

    def per_filter(self, part: str, type: str, x: Signal, height: int, *groups: Settings) -> Signal:
        """A component whose statistics or parameters are shared by all heights."""
        return self.apply(part, type, x, {"block-dim": x.dim // height}, *groups)

    def relu(self, x: Signal, height: int, number: int | str = "") -> Signal:
        threshold = getattr(self, f"self_repair_lower_threshold{number}")
        repair = {"self-repair-scale": self.self_repair_scale, "self-repair-lower-threshold": threshold}
        return self.per_filter(f"relu{number}", "RectifiedLinearComponent", x, height, repair)


class ConvolutionLayer(
    Convolutional,
    kinds="""conv-layer conv-relu-layer conv-renorm-layer conv-relu-renorm-layer conv-relu-dropout-layer
    conv-relu-batchnorm-layer conv-relu-batchnorm-so-layer conv-relu-batchnorm-dropout-layer relu-conv-layer
    relu-conv-renorm-layer relu-batchnorm-conv-layer batchnorm-conv-layer batchnorm-conv-relu-layer
    relu-noconv-layer relu-batchnorm-noconv-layer""",
):
    """Its kind names its steps."""

    height_in = size()
    height_out = optional_size()
    height_subsample_out = integer(1, POSITIVE)
    num_filters_out = optional_size()
    height_offsets = offsets()
    time_offsets = offsets()
    required_time_offsets = offsets()
    learning_rate_factor = forwarded()
    target_rms = real(1.0, POSITIVE)
    self_repair_lower_threshold = real(0.05)
    dropout_proportion = real(0.5)

    def build(self, x: Signal) -> Signal:
        height = self.height_in
        divide_input(x, "height-in", height)
        for step in self.steps:
            if step == "conv":
                x, height = self._convolution(x)
            elif step == "relu":
                x = self.relu(x, height)
            elif step == "batchnorm":
                x = self.per_filter(step, "BatchNormComponent", x, height, self.pick("target-rms"))
            elif step == "so":
                x = self.per_filter(step, "ScaleAndOffsetComponent", x, height)
            elif step == "renorm":
                x = self.apply(step, "NormalizeComponent", x, self.pick("target-rms"))
            elif step == "dropout":
                x = self.apply(step, "DropoutComponent", x, self.pick("dropout-proportion"))
        return x

    def _convolution(self, x: Signal) -> tuple[Signal, int]:
        height, filters = self.height_out, self.num_filters_out
        if not (height and filters and self.height_offsets and self.time_offsets):
            needed = self.pick("height-out num-filters-out height-offsets time-offsets")
            raise NnetError(f"option '{next(label for label, value in needed.items() if not value)}' is missing")
        lowest, covered = self.height_in - len(self.height_offsets), height * self.height_subsample_out
        if not lowest <= covered <= self.height_in:
            raise NnetError(
                f"height-out times height-subsample-out is {covered}, but with height-in={self.height_in} and "
                f"{len(self.height_offsets)} height offsets it must be between {max(lowest, 1)} and {self.height_in}"
            )
        window = self.pick("height-subsample-out height-offsets time-offsets learning-rate-factor")
        required = {"required-time-offsets": self.required_time_offsets or None}
        return self.convolve("conv", x, (self.height_in, height), filters, window, required), height


class ResidualBlock(Convolutional):
    """Two 3x3 convolutions, or one between two 1x1 convolutions that lead into a bottleneck and out of it."""

    num_bottleneck_filters = optional_size()
    time_period = integer(1, POSITIVE)
    allow_zero_padding = boolean(True)
    self_repair_lower_threshold1 = real(0.05)
    self_repair_lower_threshold2 = real(0.05)
    self_repair_lower_threshold3 = real(0.05)

    def stages(self, filters: int) -> list[tuple[int, bool]]:
        """For each convolution, its filters and whether it is 3x3."""
        narrow = self.num_bottleneck_filters
        return [(narrow, False), (narrow, True), (filters, False)] if narrow else [(filters, True)] * 2

    def window(self, wide: bool, time_period: int, height_period: int) -> Settings:
        return {
            "height-offsets": (-height_period, 0, height_period) if wide else 0,
            "time-offsets": (-time_period, 0, time_period) if wide else 0,
            "required-time-offsets": 0 if self.allow_zero_padding else None,
        }


class PreActivationBlock(ResidualBlock, kinds="res-block"):
    height = size()
    num_filters = optional_size()
    height_period = integer(1, POSITIVE)
    bypass_source = choice("noop", "input", "relu", "batchnorm")

    def build(self, x: Signal) -> Signal:
        filters = divide_input(x, "height", self.height)
        if self.num_filters not in (None, filters):
            raise NnetError(f"num-filters={self.num_filters}, but the input has {filters} at height={self.height}")
        y = x
        for number, (count, wide) in enumerate(self.stages(filters), start=1):
            y = self.relu(y, self.height, number)
            y = self.per_filter(f"batchnorm{number}", "BatchNormComponent", y, self.height)
            window = self.window(wide, self.time_period, self.height_period)
            y = self.convolve(f"conv{number}", y, (self.height, self.height), count, window)
        if self.bypass_source == "noop":
            return self.apply("noop", "NoOpComponent", total(x, y))
        return total(y, x if self.bypass_source == "input" else Signal(self.auxiliary(f"{self.bypass_source}1"), x.dim))


class PostActivationBlock(ResidualBlock, kinds="res2-block"):
    """It may halve the height, and then reads its input at half its time period."""

    height = optional_size()
    height_in = optional_size()
    height_out = optional_size()
    num_filters = size()

    def build(self, x: Signal) -> Signal:
        height_in, height = self._heights()
        stride = 1 if height == height_in else 2
        if stride == 2 and not self.num_bottleneck_filters and self.time_period % 2:
            raise NnetError("time-period must be even where the height is halved")
        reshapes = divide_input(x, "height-in", height_in) != self.num_filters or stride == 2
        bypass = Signal(self.full_name("conv_bypass"), height * self.num_filters) if reshapes else x
        stages = self.stages(self.num_filters)
        y, heights, step = x, (height_in, height), stride
        for number, (count, wide) in enumerate(stages, start=1):
            window = self.window(wide, self.time_period // step, 1)
            y = self.convolve(f"conv{number}", y, heights, count, window, {"height-subsample-out": step})
            y = self.per_filter(f"batchnorm{number}", "BatchNormComponent", y, height)
            y = self.per_filter(f"scaleoffset{number}", "ScaleAndOffsetComponent", y, height)
            y = self.relu(total(y, bypass) if number == len(stages) else y, height, number)
            heights, step = (height, height), 1
        if reshapes:
            window = {"height-offsets": 0, "time-offsets": 0, "height-subsample-out": stride}
            self.convolve("conv_bypass", x, (height_in, height), self.num_filters, window)
        return y

    def _heights(self) -> tuple[int, int]:
        if self.height_in and self.height_out:
            if self.height_out != self.height_in and abs(self.height_out - self.height_in // 2) > 1:
                raise NnetError(f"height-out={self.height_out} must equal height-in={self.height_in} or be about half")
            return self.height_in, self.height_out
        if self.height_in or self.height_out or not self.height:
            raise NnetError("give either height, or height-in and height-out")
        return self.height, self.height

"""Layers of one node, which has the layer's name."""

import math

from nnet.components.fields import NON_NEGATIVE, POSITIVE
from nnet.model.xconfig.layer import AFFINE, VARIANTS, WHOLE_NETWORK, Layer, divide_input
from nnet.model.xconfig.options import boolean, forwarded, integer, optional_size, real, settings, size
from nnet.model.xconfig.signals import Signal


class NoOp(Layer, kinds="no-op-component"):
    def build(self, x: Signal) -> Signal:
        return self.apply("", "NoOpComponent", x)


class Renorm(Layer, kinds="renorm-component"):
    target_rms = real(1.0, POSITIVE)

    def build(self, x: Signal) -> Signal:
        return self.apply("", "NormalizeComponent", x, self.pick("target-rms"))


class BatchNorm(Layer, kinds="batchnorm-component"):
    target_rms = real(1.0, POSITIVE)
    include_in_init = boolean(False)

    def build(self, x: Signal) -> Signal:
        self.variants = VARIANTS if self.include_in_init else WHOLE_NETWORK
        return self.apply("", "BatchNormComponent", x, self.pick("target-rms"))


class DimRange(Layer, kinds="dim-range-component"):
    dim = optional_size()
    dim_offset = integer(0, NON_NEGATIVE)

    def build(self, x: Signal) -> Signal:
        return self.columns("", x, self.dim_offset, self.dim or x.dim)


class ChannelAverage(Layer, kinds="channel-average-layer"):
    dim = size()

    def build(self, x: Signal) -> Signal:
        return self.project("", "SumBlockComponent", x, self.dim, scale=1 / divide_input(x, "dim", self.dim))


class Trained(Layer):
    max_change = real(0.75)
    l2_regularize = forwarded()
    param_stddev = forwarded()


class Linear(Trained, kinds="linear-component"):
    dim = optional_size()
    orthonormal_constraint = forwarded()
    learning_rate_factor = forwarded()

    def build(self, x: Signal) -> Signal:
        options = self.pick("orthonormal-constraint max-change l2-regularize param-stddev learning-rate-factor")
        return self.project("", "LinearComponent", x, self.dim or x.dim, options)


class Affine(Trained, kinds="affine-component"):
    dim = optional_size()
    orthonormal_constraint = forwarded()
    bias_stddev = forwarded()

    def build(self, x: Signal) -> Signal:
        options = self.pick("orthonormal-constraint max-change l2-regularize param-stddev bias-stddev")
        return self.project("", AFFINE, x, self.dim or x.dim, options)


class PerElement(Trained, kinds="scale-component offset-component"):
    param_mean = forwarded()
    learning_rate_factor = forwarded()

    def build(self, x: Signal) -> Signal:
        type = "PerElementOffsetComponent" if self.steps == ["offset"] else "NaturalGradientPerElementScaleComponent"
        return self.apply(
            "", type, x, self.pick("learning-rate-factor max-change l2-regularize param-mean param-stddev")
        )


class AffineLayer(Layer, kinds="affine-layer"):
    dim = optional_size()
    param_stddev = real(-1.0)
    bias_stddev = real(1.0)
    bias_mean = real(0.0)
    max_change = real(0.75)
    l2_regularize = real(0.0)
    learning_rate_factor = real(1.0)  # Kaldi accepts it and does not pass it on
    ng_affine_options = settings()

    def build(self, x: Signal) -> Signal:
        stddev = 1 / math.sqrt(x.dim) if self.param_stddev < 0 else self.param_stddev
        options = self.pick("bias-stddev bias-mean max-change l2-regularize")
        return self.project("", AFFINE, x, self.dim or x.dim, self.ng_affine_options, options, param_stddev=stddev)

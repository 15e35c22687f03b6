"""Layers of an affine component and the steps after it: plain, with attention, and factorized."""

import math

from nnet.components.fields import NON_NEGATIVE, POSITIVE, PROPORTION, Allowed
from nnet.errors import NnetError
from nnet.model.xconfig.layer import AFFINE, Layer, check_below
from nnet.model.xconfig.options import (
    REQUIRED,
    boolean,
    choice,
    forwarded,
    integer,
    optional_proportion,
    optional_size,
    real,
    settings,
    size,
)
from nnet.model.xconfig.signals import Signal, total

_ACTIVATIONS = {"relu": "RectifiedLinearComponent", "sigmoid": "SigmoidComponent", "tanh": "TanhComponent"}


class DenseLayer(Layer):
    max_change = real(0.75)
    self_repair_scale = real(1e-5, PROPORTION)

    def activation(self, name: str, x: Signal) -> Signal:
        return self.apply(name, _ACTIVATIONS[name], x, self.pick("self-repair-scale"))


class SteppedLayer(DenseLayer):
    """Its kind names its steps."""

    dim = optional_size()
    target_rms = real(1.0, POSITIVE)
    dropout_proportion = real(0.5)
    learning_rate_factor = forwarded(allowed=NON_NEGATIVE)
    l2_regularize = forwarded()
    ng_affine_options = settings()

    def run_steps(self, x: Signal) -> Signal:
        for step in self.steps:
            x = self.activation(step, x) if step in _ACTIVATIONS else getattr(self, step)(x)
        return x

    def batchnorm(self, x: Signal) -> Signal:
        return self.apply("batchnorm", "BatchNormComponent", x, self.pick("target-rms"))

    def renorm(self, x: Signal) -> Signal:
        return self.apply("renorm", "NormalizeComponent", x, self.pick("target-rms"))


class BasicLayer(
    SteppedLayer,
    kinds="""relu-layer relu-renorm-layer relu-batchnorm-layer relu-dropout-layer relu-batchnorm-dropout-layer
    relu-batchnorm-so-layer batchnorm-so-relu-layer batchnorm-layer sigmoid-layer tanh-layer""",
):
    bottleneck_dim = optional_size()
    ng_linear_options = settings()
    bias_stddev = forwarded()
    dropout_per_dim = boolean(False)
    dropout_per_dim_continuous = boolean(False)
    add_log_stddev = boolean(False)

    def build(self, x: Signal) -> Signal:
        dim = self.dim or x.dim
        if self.add_log_stddev and self.steps[-1] != "renorm":
            raise NnetError("add-log-stddev needs a layer that ends in renorm")
        training = self.pick("max-change learning-rate-factor")
        if self.bottleneck_dim:
            check_below("bottleneck-dim", self.bottleneck_dim, "dim", dim)
            linear = {"orthonormal-constraint": 1.0}, self.ng_linear_options, training
            x = self.project("linear", "LinearComponent", x, self.bottleneck_dim, *linear)
        groups = self.ng_affine_options, training, self.pick("bias-stddev l2-regularize")
        # The logarithm takes one of the layer's columns.
        return self.run_steps(self.project("affine", AFFINE, x, dim - self.add_log_stddev, *groups))

    def renorm(self, x: Signal) -> Signal:
        options = self.pick("target-rms add-log-stddev")
        return self.add("renorm", "NormalizeComponent", x, x.dim + self.add_log_stddev, {"dim": x.dim}, options)

    def so(self, x: Signal) -> Signal:
        return self.apply("so", "ScaleAndOffsetComponent", x, max_change=0.5)

    def dropout(self, x: Signal) -> Signal:
        per_dim = self.dropout_per_dim | self.dropout_per_dim_continuous
        type = "GeneralDropoutComponent" if per_dim else "DropoutComponent"
        continuous = self.dropout_per_dim_continuous or None
        return self.apply("dropout", type, x, self.pick("dropout-proportion"), continuous=continuous)


class AttentionLayer(
    SteppedLayer,
    kinds="""attention-renorm-layer attention-relu-renorm-layer attention-relu-batchnorm-layer
    relu-renorm-attention-layer""",
):
    num_heads = integer(1, POSITIVE)
    key_dim = size()
    value_dim = size()
    key_scale = real(0.0)
    num_left_inputs = integer(REQUIRED, NON_NEGATIVE)
    num_right_inputs = integer(REQUIRED, NON_NEGATIVE)
    num_left_inputs_required = integer(-1)
    num_right_inputs_required = integer(-1)
    time_stride = integer(1)
    output_context = boolean(True)

    @property
    def context_dim(self) -> int:
        return self.num_left_inputs + 1 + self.num_right_inputs

    def build(self, x: Signal) -> Signal:
        # Each head takes a key, a value, and a query that ends in one column for each position.
        dim = self.num_heads * (2 * self.key_dim + self.value_dim + self.context_dim)
        groups = self.pick("max-change"), self.ng_affine_options, self.pick("learning-rate-factor l2-regularize")
        return self.run_steps(self.project("affine", AFFINE, x, dim, *groups))

    def attention(self, x: Signal) -> Signal:
        dim = self.num_heads * (self.value_dim + self.context_dim * self.output_context)
        shape = self.pick(
            "value-dim key-dim num-left-inputs num-right-inputs num-left-inputs-required num-right-inputs-required "
            "output-context time-stride num-heads"
        )
        key_scale = self.key_scale or 1 / math.sqrt(self.key_dim)
        return self.add("attention", "RestrictedAttentionComponent", x, dim, shape, key_scale=key_scale)


class TdnnfLayer(DenseLayer, kinds="tdnnf-layer"):
    """A TDNN through a semi-orthogonal bottleneck, with a bypass."""

    dim = size()
    bottleneck_dim = size()
    time_stride = integer(1)
    context = choice("default", "left-only", "shift-left", "none")
    bypass_scale = real(0.66, Allowed("between -1 and 1", lambda value: abs(value) <= 1))
    dropout_proportion = optional_proportion()
    l2_regularize = real(0.0)

    def build(self, x: Signal) -> Signal:
        check_below("bottleneck-dim", self.bottleneck_dim, "dim", self.dim)
        if self.bypass_scale and self.dim != x.dim:
            raise NnetError(f"dim={self.dim} differs from the input's dimension, {x.dim}, which needs bypass-scale=0")
        stride = self.time_stride * (self.context != "none")
        first = (-stride, 0) if stride else (0,)
        second = {"default": (0, stride), "shift-left": first}.get(self.context, (0,)) if stride else (0,)
        training = self.pick("l2-regularize max-change")
        linear = {"use-bias": False, "time-offsets": first, "orthonormal-constraint": -1.0}
        y = self.project("linear", "TdnnComponent", x, self.bottleneck_dim, training, linear)
        y = self.project("affine", "TdnnComponent", y, self.dim, training, time_offsets=second)
        y = self.apply("batchnorm", "BatchNormComponent", self.activation("relu", y))
        if self.dropout_proportion is not None:
            y = self.apply("dropout", "GeneralDropoutComponent", y, self.pick("dropout-proportion"), continuous=True)
        return self.apply("noop", "NoOpComponent", total(x.scaled(self.bypass_scale), y)) if self.bypass_scale else y


class PrefinalLayer(DenseLayer, kinds="prefinal-layer"):
    big_dim = size()
    small_dim = size()
    l2_regularize = real(0.0)

    def build(self, x: Signal) -> Signal:
        check_below("small-dim", self.small_dim, "big-dim", self.big_dim)
        training = self.pick("l2-regularize max-change")
        x = self.activation("relu", self.project("affine", AFFINE, x, self.big_dim, training))
        x = self.apply("batchnorm1", "BatchNormComponent", x)
        x = self.project("linear", "LinearComponent", x, self.small_dim, training, orthonormal_constraint=-1)
        return self.apply("batchnorm2", "BatchNormComponent", x)

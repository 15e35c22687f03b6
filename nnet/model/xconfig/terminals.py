"""The inputs and outputs of a network."""

import math

from nnet.components.fields import POSITIVE
from nnet.model.network import InputNode
from nnet.model.xconfig.layer import AFFINE, VARIANTS, Layer, check_below
from nnet.model.xconfig.options import boolean, choice, forwarded, integer, optional_size, real, settings, size
from nnet.model.xconfig.signals import Signal


class Input(Layer, kinds="input"):
    dim = size()

    takes_input = False

    def build(self, x: Signal) -> Signal:
        self.variants = VARIANTS
        self.add_line("input-node", self.name, InputNode(self.dim), {"dim": self.dim})
        return self.define(self.name, self.dim)


class Output(Layer, kinds="output"):
    dim = optional_size()
    objective_type = choice("linear", "quadratic")
    output_delay = integer(0)

    def build(self, x: Signal) -> None:
        if self.given.get("dim") == x.dim:
            self.consulted.add("dim")
        self.output(self.name, x.offset(self.output_delay), self.objective_type)


class OutputLayer(Output, kinds="output-layer"):
    """An affine component that starts at zero, with a log-softmax."""

    bottleneck_dim = optional_size()
    orthonormal_constraint = real(1.0, POSITIVE)
    include_log_softmax = boolean(True)
    ng_affine_options = settings()
    ng_linear_options = settings()
    learning_rate_factor = forwarded()
    l2_regularize = forwarded()
    max_change = real(1.5)
    param_stddev = real(0.0)
    bias_stddev = real(0.0)

    def build(self, x: Signal) -> None:
        dim = self.dim or x.dim
        training = self.pick("learning-rate-factor l2-regularize max-change")
        if self.bottleneck_dim:
            check_below("bottleneck-dim", self.bottleneck_dim, "both dim and the input's dimension", min(dim, x.dim))
            scale = self.orthonormal_constraint
            fixed = {"orthonormal-constraint": scale, "param-stddev": scale / math.sqrt(x.dim), "max-change": 0.75}
            x = self.project(
                "linear", "LinearComponent", x, self.bottleneck_dim, fixed, self.ng_linear_options, training
            )
        x = self.project(
            "affine", AFFINE, x, dim, self.ng_affine_options, training, self.pick("param-stddev bias-stddev")
        )
        super().build(self.apply("log-softmax", "LogSoftmaxComponent", x) if self.include_log_softmax else x)

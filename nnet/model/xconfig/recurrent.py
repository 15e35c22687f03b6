"""What the LSTM and GRU layers share."""

from nnet.components.fields import PROPORTION, Allowed
from nnet.errors import NnetError
from nnet.model.xconfig.layer import AFFINE, Layer
from nnet.model.xconfig.options import Settings, boolean, integer, optional_proportion, optional_size, real, settings
from nnet.model.xconfig.signals import Signal, append


class RecurrentLayer(Layer):
    """The names of the parts are Kaldi's, since edits and later layers refer to them."""

    cell_dim = optional_size()
    delay = integer(-1, Allowed("other than zero", bool))
    clipping_threshold = real(30.0)
    zeroing_threshold = real(15.0)
    zeroing_interval = integer(20)
    ng_affine_options = settings("max-change=0.75")

    @property
    def regularization(self) -> Settings:
        """For the kinds that have l2-regularize."""
        return self.pick("l2-regularize") if "l2-regularize" in self.options else {}

    @property
    def decay(self) -> float | None:
        """The factor on the state at each step."""
        return None

    def previous(self, part: str, dim: int, scale: float | None = None) -> Signal:
        """A node of this layer one step earlier, or zero at the start."""
        state = Signal(self.full_name(part), dim)
        return Signal(f"IfDefined({(state if scale is None else state.scaled(scale)).offset(self.delay).text})", dim)

    def affine(self, part: str, component: str, x: Signal, dim: int) -> Signal:
        return self.project(part, AFFINE, x, dim, self.ng_affine_options, self.regularization, component=component)

    def product(self, part: str, component: str, left: Signal, right: Signal) -> Signal:
        return self.project(part, "ElementwiseProductComponent", append(left, right), left.dim, component=component)

    def truncate(self, part: str, component: str, x: Signal) -> Signal:
        """Limits the gradient that goes back through time."""
        limits = self.pick("clipping-threshold zeroing-threshold zeroing-interval")
        step = {"recurrence-interval": abs(self.delay), "scale": self.decay}
        return self.apply(part, "BackpropTruncationComponent", x, limits, step, component=component)


class Gated(RecurrentLayer):
    """Its gates are nodes of their own."""

    self_repair_scale_nonlinearity = real(1e-5, PROPORTION)
    ng_per_element_scale_options = settings("max-change=0.75")

    @property
    def dropout(self) -> Settings:
        """The options of the dropout on the gates; empty if there is none."""
        return {}

    def squash(self, part: str, component: str, type: str, x: Signal) -> Signal:
        return self.apply(part, type, x, component=component, self_repair_scale=self.self_repair_scale_nonlinearity)

    def gate(self, letter: str, x: Signal, undropped: str, dropout: str) -> Signal:
        """The node `letter_t`. With dropout, that is the component `dropout` on the node `undropped`."""
        if not self.dropout:
            return self.squash(f"{letter}_t", letter, "SigmoidComponent", x)
        x = self.squash(undropped, letter, "SigmoidComponent", x)
        return self.apply(f"{letter}_t", "DropoutComponent", x, self.dropout, component=dropout)

    def diagonal(self, part: str, component: str, x: Signal, *groups: Settings) -> Signal:
        options = self.ng_per_element_scale_options
        start = {} if options.keys() & {"param-mean", "param-stddev"} else {"param-mean": 0.0, "param-stddev": 1.0}
        return self.apply(
            part, "NaturalGradientPerElementScaleComponent", x, options, start, *groups, component=component
        )


class GateDropout(Gated):
    dropout_proportion = optional_proportion()
    dropout_per_frame = boolean(True)

    @property
    def dropout(self) -> Settings:
        return {} if self.dropout_proportion is None else self.pick("dropout-proportion dropout-per-frame")


class Projected(RecurrentLayer):
    """Its output is a projection of its cells, of which the first columns recur."""

    recurrent_projection_dim = optional_size()
    non_recurrent_projection_dim = optional_size()

    def sizes(self) -> tuple[int, int, int]:
        """Those of the cells, the recurrent columns and the whole projection."""
        if not (cells := self.cell_dim):
            raise NnetError("option 'cell-dim' is missing")
        recurrent = self.recurrent_projection_dim or cells // 4
        if not recurrent:
            raise NnetError(f"cell-dim={cells} is too small for the default recurrent-projection-dim, a quarter of it")
        projected = recurrent + (self.non_recurrent_projection_dim or recurrent)
        if projected > cells:
            raise NnetError(f"the two projections have {projected} columns, which is more than cell-dim={cells}")
        return cells, recurrent, projected

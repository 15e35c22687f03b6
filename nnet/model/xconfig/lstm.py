"""LSTMs: with a node for each gate, or ("fast") with one component for all of them."""

from nnet.errors import NnetError
from nnet.model.xconfig.options import boolean, optional_proportion, real, settings, size
from nnet.model.xconfig.recurrent import Gated, GateDropout, Projected, RecurrentLayer
from nnet.model.xconfig.signals import Signal, append, total


class AnyLstm(RecurrentLayer):
    l2_regularize = real(0.0)
    decay_time = real(-1.0)

    @property
    def decay(self) -> float:
        if self.decay_time < 0:
            return 1.0
        if self.decay_time <= abs(self.delay):
            raise NnetError(f"decay-time={self.decay_time:g} must be longer than the delay of {abs(self.delay)} frames")
        return 1 - abs(self.delay) / self.decay_time

    def normalized(self, part: str, x: Signal) -> Signal:
        """The output, after batch norm if the kind names it."""
        return self.apply(part, "BatchNormComponent", x) if "batchnorm" in self.steps else x


class Lstm(AnyLstm, Gated, kinds="lstm-layer"):
    component_order = """W_i.xr w_i.c W_f.xr w_f.c W_o.xr w_o.c W_c.xr i f o g h dropout c1 c2 m c W_rp.m r
        rp_t_batchnorm"""

    def build(self, x: Signal) -> Signal:
        cells = self.cell_dim or x.dim
        m = self.cell(x, cells, cells)
        self.truncate("r_t", "r", m)
        return m

    def cell(self, x: Signal, cells: int, recurrent: int) -> Signal:
        """m, from the input and the earlier c and r."""
        c = self.truncate("c_t", "c", total(*(Signal(self.full_name(part), cells) for part in ("c1_t", "c2_t"))))
        spliced, old_c = append(x, self.previous("r_t", recurrent)), self.previous("c_t", cells)

        def peephole_gate(letter: str, state: Signal) -> Signal:
            full = self.affine(f"{letter}1_t", f"W_{letter}.xr", spliced, cells)
            peephole = self.diagonal(f"{letter}2_t", f"w_{letter}.c", state, self.regularization)
            return self.gate(letter, total(full, peephole), f"{letter}_t_predrop", "dropout")

        i, f, o = peephole_gate("i", old_c), peephole_gate("f", old_c), peephole_gate("o", c)
        h = self.squash("h_t", "h", "TanhComponent", c)
        g = self.squash("g_t", "g", "TanhComponent", self.affine("g1_t", "W_c.xr", spliced, cells))
        self.product("c1_t", "c1", f, old_c)
        self.product("c2_t", "c2", i, g)
        return self.product("m_t", "m", o, h)

    def auxiliary(self, part: str) -> str:
        return super().auxiliary("c_t" if part == "c" else part)


class ProjectedLstm(Lstm, Projected, GateDropout, kinds="lstmp-layer lstmp-batchnorm-layer"):
    dropout_per_frame = boolean(False)

    def build(self, x: Signal) -> Signal:
        cells, recurrent, projected = self.sizes()
        y = self.affine("rp_t", "W_rp.m", self.cell(x, cells, recurrent), projected)
        self.truncate("r_t", "r", self.columns("r_t_preclip", y, 0, recurrent))
        return self.normalized("rp_t_batchnorm", y)


class AnyFastLstm(AnyLstm):
    ng_affine_options = settings("max-change=1.5")
    lstm_nonlinearity_options = settings("max-change=0.75")

    def cell(self, gates: Signal, *masks: Signal) -> Signal:
        """c and m side by side, from the four affine terms of each cell."""
        cells = gates.dim // 4
        x = append(gates, self.previous("c_trunc", cells), *masks)
        shape = {"cell-dim": cells, "use-dropout": bool(masks) or None}
        groups = shape, self.lstm_nonlinearity_options, self.regularization
        return self.add("lstm_nonlin", "LstmNonlinearityComponent", x, 2 * cells, *groups)

    def recur(self, letter: str, state: Signal, cells: int) -> None:
        """Truncate `state`, which is c and then the columns that go back to the gates, and split it again."""
        state = self.truncate(f"c{letter}_trunc", "", state)
        self.columns("c_trunc", state, 0, cells)
        self.columns(f"{letter}_trunc", state, cells, state.dim - cells)

    def unprojected(self, gates: Signal) -> Signal:
        state, cells = self.cell(gates), gates.dim // 4
        m = self.columns("m", state, cells, cells)
        self.recur("m", state, cells)
        return m

    def auxiliary(self, part: str) -> str:
        """Without a projection, the cells get a node only when a later layer reads them."""
        if part not in ("c", "c_t"):
            return super().auxiliary(part)
        if self.full_name("c") not in self.dims:
            state = self.full_name("lstm_nonlin")
            self.columns("c", Signal(state, self.dims[state]), 0, self.dims[state] // 2)
        return self.full_name("c")


class FastLstm(AnyFastLstm, kinds="fast-lstm-layer fast-lstm-batchnorm-layer"):
    def build(self, x: Signal) -> Signal:
        cells = self.cell_dim or x.dim
        gates = self.affine("W_all", "", append(x, self.previous("m_trunc", cells)), 4 * cells)
        return self.normalized("m_batchnorm", self.unprojected(gates))


class BottleneckLstm(AnyFastLstm, kinds="lstmb-layer"):
    bottleneck_dim = size()
    orthonormal_constraint = real(1.0)
    self_scale = real(1.0)

    def build(self, x: Signal) -> Signal:
        cells, options = self.cell_dim or x.dim, self.ng_affine_options
        x = append(x, self.previous("m_trunc", cells, self.self_scale))
        x = self.project(
            "W_all_a", "LinearComponent", x, self.bottleneck_dim, self.pick("orthonormal-constraint"), options
        )
        x = self.project("W_all_b", "LinearComponent", x, 4 * cells, options, self.regularization)
        gates = self.apply("W_all_b_so", "ScaleAndOffsetComponent", x, max_change=0.75)
        return self.apply("m_batchnorm", "BatchNormComponent", self.unprojected(gates))


class FastProjectedLstm(AnyFastLstm, Projected, kinds="fast-lstmp-layer fast-lstmp-batchnorm-layer"):
    dropout_proportion = optional_proportion()

    component_order = "W_all lstm_nonlin cr_trunc dropout_mask W_rp rp_batchnorm"

    def build(self, x: Signal) -> Signal:
        cells, recurrent, projected = self.sizes()
        gates = self.affine("W_all", "", append(x, self.previous("r_trunc", recurrent)), 4 * cells)
        state = self.cell(gates) if self.dropout_proportion is None else self.cell(gates, self._mask())
        c, m = self.columns("c", state, 0, cells), self.columns("m", state, cells, cells)
        y = self.affine("rp", "W_rp", m, projected)
        self.recur("r", append(c, self.columns("r", y, 0, recurrent)), cells)
        return self.normalized("rp_batchnorm", y)

    def _mask(self) -> Signal:
        """One column for each gate. The component reads nothing, so its node names itself as its input."""
        itself = Signal(self.full_name("dropout_mask"), 3)
        options = {"output-dim": 3}, self.pick("dropout-proportion")
        return self.add("dropout_mask", "DropoutMaskComponent", itself, 3, *options)

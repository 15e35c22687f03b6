"""GRUs: plain, projected (pgru) or with an output gate in place of the reset gate (opgru).

A "norm" kind renormalizes the recurrent columns and applies batch norm to the output. A "fast" kind has one
component for the candidate and the update.
"""

from nnet.model.xconfig.options import real, settings
from nnet.model.xconfig.recurrent import Gated, GateDropout, Projected
from nnet.model.xconfig.signals import Signal, append, total


class AnyGru(Gated):
    @property
    def has_output_gate(self) -> bool:
        return "opgru" in self.steps

    def gates(self, x: Signal, cells: int, recurrent: int, weights: str, undropped: str) -> list[Signal]:
        """z, and then o or r. `weights` and `undropped` make the names of a gate's parts from its letter."""
        spliced = append(x, self.previous("s_t", recurrent))
        sizes = {"z": cells, "o": cells} if self.has_output_gate else {"z": cells, "r": recurrent}
        return [
            self.gate(
                letter,
                self.affine(f"{letter}_t_pre", weights.format(letter), spliced, dim),
                undropped.format(letter),
                "dropout" if self.has_output_gate else f"dropout_{letter}",
            )
            for letter, dim in sizes.items()
        ]

    def renorm(self, part: str, x: Signal) -> Signal:
        return self.apply(part, "NormalizeComponent", x, component="renorm", target_rms=1.0)

    def batchnorm(self, part: str, x: Signal) -> Signal:
        return self.apply(part, "BatchNormComponent", x, component="batchnorm", target_rms=1.0)


class Gru(AnyGru, kinds="gru-layer"):
    component_order = """W_z.xs_z W_z.xs_r W_z.xs_o W_h.UW W_h.UW_elementwise dropout_z dropout_r z r o h h1 o1 y1 y2 y
        dropout W_s.ys s_r batchnorm renorm"""

    def build(self, x: Signal) -> Signal:
        cells = self.cell_dim or x.dim
        return self.truncate("s_t", "s_r", self.cell(x, self.previous("s_t", cells), cells))

    def cell(self, x: Signal, old: Signal, recurrent: int) -> Signal:
        """(1 - z) h + z old, times o if there is one."""
        z, second = self.gates(x, old.dim, recurrent, "W_z.xs_{}", "{}_predrop_t")
        if self.has_output_gate:
            h = total(
                self.affine("h_t_pre", "W_h.UW", x, old.dim), self.diagonal("h_t_pre2", "W_h.UW_elementwise", old)
            )
        else:
            reset = self.product("h1_t", "h1", second, self.previous("s_t", recurrent))
            h = self.affine("h_t_pre", "W_h.UW", append(x, reset), old.dim)
        h = self.squash("h_t", "h", "TanhComponent", h)
        new = self.product("y1_t", "y1", h, total(z.scaled(-1.0), Signal(f"Const(1.0, {z.dim})", z.dim)))
        y = self.apply("y_t", "NoOpComponent", total(new, self.product("y2_t", "y2", old, z)), component="y")
        return self.product("y_o_t", "o1", second, y) if self.has_output_gate else y


class ProjectedGru(Gru, Projected, kinds="pgru-layer opgru-layer"):
    def build(self, x: Signal) -> Signal:
        y, recurrent = self.projection("sn_t", x)
        self.truncate("s_t", "s_r", self.columns("s_t_preclip", y, 0, recurrent))
        return y

    def projection(self, part: str, x: Signal) -> tuple[Signal, int]:
        """The projected cells, and how many of their columns recur."""
        cells, recurrent, projected = self.sizes()
        return self.affine(part, "W_s.ys", self.cell(x, self.previous("y_t", cells), recurrent), projected), recurrent


class NormalizedGru(ProjectedGru, GateDropout, kinds="norm-pgru-layer"):
    def build(self, x: Signal) -> Signal:
        y, recurrent = self.projection("sn_nobatchnorm_t", x)
        state = self.columns("s_t_preclip", y, 0, recurrent)
        y = self.batchnorm("sn_t", y)
        self.truncate("s_t", "s_r", self.renorm("s_renorm_t", state))
        return y


class NormalizedOutputGru(ProjectedGru, GateDropout, kinds="norm-opgru-layer"):
    l2_regularize = real(0.0)

    def build(self, x: Signal) -> Signal:
        y, recurrent = self.projection("sn_nobatchnorm_t", x)
        output = self.batchnorm("sn_t", y)
        self.truncate("s_t", "s_r", self.renorm("s_t_preclip_renorm", self.columns("s_t_preclip", y, 0, recurrent)))
        return output


class FastGru(AnyGru, kinds="fast-gru-layer"):
    gru_nonlinearity_options = settings("max-change=0.75")

    component_order = """W_z.xh W_r.xh W_z.xs W_r.xs W_o.xs W_hpart.x z r o dropout dropout_z dropout_r gru_nonlin
        cdoto W_y.c W_y.cdoto renorm s_r batchnorm"""

    def build(self, x: Signal) -> Signal:
        cells = self.cell_dim or x.dim
        z, r = self.gates(x, cells, cells, "W_{}.xh", "")
        terms = z, r, self.affine("hpart_t", "W_hpart.x", x, cells), self.previous("s_t", cells)
        y = self.cell("y_t", "GruNonlinearityComponent", append(*terms), cells)
        self.truncate("s_t", "s_r", y)
        return y

    def cell(self, part: str, type: str, x: Signal, cells: int, recurrent: int | None = None) -> Signal:
        """The new cells, which the component gives after the candidates."""
        groups = {"cell-dim": cells, "recurrent-dim": recurrent}, self.gru_nonlinearity_options
        both = self.add("gru_nonlin_t", type, x, 2 * cells, *groups, component="gru_nonlin")
        return self.columns(part, both, cells, cells)


class FastProjectedGru(FastGru, Projected, kinds="fast-pgru-layer fast-opgru-layer"):
    def build(self, x: Signal) -> Signal:
        y, recurrent = self.projection("y_t", x)
        self.truncate("s_t", "s_r", self.columns("s_t_preclip" if self.has_output_gate else "s_t_pre", y, 0, recurrent))
        return y

    def projection(self, part: str, x: Signal) -> tuple[Signal, int]:
        """The projected cells, and how many of their columns recur."""
        cells, recurrent, projected = self.sizes()
        z, second = self.gates(x, cells, recurrent, "W_{}.xs", "{}_t_predrop")
        h, old = self.affine("hpart_t", "W_hpart.x", x, cells), self.previous("c_t", cells)
        if self.has_output_gate:
            c = self.cell("c_t", "OutputGruNonlinearityComponent", append(z, h, old), cells)
            return self.affine(part, "W_y.cdoto", self.product("cdoto", "", c, second), projected), recurrent
        terms = append(z, second, h, old, self.previous("s_t", recurrent))
        c = self.cell("c_t", "GruNonlinearityComponent", terms, cells, recurrent)
        return self.affine(part, "W_y.c", c, projected), recurrent


class FastNormalizedGru(FastProjectedGru, GateDropout, kinds="fast-norm-pgru-layer fast-norm-opgru-layer"):
    def build(self, x: Signal) -> Signal:
        y, recurrent = self.projection("y_t_tmp", x)
        self.truncate("s_t", "s_r", self.renorm("s_t_renorm", self.columns("s_t_pre", y, 0, recurrent)))
        return self.batchnorm("y_t", y)

"""The processor that code is made for."""

from typing import NamedTuple

from nnet.backends.cpu.ir import vector_type


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str  # as LLVM lists them: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def vectors(self, itemsize: int) -> "Vectors":
        width = 64 if self.has("avx512f") else 32 if self.has("avx") else 16
        # Without a fused multiply-add, each product passes through a register of its own.
        registers = 32 if width == 64 or not self.is_x86 else 16 if self.has("fma") else 15
        return Vectors(width // itemsize, itemsize, registers)


class Vectors(NamedTuple):
    """All that the code generators need to know of a target and a number type."""

    lanes: int
    itemsize: int
    registers: int  # that a tile may use

    @property
    def element(self) -> str:
        return "float" if self.itemsize == 4 else "double"

    @property
    def type(self) -> str:
        return vector_type(self.lanes, self.element)

    @property
    def bytes(self) -> int:
        return self.lanes * self.itemsize

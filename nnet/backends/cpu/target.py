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
        return Vectors(width // itemsize, itemsize, 16 if self.is_x86 and width < 64 else 32)


class Vectors(NamedTuple):
    """All that the code generators need to know of a target and a number type."""

    lanes: int
    itemsize: int
    registers: int

    @property
    def element(self) -> str:
        return "float" if self.itemsize == 4 else "double"

    @property
    def type(self) -> str:
        return vector_type(self.lanes, self.element)

    @property
    def bytes(self) -> int:
        return self.lanes * self.itemsize

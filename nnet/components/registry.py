"""Every component type by its Kaldi name. Importing a family registers its types."""

from nnet.components import activations, affine, convolution, dropout, normalization
from nnet.components.base import COMPONENT_TYPES, Component
from nnet.components.config_line import quoted, suggestion
from nnet.errors import NnetError
from nnet.io.tokens import Reader

__all__ = ["COMPONENT_TYPES", "FAMILIES", "component_type", "read_component"]

FAMILIES = (activations, affine, convolution, dropout, normalization)


def component_type(name: str) -> type[Component]:
    if name not in COMPONENT_TYPES:
        hint = suggestion(name, COMPONENT_TYPES, likeness=0.9)  # the common suffix makes any two names look alike
        raise NnetError(f"unknown or unsupported component type {quoted(name)}{hint}")
    return COMPONENT_TYPES[name]


def read_component(reader: Reader) -> Component:
    return component_type(reader.token().removeprefix("<").removesuffix(">")).read(reader)

"""Every component type by its Kaldi name."""

from importlib import import_module
from pathlib import Path

from nnet.components.base import COMPONENT_TYPES, Component
from nnet.components.config_line import quoted, suggestion
from nnet.errors import NnetError
from nnet.io.tokens import Reader

__all__ = ["COMPONENT_TYPES", "component_type", "read_component"]

# Importing a family registers its types.
for _path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
    import_module(f"{__package__}.{_path.stem}")


def component_type(name: str) -> type[Component]:
    if name not in COMPONENT_TYPES:
        hint = suggestion(name, COMPONENT_TYPES, likeness=0.9)  # the common suffix makes any two names look alike
        raise NnetError(f"unknown component type {quoted(name)}{hint}")
    return COMPONENT_TYPES[name]


def read_component(reader: Reader) -> Component:
    return component_type(reader.token().removeprefix("<").removesuffix(">")).read(reader)

"""Components that surgery makes from the values of others."""

from typing import Any, TypeVar

from nnet.components.base import Component, UpdatableComponent
from nnet.components.fields import InFile

C = TypeVar("C", bound=Component)


def make_component(kind: type[C], **values: Any) -> C:
    """The fields that are not given take their defaults."""
    component = kind()
    for name, value in values.items():
        kind.fields[name].assign(component, value)
    for name, field in kind.fields.items():
        if name not in vars(component) and field.in_file is not InFile.FORMER:
            field.assign(component, field.default_for(component))
    component.check()
    return component


def training_options(component: UpdatableComponent) -> dict[str, Any]:
    """The learning rate, max-change and the like."""
    return {name: getattr(component, name) for name in UpdatableComponent.fields}

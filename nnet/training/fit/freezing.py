"""Holding some layers still while the others train."""

import logging
from collections.abc import Mapping

from nnet.components.base import Component, UpdatableComponent
from nnet.components.normalization import BatchNormComponent
from nnet.components.weights import MatrixComponent
from nnet.errors import located
from nnet.training.fit.patterns import matching

_log = logging.getLogger(__name__)


def freeze(components: Mapping[str, Component], patterns: str) -> None:
    """Stop all that changes the function of the components that match: updates, the constraint and batch norm.

    The patterns are separated by spaces or commas. Use this on a copy, since a model file would keep these settings.
    """
    with located("--freeze"):
        words = patterns.replace(",", " ").split()
        names = {name: None for pattern in words for name in matching(pattern, components, "component")}
    for name in names:
        component = components[name]
        if isinstance(component, UpdatableComponent):
            component.learning_rate = 0.0
        if isinstance(component, MatrixComponent):
            component.orthonormal_constraint = 0.0
        if isinstance(component, BatchNormComponent):
            if component.count:
                component.test_mode = True
            else:
                _log.warning("%s has no statistics to freeze, so it will gather them.", name)
    if names:
        _log.info("Froze %s", " ".join(names))

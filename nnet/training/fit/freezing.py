"""Holding some layers still while the others train."""

import logging

from nnet.compiler.state import NetworkState
from nnet.components.base import UpdatableComponent
from nnet.components.dropout import RandomComponent
from nnet.components.normalization import BatchNormComponent
from nnet.components.weights import MatrixComponent
from nnet.errors import located
from nnet.training.fit.patterns import matching

_log = logging.getLogger(__name__)


def freeze(state: NetworkState, patterns: str) -> set[str]:
    """Stop all that changes the function of the components that match: updates, the constraint and batch norm.

    The patterns are separated by spaces or commas. Use this on a copy, since a model file would keep these settings.
    Gives the names of the components in which nothing is to change. Dropout goes on, and follows its schedule.
    """
    components, words = state.components, patterns.replace(",", " ").split()
    firsts = {name: state.ties[name].name if name in state.ties else name for name in components}
    with located("--freeze"):
        chosen = {firsts[name] for pattern in words for name in matching(pattern, components, "component")}
    names = [name for name in components if firsts[name] in chosen]  # Tied components freeze together.
    still = {name for name in names if not isinstance(components[name], RandomComponent)}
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
                still -= {name, name.partition("/")[0]}
    if names:
        _log.info("Froze %s", " ".join(names))
    return still

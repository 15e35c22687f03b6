"""Options and arguments that several programs declare alike."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator that stands for these, written one above the other."""

    def declare(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return declare

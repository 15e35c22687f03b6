"""Decorators that declare a program with Kaldi's conventions.

    @program("nnet-copy --binary=false 0.raw 0.txt")
    @option("binary", True, "Write in binary form.")
    @option("scale", 1.0, "Factor on the parameters.", minimum=0)
    @no_effect("read-cache", "write-cache")
    @refused("edits", "")
    @argument("model-in")
    @argument("model-out")
    def command(binary: bool, scale: float, model_in: str, model_out: str) -> None:
        '''Copy a model.'''

A program fails by raising NnetError. `--config`, `--verbose`, `--print-args` and `--help` are added to each;
a function that has a `verbose` parameter is given that one.
"""

import inspect
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from nnet.cli.arguments import Boolean, Real, split_arguments
from nnet.cli.logs import progress, set_verbosity
from nnet.errors import NnetError

__all__ = ["argument", "no_effect", "option", "program", "progress", "refused"]

F = TypeVar("F", bound=Callable[..., Any])

Value = bool | int | float | str


def program(*examples: str, kind: "type[Program] | None" = None) -> Callable[[Callable[..., None]], click.Command]:
    """Make a program of a function. Its docstring and the example command lines are its help."""

    def declare(function: Callable[..., None]) -> click.Command:
        takes_verbose = "verbose" in inspect.signature(function).parameters
        standard = [
            option("help", False, "Print this text.", expose_value=False),
            option("print-args", True, "Print the command line to stderr.", expose_value=False),
            option(
                "verbose", 0, "Above 0, log details; below 0, only warnings and errors.", expose_value=takes_verbose
            ),
            option("config", "", "File of options, one a line. The command line overrides it.", expose_value=False),
        ]
        command = click.command(cls=kind or Program, add_help_option=False)(function)
        for add_option in reversed(standard):
            add_option(command)
        command.examples = examples
        return command

    return declare


def option(
    name: str,
    default: Value | None,
    help: str,
    *,
    type: type[Value] | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Sequence[str] = (),
    aliases: Sequence[str] = (),
    **attributes: Any,
) -> Callable[[F], F]:
    """`--name=value`, passed as `name` with underscores for dashes and dots.

    The type is that of `default`; with a default of None, give `type`. Other attributes (`required`) go to click.
    """
    kind = type or default.__class__
    value_type: click.ParamType[Any]
    if choices:
        value_type = click.Choice(choices)
    elif kind is bool:
        value_type = Boolean()
    elif kind is int:
        value_type = click.IntRange(_whole(minimum, -(2**31)), _whole(maximum, 2**31 - 1))
        value_type.name = "integer"
    elif kind is float:
        value_type = Real(minimum, maximum)
    else:
        value_type = click.STRING
    if default is not None:
        attributes["default"] = default
    flags = [f"--{spelling}" for spelling in (name, *aliases)]
    return click.option(*flags, _identifier(name), cls=_Option, type=value_type, help=help, **attributes)


def argument(name: str, *, optional: bool = False, many: bool = False) -> Callable[[F], F]:
    """A positional argument. With `many`, a tuple of one or more; an `optional` one that is missing is None."""
    return click.argument(_identifier(name), metavar=f"<{name}>", required=not optional, nargs=-1 if many else 1)


def no_effect(*names: str) -> Callable[[F], F]:
    """Options that only tune Kaldi's internals. They take any value or none, and the function does not see them."""

    def declare(function: F) -> F:
        for name in reversed(names):
            click.option(f"--{name}", _identifier(name), cls=_Ignored, type=_Anything(), expose_value=False)(function)
        return function

    return declare


def refused(name: str, default: Value, reason: str = "") -> Callable[[F], F]:
    """An option of Kaldi's that would change the result and is not implemented: an error unless at `default`."""

    def check(_context: click.Context, _parameter: click.Parameter, value: Value) -> None:
        if value != default:
            raise NnetError(f"--{name}={_spell(value)} is not supported" + (f": {reason}" if reason else ""))

    return option(name, default, "Only the default is supported.", callback=check, expose_value=False)


def _identifier(name: str) -> str:
    return name.replace("-", "_").replace(".", "_")


def _whole(bound: float | None, widest: int) -> int:
    return widest if bound is None else int(bound)


def _spell(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else shlex.quote(str(value))


class _Anything(Boolean):
    """A boolean only in that the option may come without a value."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> bool:
        return True


class _Ignored(click.Option):
    def get_help_record(self, ctx: click.Context) -> None:
        return None


class _Option(click.Option):
    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        has_default = isinstance(self.default, Value)
        usage = f"{self.opts[0]}={_spell(self.default) if has_default else self.type.name.upper()}"
        notes = [self.help or ""]
        if isinstance(self.type, click.Choice):
            notes.append(f"One of {', '.join(self.type.choices)}.")
        notes += [f"Also spelt {alias}." for alias in self.opts[1:]] + ["Required."] * self.required
        return usage, " ".join(notes)


class Program(click.Command):
    examples: Sequence[str] = ()

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {parameter.name: parameter for parameter in self.params if isinstance(parameter, click.Option)}
        given, positional = split_arguments(args, options.values())
        latest = dict(word.removeprefix("--").split("=", 1) for word in given)

        def standard(name: str) -> Any:
            parameter = options[_identifier(name)]
            return parameter.type(latest.get(name, parameter.default), parameter, ctx)

        if standard("help") or not args:
            click.echo(self.get_help(ctx), err=not args)
            ctx.exit(0 if args else 1)
        if standard("print-args"):
            sys.stderr.write(shlex.join([ctx.command_path, *args]) + " \n")
        set_verbosity(standard("verbose"))
        self._check_count(ctx, len(positional))
        return super().parse_args(ctx, [*given, "--", *positional])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        pieces = ["[options]"]
        for parameter in self._arguments():
            piece = f"{parameter.metavar}{'...' if parameter.nargs < 0 else ''}"
            pieces.append(piece if parameter.required else f"[{piece}]")
        return pieces

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if ignored := [parameter.opts[0] for parameter in self.params if isinstance(parameter, _Ignored)]:
            with formatter.section("Accepted for Kaldi's scripts, with no effect"):
                formatter.write("".join(f"  {name}\n" for name in ignored))
        if self.examples:
            with formatter.section("Examples"):
                lines = [line for example in self.examples for line in inspect.cleandoc(example).splitlines()]
                formatter.write("".join(f"  {line}\n" for line in lines))

    def _arguments(self) -> list[click.Argument]:
        return [parameter for parameter in self.params if isinstance(parameter, click.Argument)]

    def _check_count(self, ctx: click.Context, count: int) -> None:
        arguments = self._arguments()
        too_few = count < sum(parameter.required for parameter in arguments)
        too_many = count > len(arguments) and all(parameter.nargs > 0 for parameter in arguments)
        if too_few or too_many:
            usage = " ".join([ctx.command_path, *self.collect_usage_pieces(ctx)])
            raise NnetError(f"too {'few' if too_few else 'many'} arguments ({count}); usage: {usage}")

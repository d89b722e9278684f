"""Lets commands share options. Typer reads only a flat signature, so `add_command` makes one.

A parameter whose type is a dataclass stands for that class's fields, and one that is annotated
with `MadeBy` stands for the parameters of a function. The command gets the finished value.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperArgument, TyperCommand

Texts = list[str] | None


class Setting:
    """An option with a variable: the parameter `tls_ca` is --tls-ca and FEDSCAFFOLD_TLS_CA."""

    def __init__(self, metavar: str | None, text: str, **details: Any) -> None:
        self.option = functools.partial(typer.Option, metavar=metavar, help=text, **details)


class MadeBy:
    """Marks a parameter whose value a function makes. Give `parameters` if it takes any keywords.

    A context manager that the function returns stays entered until the command ends.
    """

    def __init__(self, function: Callable[..., Any], parameters: Sequence[Parameter] = ()) -> None:
        self._function = function
        self._parameters = parameters or signature(function).parameters.values()

    def flat_parameters(self) -> Iterator[Parameter]:
        for parameter in self._parameters:
            match _mark_on(parameter):
                case MadeBy() as inner:
                    yield from inner.flat_parameters()
                case Setting() as setting:
                    name, kind = parameter.name, get_args(parameter.annotation)[0]
                    variable = f"FEDSCAFFOLD_{name.upper()}"
                    option = setting.option(flag_of(name), envvar=variable)
                    yield keyword(name, kind, option, parameter.default)
                case _:
                    yield parameter.replace(kind=Parameter.KEYWORD_ONLY)

    def call(self, flat_values: dict[str, Any], stack: ExitStack) -> Any:
        values = {}
        for parameter in self._parameters:
            if isinstance(inner := _mark_on(parameter), MadeBy):
                values[parameter.name] = inner.call(flat_values, stack)
            else:
                values[parameter.name] = flat_values[parameter.name]
        made = self._function(**values)
        return stack.enter_context(made) if isinstance(made, AbstractContextManager) else made


class _Command(TyperCommand):
    """Puts back the help of arguments, which click 8.5 erases under the typer that Flower needs."""

    def __init__(self, name: str, *, callback: Callable[..., None], **details: Any) -> None:
        super().__init__(name, callback=callback, **details)
        declared = signature(callback).parameters
        for each in self.params:
            if isinstance(each, TyperArgument):
                each.help = getattr(_mark_on(declared[str(each.name)]), "help", None)


def add_command(group: typer.Typer, name: str, function: Callable[..., None]) -> None:
    command = MadeBy(function)

    def run(**flat_values: Any) -> None:
        with ExitStack() as stack:
            command.call(flat_values, stack)

    parameters = list(command.flat_parameters())
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__doc__ = function.__doc__
    group.command(name, cls=_Command)(run)


def repeatable(metavar: str, text: str) -> Any:
    """The option for a parameter of type `Texts`."""
    return typer.Option(metavar=metavar, help=f"{text} Repeatable.")


def keyword(name: str, kind: Any, option: object, default: object = None) -> Parameter:
    """The parameter `name: Annotated[kind, option] = default`."""
    annotation = Annotated[kind, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _mark_on(parameter: Parameter) -> object:
    kind: Any = parameter.annotation
    if arguments := get_args(kind):
        return arguments[-1]
    return MadeBy(kind) if isinstance(kind, type) and dataclasses.is_dataclass(kind) else None

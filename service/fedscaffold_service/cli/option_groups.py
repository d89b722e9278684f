"""Options that have a FEDSCAFFOLD_* variable, and groups of them that commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer


def setting(flag: str, metavar: str | None, text: str, **details: Any) -> Any:
    """An option whose variable is its flag's name after FEDSCAFFOLD_."""
    variable = f"FEDSCAFFOLD_{flag.removeprefix('--').replace('-', '_').upper()}"
    return typer.Option(flag, envvar=variable, metavar=metavar, help=text, **details)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter whose type is a dataclass with that class's fields, as options."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for name, group in groups.items():
            fields = {field.name: arguments.pop(field.name) for field in dataclasses.fields(group)}
            arguments[name] = group(**fields)
        command(**arguments)

    options = [parameter for name, parameter in parameters.items() if name not in groups]
    for group in groups.values():
        options += inspect.signature(group).parameters.values()
    return with_parameters(run, options)


def with_parameters(
    command: Callable[..., None], parameters: list[inspect.Parameter]
) -> Callable[..., None]:
    """Typer reads both the signature and the annotations."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command

"""Turn the option table into click flags, and group them in `--help`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from lpconvert.settings.option_types import FLAG
from lpconvert.settings.options import OPTIONS, applies_to, flag_of

Callback = TypeVar("Callback", bound=Callable[..., Any])

_SHORT_FLAGS = {"output": "-o", "jobs": "-j"}
model_argument = click.argument("model", type=click.Path(), required=False)


class Program(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        """On Windows click would match `--exclude-nodes '*lstm*'` against the current folder."""
        options["windows_expand_args"] = False
        return super().main(*args, **options)


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if (record := parameter.get_help_record(ctx)) is not None:
                option = OPTIONS.get(parameter.name or "")
                title = option.metadata["group"] if option else "General"
                groups.setdefault(title, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


def display_flags(callback: Callback) -> Callback:
    for decorate in (
        click.option("-v", "--verbose", is_flag=True, help="Say more, and show an error's trace."),
        click.option("-q", "--quiet", is_flag=True, help="Print only failures."),
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    ):
        callback = decorate(callback)
    return callback


def conversion_flags(command: str) -> Callable[[Callback], Callback]:
    def decorate(callback: Callback) -> Callback:
        callback = display_flags(callback)
        for name in reversed(OPTIONS):
            if applies_to(name, command):
                callback = option_flag(name)(callback)
        return callback

    return decorate


def option_flag(name: str) -> Callable[[Callback], Callback]:
    option = OPTIONS[name]
    kind, text = option.metadata["kind"], option.metadata["help"]
    names = [*_SHORT_FLAGS.get(name, "").split(), flag_of(name), name]
    if isinstance(option.default, bool):
        return click.option(*names, is_flag=True, help=text)
    if kind is FLAG:
        both = f"{flag_of(name)}/--no-{flag_of(name).removeprefix('--')}"
        return click.option(both, name, default=None, help=text)
    if option.default not in (None, ()):
        text += f" Default: {option.default}."
    # Values stay text here. options.py parses them, for files and flags alike.
    shape = click.Choice(kind.choices) if kind.choices else click.Path() if kind.is_path else str
    return click.option(
        *names, type=shape, metavar=kind.metavar or None, multiple=kind.repeats, help=text
    )


def given_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Only what the user typed, so that a config file's values stand otherwise."""
    context = click.get_current_context()
    return {
        name: False if OPTIONS[name].default is True else value
        for name, value in flags.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }

"""What both command lines share: the folder option, and errors without tracebacks."""

import json
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from treecast_core.errors import TreecastError, UsageError, reason
from treecast_core.system.files import Role

F = TypeVar("F", bound=Callable[..., Any])


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except TreecastError as error:
            say(f"Error: {error}")
            ctx.exit(error.exit_status)
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            say(f"Error: {reason(error)}{where}. Check the path, its permissions and the free space, then try again.")
            ctx.exit(1)


class Seconds(click.FloatRange):
    name = "seconds"

    def __init__(self) -> None:
        super().__init__(min=0)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        return seconds if seconds == seconds else self.fail("give a number of seconds.", param, ctx)


def folder_option(role: Role) -> Callable[[F], F]:
    return click.option(
        "--dir",
        "folder",
        metavar="FOLDER",
        callback=lambda _context, _option, given: role.folder(given),
        help=f"The {role.name}'s folder. Default: ${role.variable}, else {role.system_folder} or a per-user one.",
    )


DECIMAL = r"[+-]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|(?i:[+-]?(nan|inf))"


def key_values(_context: object, option: click.Parameter, given: tuple[str, ...]) -> dict[str, object]:
    found: dict[str, object] = {}
    for pair in given:
        key, has_value, value = (part.strip() for part in pair.partition("="))
        if not (key and has_value):
            raise UsageError(f"{option.opts[0]} takes KEY=VALUE, such as lr=0.01, not {pair[:80]!r}.")
        if key in found:
            raise UsageError(f"{option.opts[0]} gives {key!r} twice. Keep one.")
        found[key] = _typed(value)
    return found


def metric_values(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, object]:
    """A metric is never a version, and one that stayed text would drop out of the mean."""
    return {
        key: float(value) if isinstance(value, str) and re.fullmatch(DECIMAL, value) else value
        for key, value in key_values(context, option, given).items()
    }


def _typed(value: str) -> object:
    """Numbers, true and false are what they look like. A version such as 1.10 would lose a digit, so it stays text."""
    if re.fullmatch(
        r"true|false|-?(0|[1-9][0-9]{0,17})(\.(0|[0-9]*[1-9]))?|-?[0-9](\.[0-9]+)?[eE][+-]?[0-9]{1,2}", value
    ):
        return json.loads(value)
    return value


def say(text: str) -> None:
    click.echo(text, err=True)


def command_line(*words: str | Path) -> str:
    return shlex.join(map(str, words))

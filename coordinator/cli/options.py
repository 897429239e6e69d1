"""Options and argument types that several commands share."""

import re
from collections.abc import Iterable

import click
import msgspec

from treecast_core.system.cli import folder_option
from treecast_core.system.files import COORDINATOR

with_folder = folder_option(COORDINATOR)
as_json = click.option("--json", "wants_json", is_flag=True, help="Print JSON.")
with_round = click.option(
    "--round", "number", type=click.IntRange(min=1, max=1 << 53), metavar="N", help="Default: the latest."
)
with_channel = click.option("--channel", metavar="NAME", help="Only this channel.")


def split_names(_context: object, _option: object, given: Iterable[str]) -> list[str]:
    """`a,b`, `a, b` and a repeated option all mean the same."""
    return [name for part in given for name in re.split(r"[,\s]+", part) if name]


def print_json(value: object) -> None:
    click.echo(msgspec.json.encode(value))

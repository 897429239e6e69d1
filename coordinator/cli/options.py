"""Options and argument types that several commands share."""

import re
from collections.abc import Iterable

import click
import msgspec

from treecast_core.errors import UsageError
from treecast_core.system.cli import Seconds, folder_option
from treecast_core.system.files import COORDINATOR

with_folder = folder_option(COORDINATOR)
as_json = click.option("--json", "wants_json", is_flag=True, help="Print JSON.")
with_round = click.option(
    "--round", "number", type=click.IntRange(min=1, max=1 << 53), metavar="N", help="Default: the latest."
)
with_channel = click.option("--channel", metavar="NAME", help="Only this channel.")


def _quorum(_context: object, _option: object, given: str | None) -> int | float | None:
    if given is None:
        return None
    if re.fullmatch(r"0*[1-9][0-9]{0,8}", given := given.strip()):
        return int(given)
    if re.fullmatch(r"[0-9]+(\.[0-9]+)? ?%", given) and 0 < float(given[:-1]) <= 100:
        return float(given[:-1]) / 100
    raise UsageError(f"--quorum takes a count such as 30, or a share such as 90%, not {given!r}.")


with_quorum = click.option("--quorum", callback=_quorum, metavar="N|P%", help="How many devices will do. Default: all.")
with_grace = click.option("--grace", type=Seconds(), default=0, help="After the quorum, wait this long for the rest.")


def split_names(_context: object, _option: object, given: Iterable[str]) -> list[str]:
    """`a,b`, `a, b` and a repeated option all mean the same."""
    return [name for part in given for name in re.split(r"[,\s]+", part) if name]


def print_json(value: object) -> None:
    click.echo(msgspec.json.encode(value, enc_hook=str))

"""Commands that bring a round's replies back."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from coordinator import api
from coordinator.cli import text
from coordinator.cli.options import as_json, print_json, with_channel, with_folder, with_grace, with_quorum, with_round
from coordinator.cli.progress import progress_display
from treecast_core.errors import TreecastError
from treecast_core.system.cli import Seconds, say

commands = click.Group()


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        as_json,
        click.option(
            "--max-bytes", type=click.IntRange(1), metavar="N", help="Of one reply. Default: four models and 64 MiB."
        ),
        click.option("--timeout", type=Seconds(), help="Default: wait while any device may still reply."),
        with_grace,
        with_quorum,
        with_channel,
        with_round,
        with_folder,
    ):
        command = option(command)
    return command


@commands.command()
@click.option("--out", required=True, type=click.Path(), metavar="FILE", help="Written as safetensors.")
@click.option("--bits", type=click.IntRange(api.MIN_BITS, api.MAX_BITS), help="Fewer bits for each number, for speed.")
@_shared_options
def average(folder: Path, number: int | None, channel: str | None, out: str, wants_json: bool, **options: Any) -> None:
    """Write the weighted mean of a round's replies, summed on the way."""
    delivery = api.Coordinator(folder).delivery(number, channel=channel)
    with _waiting(delivery) as on_progress:
        mean = delivery.average(out=out, on_progress=on_progress, **options)
    _report(mean, {"out": out if mean.weights else None}, f"Their mean is in {out}.", wants_json)


@commands.command()
@click.option("--out", required=True, type=click.Path(), metavar="FOLDER", help="Each reply becomes ROUND-ID.SUFFIX.")
@_shared_options
def collect(folder: Path, number: int | None, channel: str | None, out: str, wants_json: bool, **options: Any) -> None:
    """Fetch each reply to a round as it is."""
    delivery = api.Coordinator(folder).delivery(number, channel=channel)
    with _waiting(delivery) as on_progress:
        replies = delivery.collect(out, on_progress=on_progress, **options)
    _report(replies, {}, f"They are in {out}.", wants_json)


@contextmanager
def _waiting(delivery: api.Delivery) -> Iterator[Callable[[api.ReplyProgress], None]]:
    try:
        with progress_display(f"Round {delivery.round}") as on_progress:
            yield on_progress
    except KeyboardInterrupt:
        raise TreecastError("Stopped. The devices keep their replies, so the command can be run again.") from None


def _report(result: api.Mean | api.Replies, more: dict[str, object], where: str, wants_json: bool) -> None:
    counted = len(result.weights)
    if wants_json:
        print_json({key: value for key, value in vars(result).items() if key != "arrays"} | more)
    else:
        total = counted + len(result.missing)
        line = f"Round {result.round}: {counted} of {total} replies count, after {result.seconds:.2f} s."
        click.echo(f"{line} {where}" if counted else line)
    if not result.quorum_met:
        say("Error: the quorum was not met. The devices keep their replies, so the command can be run again.")
    if result.missing:
        say(text.missing(result.missing))
    sys.exit(not result.quorum_met)

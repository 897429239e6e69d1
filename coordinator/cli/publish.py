"""Commands that start and stop rounds."""

import sys
import time
from pathlib import Path

import click

from coordinator import api, client, control, submission
from coordinator.cli import text
from coordinator.cli.options import (
    as_json,
    print_json,
    split_names,
    with_channel,
    with_folder,
    with_grace,
    with_quorum,
    with_round,
)
from coordinator.cli.progress import progress_display
from treecast_core.errors import TreecastError
from treecast_core.protocol.names import DEFAULT_CHANNEL, check_channel
from treecast_core.system.cli import Seconds, key_values, say

commands = click.Group()


@commands.command()
@with_folder
@click.argument("path", type=click.Path(readable=False))
@click.option("--channel", metavar="NAME", default=DEFAULT_CHANNEL, show_default=True, help="Its line of models.")
@click.option("--standing", is_flag=True, help="Devices that match the selection later get it too.")
@click.option("--metadata", multiple=True, callback=key_values, metavar="KEY=VALUE", help="Signed with the model.")
@click.option("--name", help="Its name on devices. Default: the last part of PATH.")
@click.option("--to", multiple=True, metavar="ID,ID", help="Only these devices. Default: all.")
@click.option("--site", "sites", multiple=True, help="Only devices at one of these sites.")
@click.option("--label", "labels", multiple=True, help="Only devices with all of these labels.")
@click.option("--sample", type=click.IntRange(1, 1 << 31), metavar="N", help="N at random, of those online.")
@click.option("--seed", type=int, help="Makes --sample repeatable.")
@click.option("--topology", type=click.Choice(["striped", "binary"]), default="striped", show_default=True)
@with_quorum
@with_grace
@click.option("--timeout", type=Seconds(), help="Default: give up only when progress has stopped.")
@click.option("--no-wait", is_flag=True, help="Return as soon as the round has started.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and send nothing.")
@as_json
def publish(
    folder: Path,
    path: str,
    channel: str,
    standing: bool,
    metadata: dict[str, object],
    name: str | None,
    to: tuple[str, ...],
    sites: tuple[str, ...],
    labels: tuple[str, ...],
    sample: int | None,
    seed: int | None,
    topology: str,
    quorum: int | float | None,
    grace: float,
    timeout: float | None,
    no_wait: bool,
    dry_run: bool,
    wants_json: bool,
) -> None:
    """Send a file or a folder to the fleet, and wait until it is there. A PATH of - is the standard input."""
    began = time.monotonic()
    if path == "-":
        path, name = "/dev/stdin", name or submission.UNNAMED
    request = submission.request_for(
        path,
        selection=submission.selection(
            *(split_names(None, None, each) if each else None for each in (to, sites, labels))
        ),
        name=name,
        channel=channel,
        metadata=metadata,
        sample=sample,
        seed=seed,
        topology=topology,
        standing=standing,
        at_least=quorum if isinstance(quorum, int) else 0,
        dry_run=dry_run,
    )
    started = submission.submit(folder, path, request)
    for note in text.first_few(started.notes):
        say(f"Note: {note}")
    if dry_run:
        if wants_json:
            trees = [text.tree_nodes(tree, {}) for tree in started.trees]
            print_json({"trees": trees, "expected_seconds": started.expected_seconds, "limit": started.limit})
        else:
            click.echo(text.preview(started))
        return
    delivery = api.Delivery(folder, started, began)
    if no_wait:
        result = delivery.wait(quorum, timeout=0)
    else:
        try:
            with progress_display(f"Round {delivery.round}") as on_progress:
                result = delivery.wait(quorum, grace, timeout, on_progress)
        except KeyboardInterrupt:
            raise TreecastError(
                f"Stopped waiting. Round {delivery.round} goes on; `treecast cancel --round {delivery.round}` ends it."
            ) from None
    if wants_json:
        print_json(result)
    else:
        click.echo(f"Round {result.round} has started: {result.sha256}" if no_wait else text.result(result))
    if not (result.quorum_met or no_wait):
        say("Error: the quorum was not met. Absent devices catch up, unless the round is cancelled or replaced.")
        say(text.missing(result.missing))
        sys.exit(1)
    if result.missing and not no_wait:
        say(text.missing(result.missing))


@commands.command()
@with_folder
@with_round
@with_channel
def cancel(folder: Path, number: int | None, channel: str | None) -> None:
    """Stop a round, and delete its replies. Each device keeps the model that it has."""
    done = client.call(folder, control.Cancel(number, channel), control.Cancelled)
    click.echo(f"Round {done.round} is cancelled.")
    say(
        f"Each device stays on the model that it has in the channel {done.channel}"
        + (", and those that come later do not get this one" if done.was_standing else "")
        + f". To bring all to one model, publish that{' with --standing' * done.was_standing}."
    )


@commands.command("remove-channel")
@with_folder
@click.argument("channel")
def remove_channel(folder: Path, channel: str) -> None:
    """End CHANNEL, and delete its models on every device."""
    count = client.call(folder, control.RemoveChannel(check_channel(channel)), int)
    click.echo(f"The channel {channel} is removed. {count} devices delete its models, absent ones when they return.")

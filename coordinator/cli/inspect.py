"""Commands that show what is happening and what has happened."""

import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import click

from coordinator import client, control
from coordinator.cli import text
from coordinator.cli.options import as_json, print_json, with_channel, with_folder, with_round
from treecast_core.errors import UsageError, printable

commands = click.Group()
WATCH_SECONDS = 1


@commands.command()
@with_folder
@click.option("--all", "everyone", is_flag=True, help="List every device of a large fleet.")
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@with_channel
@as_json
def status(folder: Path, channel: str | None, everyone: bool, watch: bool, wants_json: bool) -> None:
    """Show the fleet."""
    with suppress(KeyboardInterrupt):
        while True:
            try:
                view = client.call(folder, control.Describe(channel), control.FleetView)
            except control.NotServing:
                if client.is_remote(folder):
                    raise
                from coordinator import history

                view = history.last_known_fleet(folder, channel)
            if wants_json:
                print_json(view)
            else:
                if watch:
                    click.clear()
                click.echo(text.fleet(view, everyone=everyone))
            if not watch:
                return
            time.sleep(WATCH_SECONDS)


@commands.command()
@with_folder
@with_channel
@as_json
def rounds(folder: Path, channel: str | None, wants_json: bool) -> None:
    """List past rounds."""
    from coordinator import history

    found = history.rounds(folder, channel)
    if wants_json:
        print_json(found)
        return
    rows = [
        [
            *(each.round, each.channel, each.name, each.sha256[:8], text.size(each.size), text.moment(each.time)),
            f"{each.delivered} of {each.recipients}",
            "kept" if each.snapshot_kept else None,
            "cancelled" if each.cancelled else "standing" if each.standing else "",
        ]
        for each in found
    ]
    header = ["ROUND", "CHANNEL", "NAME", "SHA256", "SIZE", "TIME", "DELIVERED", "SNAPSHOT", ""]
    click.echo("\n".join(text.table([header, *rows])) if rows else "No rounds yet.")


@commands.command()
@with_folder
@with_round
@with_channel
@as_json
def show(folder: Path, number: int | None, channel: str | None, wants_json: bool) -> None:
    """Show a round's config and trees."""
    from coordinator import history
    from treecast_core.relay.content.chunks import hash_at

    past = history.past_round(folder, number, channel)
    config, signed = past.record.config, past.record.signed
    if not wants_json:
        click.echo(f"Round {config.round}: {config.name}, {text.size(config.size)} in {config.chunks} chunks")
        click.echo(
            f"channel {config.channel}"
            + (f", metadata {printable(config.metadata.decode())}" if config.metadata else "")
        )
        click.echo(f"sha256 {config.sha256.hex()}\n\n{text.trees(past.trees)}")
        for note in text.first_few(past.record.plan.notes):
            click.echo(f"Note: {note}")
        return
    print_json(
        {
            "round": config.round,
            "channel": config.channel,
            "name": config.name,
            "is_folder": config.manifest_sha256 is not None,
            "metadata": config.parse_metadata(),
            "size": config.size,
            "sha256": config.sha256.hex(),
            "chunk_size": config.chunk_size,
            "chunk_sha256": [hash_at(past.hashes, index).hex() for index in range(config.chunks)],
            "config": signed.payload.hex(),
            "config_sha256": sha256(signed.payload).hexdigest(),
            "signature": signed.signature.hex(),
            "topology": past.record.topology,
            "cancelled": past.record.cancelled,
            "revisions": past.record.revisions,
            "trees": [text.tree_nodes(tree, past.addresses) for tree in past.trees],
        }
    )


@commands.command()
@with_folder
@click.option("--round", "number", type=click.IntRange(0, 1 << 53), metavar="N", help="Only this round's.")
@with_channel
@as_json
def errors(folder: Path, number: int | None, channel: str | None, wants_json: bool) -> None:
    """List the errors that devices have reported."""
    from coordinator import history

    found = history.errors(folder, number, channel)
    if wants_json:
        print_json(found)
        return
    rows = [
        [text.moment(error.time), error.round, error.device, error.kind, error.chunk, error.sender, error.detail]
        for error in found
    ]
    header = ["TIME", "ROUND", "DEVICE", "KIND", "CHUNK", "SENDER", "DETAIL"]
    click.echo("\n".join(text.table([header, *rows])) if rows else "No errors.")


@commands.command()
@with_folder
@with_round
@with_channel
@click.option("--out", type=click.Path(path_type=Path, dir_okay=False), help="Default: treecast-round-N.html.")
def report(folder: Path, number: int | None, channel: str | None, out: Path | None) -> None:
    """Write one self-contained HTML page about a round."""
    from coordinator import history
    from coordinator.report import render

    past = history.past_round(folder, number, channel)
    out = out or Path(f"treecast-round-{past.record.config.round}.html")
    if out.is_file() and out.suffix != ".html":
        raise UsageError(f"{out} exists and is not an .html file, so it is left alone. Choose another --out.")
    out.write_text(render(past), encoding="utf-8")
    click.echo(out)

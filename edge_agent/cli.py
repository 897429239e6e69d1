"""`treecast-agent`. Each command imports what it needs, so that `latest` and `wait` start fast."""

import json
from pathlib import Path

import click

from edge_agent.storage.models import Model, Models, hint_at_mistake
from treecast_core.errors import TreecastError, UsageError
from treecast_core.protocol.names import DEFAULT_CHANNEL
from treecast_core.system.cli import Commands, Seconds, command_line, folder_option, metric_values, say
from treecast_core.system.files import AGENT
from treecast_core.system.imports import deferring

with_folder = folder_option(AGENT)
with_channel = click.option("--channel", metavar="NAME", default=DEFAULT_CHANNEL, show_default=True)
as_json = click.option("--json", "wants_json", is_flag=True, help="Print its round, hash and metadata too, as JSON.")


@click.group(cls=Commands)
@click.version_option(package_name="treecast")
def main() -> None:
    """Receive models on this device, and relay them to others."""


@main.command()
@with_folder
def run(folder: Path) -> None:
    """Run the agent."""
    with deferring("urllib.request"):  # paho wants it only for proxies, and it takes 1.7 MiB.
        from edge_agent.service.main import serve
    from treecast_core.system import daemon

    daemon.run(lambda: serve(folder))


@main.command()
@with_folder
@click.argument("token")
@click.option("--id", "device", help="This device's id. Default: the host name and a digest of the hardware's id.")
@click.option("--proxy", metavar="URL", default="", help="An HTTP proxy, kept in agent.yaml. Default: $HTTPS_PROXY.")
def join(folder: Path, token: str, device: str | None, proxy: str) -> None:
    """Enrol this device with a TOKEN from `treecast token`."""
    import asyncio

    from edge_agent import join as joining
    from edge_agent import settings
    from treecast_core.protocol.joining import Token

    device = joining.default_id() if device is None else device
    asyncio.run(joining.join(folder, Token.parse(token), device, proxy))
    click.echo(device)
    if settings.load(folder).proxy:
        say("The proxy is kept in agent.yaml. If the device moves to another network, remove it there.")
    say(f"Joined. Next:\n  {command_line('treecast-agent', 'run', '--dir', folder)}")
    say(f"or, to run it as a service:\n  {command_line('sudo', 'treecast-agent', 'install', '--dir', folder)}")


@main.command()
@with_folder
@click.option("--token", help="For an image: leave this join token, and join on first boot.")
def install(folder: Path, token: str | None) -> None:
    """Set up and start the systemd service. The folder stays where it is, unless that is a home or /tmp."""
    from edge_agent import settings
    from edge_agent.service.main import TOKEN_FILE
    from treecast_core.protocol.joining import Token
    from treecast_core.system import install as installer
    from treecast_core.system.bundle import SETTINGS_FILE
    from treecast_core.system.files import make_folder, write_atomically

    if token:
        line = f"{Token.parse(token)}\n"
        if (folder / SETTINGS_FILE).exists():
            raise UsageError(f"{folder} is already enrolled. Leave out --token.")
        installer.check_machine()
        make_folder(folder)
        write_atomically(folder / TOKEN_FILE, line.encode())
    elif not (folder / TOKEN_FILE).exists():
        settings.load(folder)
    home = installer.install(AGENT, folder)
    say(f"{installer.describe(AGENT, folder, home)} Next:\n  sudo treecast-agent check")
    say(f"To let a trainer read the models:\n  sudo usermod -aG {AGENT.service} USER")


@main.command()
@click.option("--purge", is_flag=True, help="Delete its key, its models and on_model's home folder too.")
def uninstall(purge: bool) -> None:
    """Stop and remove the systemd service. Its folder is kept."""
    from treecast_core.system import install as installer

    say(installer.uninstall(AGENT, purge=purge))


@main.command("serve-command", hidden=True)
def serve_command() -> None:
    """Run one command for the installed agent, whose connection is the standard input."""
    from edge_agent.service import command_service
    from treecast_core.system import daemon

    daemon.run(command_service.serve_command)


def _print(model: Model, wants_json: bool) -> None:
    click.echo(json.dumps(vars(model), default=str) if wants_json else model.path)


@main.command()
@with_folder
@with_channel
@as_json
def latest(folder: Path, channel: str, wants_json: bool) -> None:
    """Print the path of the newest verified model."""
    models = Models(folder, channel)
    if not (model := models.latest()):
        raise TreecastError(
            f"There is no model in the channel {channel} in {folder} yet. `treecast-agent wait` waits for one."
            + hint_at_mistake(models)
        )
    _print(model, wants_json)


@main.command()
@with_folder
@with_channel
@click.option("--sha256", metavar="HASH", help="Wait for the model with this hash.")
@click.option("--after", type=click.IntRange(min=0), metavar="ROUND", help="Wait for a model of a later round.")
@click.option("--timeout", type=Seconds(), help="Give up after this long.")
@as_json
def wait(
    folder: Path, channel: str, sha256: str | None, after: int | None, timeout: float | None, wants_json: bool
) -> None:
    """Wait for a model, and print its path."""
    _print(Models(folder, channel).wait_for(sha256, after=after, timeout=timeout), wants_json)


@main.command()
@with_folder
@click.option("--round", "number", type=click.IntRange(1, 1 << 53), metavar="N", required=True, help="The model's.")
@click.argument("file", type=click.Path(readable=False))
@click.option("--weight", type=float, default=1, metavar="W", show_default=True, help="Such as the count of examples.")
@click.option(
    "--metric", "metrics", multiple=True, callback=metric_values, metavar="KEY=VALUE", help="Such as loss=0.31."
)
def reply(folder: Path, number: int, file: str, weight: float, metrics: dict[str, object]) -> None:
    """Hand the agent this device's reply to a round. A FILE of - is the standard input."""
    Models(folder).reply(number, "/dev/stdin" if file == "-" else file, weight, metrics)
    say(f"The reply to round {number} is stored. The agent sends it when the coordinator asks.")


@main.command()
@with_folder
def check(folder: Path) -> None:
    """Tell why this device is not getting models."""
    from edge_agent.check.device import examine

    healthy = True
    for finding in examine(folder):
        click.echo(f"{'ok  ' if finding.ok else 'FAIL'} {finding.subject:12} {finding.text}")
        healthy &= finding.ok
    raise SystemExit(0 if healthy else 1)

"""Commands that set up, run and look after the coordinator itself."""

import secrets
from contextlib import closing
from pathlib import Path

import click
from click.core import ParameterSource

from coordinator import client, control
from coordinator.cli.options import with_folder
from treecast_core.protocol.names import BROKER_PORT, JOIN_PORT, METRICS_PORT, RELAY_PORT
from treecast_core.system.cli import command_line, say
from treecast_core.system.files import COORDINATOR

commands = click.Group()
PORT, PORT_OR_OFF = click.IntRange(1, 65535), click.IntRange(0, 65535)


@commands.command()
@click.argument("file", required=False, type=click.Path(path_type=Path, readable=False))
def demo(file: Path | None) -> None:
    """Train for a few rounds with 8 agents on this machine, or send them FILE."""
    from coordinator.cli.demo import run_demo

    run_demo(file)


@commands.command()
@with_folder
@click.option("--host", required=True, help="A name or IP address at which devices can reach this machine.")
@click.option("--fleet", help="The fleet's name in MQTT topics. Default: a random one.")
@click.option("--port", type=PORT, help="The one port that devices use, such as 443. The broker's is then local.")
@click.option("--broker-port", type=PORT, default=BROKER_PORT, show_default=True)
@click.option("--relay-port", type=PORT, default=RELAY_PORT, show_default=True)
@click.option("--join-port", type=PORT_OR_OFF, default=JOIN_PORT, show_default=True, help="0 turns joining off.")
@click.option("--metrics-port", type=PORT_OR_OFF, default=METRICS_PORT, show_default=True, help="0 turns metrics off.")
def init(folder: Path, host: str, fleet: str | None, port: int | None, broker_port: int, **ports: int) -> None:
    """Write a new fleet's keys and settings."""
    import msgspec

    from coordinator.admin import setup
    from coordinator.settings import CoordinatorSettings

    if port:
        source = click.get_current_context().get_parameter_source
        shared = {"relay_port": 0, "join_port": port}
        ports |= {name: each for name, each in shared.items() if source(name) is ParameterSource.DEFAULT}
        ports["port"] = port
    fields = {"fleet": fleet or f"fleet-{secrets.token_hex(3)}", "host": host, "broker": {"port": broker_port}, **ports}
    setup.init(folder, msgspec.convert(fields, CoordinatorSettings))
    say(f"Made a new fleet in {folder}. Next:")
    say(f"  {command_line('treecast', 'enroll', '--dir', folder, '--out', 'devices', 'pi-1', 'pi-2')}")
    say(f"  {command_line('treecast', 'serve', '--dir', folder)}")


@commands.command()
@with_folder
@click.option("--no-broker", is_flag=True, help="Mosquitto is started by someone else.")
def serve(folder: Path, no_broker: bool) -> None:
    """Run the coordinator, and its Mosquitto."""
    from coordinator.server import main
    from treecast_core.system import daemon

    daemon.run(lambda: main.serve(folder, run_broker=not no_broker))


@commands.command()
@with_folder
def install(folder: Path) -> None:
    """Set up and start the systemd service. The folder stays where it is, unless that is a home or /tmp."""
    from coordinator import settings
    from coordinator.admin import apparmor, mosquitto
    from treecast_core.system import install as installer

    if runs_broker := not settings.load(folder).broker.hosts:
        mosquitto.find_program()
    home = installer.install(
        COORDINATOR, folder, lambda home: apparmor.allow(home if runs_broker else None, reload=installer.is_booted())
    )
    say(f"{installer.describe(COORDINATOR, folder, home)} Next:\n  sudo treecast token")
    say(f"To let a user publish:\n  sudo usermod -aG {COORDINATOR.service} USER")


@commands.command()
@click.option("--purge", is_flag=True, help="Delete its folder too. Without the keys, every device must join again.")
def uninstall(purge: bool) -> None:
    """Stop and remove the systemd service. Its folder is kept."""
    from coordinator.admin import apparmor
    from treecast_core.system import install as installer

    say(installer.uninstall(COORDINATOR, purge=purge))
    apparmor.allow(None, reload=installer.is_booted())


@commands.command("rotate-key")
@with_folder
def rotate_key(folder: Path) -> None:
    """Move the fleet to a new signing key."""
    from coordinator.admin.enrolment import Admin

    with closing(Admin(folder)) as admin:
        admin.rotate_key()
    client.notify(folder, control.Reload())
    say("The fleet has a new signing key. Older backups cannot sign any more. Next:")
    say(f"  {command_line('treecast', 'backup', '--dir', folder, 'treecast-backup.tar.gz')}")


@commands.command()
@with_folder
@click.argument("archive", type=click.Path(path_type=Path))
def backup(folder: Path, archive: Path) -> None:
    """Save keys, settings and the registry in ARCHIVE, a new .tar.gz."""
    from coordinator.admin import setup

    client.notify(folder, control.Flush())
    setup.back_up(folder, archive)
    say(f"Saved {archive}. It holds the fleet's keys: keep it private. To restore, unpack it in an empty folder.")

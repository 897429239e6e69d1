"""Commands that change who is in the fleet."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coordinator import client, control
from coordinator.cli.options import split_names, with_folder
from treecast_core.errors import UsageError
from treecast_core.protocol.names import check_name
from treecast_core.system.cli import command_line, say

if TYPE_CHECKING:
    from coordinator.admin.enrolment import Admin
    from coordinator.records import Enrolment

commands = click.Group()
UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

with_ids = click.argument("devices", metavar="ID...", nargs=-1, required=True)


def with_description(command: Callable[..., Any]) -> Callable[..., Any]:
    command = click.option("--label", "labels", multiple=True, callback=split_names, help="A label to select by.")(
        command
    )
    command = click.option("--metered", is_flag=True, help="Never relay over the WAN link.")(command)
    return click.option("--site", help="Devices of one site share a LAN and one WAN link.")(command)


def _open_admin(folder: Path) -> "Admin":
    from coordinator.admin.enrolment import Admin

    return Admin(folder)


@contextmanager
def _changing(folder: Path) -> Iterator["Admin"]:
    with closing(_open_admin(folder)) as admin:
        yield admin
    client.notify(folder, control.Reload())


@commands.command()
@with_folder
@click.option("--out", required=True, type=click.Path(path_type=Path), help="Where to write each device's folder.")
@with_description
@click.option("--replace", is_flag=True, help="Give known ids new credentials, and revoke their old ones.")
@with_ids
def enroll(
    folder: Path, out: Path, site: str | None, metered: bool, labels: list[str], replace: bool, devices: tuple[str, ...]
) -> None:
    """Write a folder of settings and credentials for each device."""
    from coordinator.admin.enrolment import describe

    with _changing(folder) as admin:
        admin.enroll(devices, out, describe(site, metered, labels), replace=replace)
    click.echo("\n".join(str(out / device) for device in dict.fromkeys(devices)))
    say("Copy each folder to its device. Next, there:")
    say(f"  {command_line('treecast-agent', 'run', '--dir', out / devices[0])}")


@commands.command("set")
@with_folder
@click.option("--site", help="Its site; an empty one means none.")
@click.option("--metered/--no-metered", default=None)
@click.option("--label", "added", multiple=True, callback=split_names, help="Add a label.")
@click.option("--no-label", "removed", multiple=True, callback=split_names, help="Remove a label.")
@with_ids
def set_(
    folder: Path, site: str | None, metered: bool | None, added: list[str], removed: list[str], devices: tuple[str, ...]
) -> None:
    """Change the site, metering or labels of devices."""
    if site is None and metered is None and not added and not removed:
        raise UsageError("Nothing to change. Give --site, --metered, --no-metered, --label or --no-label.")

    def edit(enrolment: "Enrolment") -> None:
        enrolment.site = enrolment.site if site is None else site and check_name(site, "site name")
        enrolment.metered = enrolment.metered if metered is None else metered
        enrolment.labels = sorted({*enrolment.labels, *(check_name(label, "label") for label in added)} - {*removed})

    with _changing(folder) as admin:
        admin.change(devices, edit)


@commands.command()
@with_folder
@with_ids
def revoke(folder: Path, devices: tuple[str, ...]) -> None:
    """Shut devices or operators out, at once and for good."""
    from coordinator.admin import operators

    with closing(_open_admin(folder)) as admin:
        people = sorted(operators.certificates(folder).keys() & set(devices))
        enrolled = [name for name in devices if name not in people or admin.is_enrolled(name)]
        admin.revoke(enrolled)
        operators.revoke(folder, people)
        tokens = admin.tokens()
    say("Revoked. Back up again, since an older backup would let them back in.")
    if not enrolled:
        return
    _evict(folder)
    if tokens:
        say("A join token is still in force. If the device knows it, withdraw it: see `treecast token --list`.")


@commands.command()
@with_folder
@with_ids
def forget(folder: Path, devices: tuple[str, ...]) -> None:
    """Revoke devices and free their ids, so that a reflashed device can join again."""
    with closing(_open_admin(folder)) as admin:
        admin.forget(devices)
    say("Forgotten. Any device with a join token can now take these ids.")
    _evict(folder)


@commands.command()
@with_folder
@click.argument("name", required=False)
@click.option("--out", type=click.Path(path_type=Path), metavar="FOLDER", help="Where to write the operator's folder.")
def operator(folder: Path, name: str | None, out: Path | None) -> None:
    """Write a folder with which another machine can publish, average, collect and look. With no NAME, list them."""
    from coordinator.admin import operators

    with closing(_open_admin(folder)) as admin:
        if name is None and out is None:
            click.echo("\n".join(operators.certificates(folder)) or "No operators.")
            return
        if name is None or out is None:
            raise UsageError("Give both a NAME and --out FOLDER.")
        if admin.is_enrolled(name):
            raise UsageError(f"{name!r} is a device's id, and `treecast revoke` takes both. Choose another name.")
    operators.add(folder, name, out)
    click.echo(out)
    say("It lets its holder send any model to the fleet, so keep it private. Copy it to that machine. Next, there:")
    say(f"  {command_line('treecast', 'status', '--dir', out)}")


def _evict(folder: Path) -> None:
    from coordinator.admin.authority import REVOCATION_FILE

    if not client.notify(folder, control.Reload()):
        say(f"If a broker is running, restart it with {folder / 'keys' / REVOCATION_FILE}, or remove the device there.")


@commands.command()
@with_folder
@click.option("--expires", default="7d", show_default=True, help="How long it is good for, such as 30m, 12h or 90d.")
@with_description
@click.option("--list", "listing", is_flag=True, help="List the tokens in force.")
@click.option("--withdraw", metavar="TOKEN", help="Withdraw this token, or the one with this id.")
def token(
    folder: Path, expires: str, site: str | None, metered: bool, labels: list[str], listing: bool, withdraw: str | None
) -> None:
    """Print a join token, good for many devices."""
    from coordinator.admin.enrolment import describe

    with closing(_open_admin(folder)) as admin:
        if withdraw is not None:
            admin.withdraw_token(withdraw)
            say("Withdrawn. Devices that joined with it stay.")
        elif listing:
            for record in admin.tokens():
                click.echo(f"{record.id}  expires {time.strftime('%Y-%m-%d %H:%M %Z', time.localtime(record.expires))}")
        elif not (span := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd])", expires.strip().lower())):
            raise UsageError(
                f"--expires takes a number of up to 6 digits and a unit (s, m, h or d), such as 12h, not {expires!r}."
            )
        else:
            name, made = admin.new_token(float(span[1]) * UNITS[span[2]], describe(site, metered, labels))
            click.echo(made)
            say(f"Token {name} is good for {expires}. Next, on each device:\n  treecast-agent join TOKEN")

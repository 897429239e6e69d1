"""Turns a folder into a running systemd service with its own user, and removes that service."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from string import Template

from treecast_core.errors import TreecastError, UsageError
from treecast_core.system import accounts, placement
from treecast_core.system.files import AGENT, COORDINATOR, Role, sole_owner, template, write_atomically
from treecast_core.system.programs import find, run

UNIT_FOLDER = Path("/etc/systemd/system")
TRAINER = "treecast-trainer"
TRAINER_HOME = Path("/var/lib", TRAINER)
DEVICE_GROUPS = ("video", "render", "plugdev", "apex")  # Cameras, GPUs, and USB and Coral accelerators.


@dataclass(frozen=True)
class Layout:
    units: tuple[str, ...]  # The first is the service itself.
    secrets: tuple[str, ...]  # The entries that the service's group must not read.
    others: tuple[str, ...]  # Patterns for the other entries that treecast makes.


LAYOUTS = {
    COORDINATOR: Layout(
        units=("treecast.service",),
        secrets=("keys", COORDINATOR.settings_file),
        others=("mosquitto.*", "registry.*", "control.sock", "*.crt"),
    ),
    AGENT: Layout(
        units=("treecast-agent.service", "treecast-agent-command.socket", "treecast-agent-command@.service"),
        secrets=("device.key", AGENT.settings_file, "token", "state"),
        others=("id", "incoming", "seals", "current", "replies", "*.crt"),
    ),
}


def unit_text(role: Role, program: Path, home: Path | None = None, unit: str | None = None) -> str:
    home = home or role.system_folder
    disks = placement.other_disks(home) if home.exists() else []
    return Template(template(f"systemd/{unit or LAYOUTS[role].units[0]}")).substitute(
        program=_quoted(program),
        folder=_quoted(home),
        writable=" ".join(map(_quoted, [home, *disks])),
        mounts=" ".join(map(_quoted, dict.fromkeys([home / placement.MODELS, *disks]))),
    )


def _quoted(path: Path) -> str:
    if re.search(r"""["'\\$]""", str(path)) or not str(path).isprintable():  # Each setting escapes these differently.
        raise UsageError(f"A systemd unit cannot name {str(path)!r}. Choose a path without quotes, \\ or $.")
    return f'"{path}"'.replace("%", "%%")


def check_machine() -> None:
    if os.geteuid() != 0:
        raise UsageError("Installing or removing a service needs root. Run the command again with sudo.")
    if not find("systemctl"):
        raise TreecastError("This machine has no systemd. Start treecast from your own service manager instead.")


def is_booted() -> bool:
    """Not so in an image that is being prepared, where everything starts at first boot."""
    return Path("/run/systemd/system").exists()


def install(role: Role, folder: Path, before_start: Callable[[Path], None] = lambda _home: None) -> Path:
    """Starts the service on `folder`, and returns where that is. It moves only out of a home or temporary folder."""
    check_machine()
    layout, folder, program = LAYOUTS[role], folder.resolve(), Path(sys.argv[0]).resolve()
    home = placement.choose(role, folder, (*layout.secrets, *layout.others))
    unit_text(role, program, home)  # It refuses a path that no unit can name, before anything has changed.
    accounts.add_user(role.service, role.system_folder)
    if role is AGENT:
        accounts.add_user(TRAINER, TRAINER_HOME, (role.service, *DEVICE_GROUPS))
    _check_program(role, program)
    if home == folder:  # Before the link is made, so that a disk that is refused leaves none.
        accounts.check_reach(role.service, home)
        accounts.hand_over(role.service, home, layout.secrets)
    placement.settle(role, folder, home)
    if home != folder:
        accounts.hand_over(role.service, home, layout.secrets)
    for unit in layout.units:
        write_atomically(UNIT_FOLDER / unit, unit_text(role, program, home, unit).encode(), 0o644)
    before_start(home)
    run("systemctl", "enable", layout.units[0])
    if is_booted():
        run("systemctl", "daemon-reload")
        run("systemctl", "restart", layout.units[0], advice=f"`sudo journalctl -eu {role.service}` tells why.")
    return home


def _check_program(role: Role, program: Path) -> None:
    for needed in (Path(sys.prefix).resolve(), Path(sys.executable).resolve()):
        if placement.unfit_place(needed):
            raise UsageError(
                f"The service could not read {needed}. Install treecast and its Python in a shared place, "
                "such as a virtual environment in /opt/treecast, and run the command from there."
            )
    if not accounts.succeeds_as(role.service, program, "--version"):
        raise UsageError(
            f"The user {role.service} cannot run {program}. Install with the `{role.service}` command itself, and if "
            f"a strict umask has closed it, first run `sudo chmod -R a+rX {sys.prefix}`."
        )


def describe(role: Role, given: Path, home: Path) -> str:
    """Where `install` has put the folder, for the user."""
    if not given.exists():
        return f"Installed. A service cannot run in a home or temporary folder, so {given} has moved to {home}."
    link = "" if home == role.system_folder else f", where {role.system_folder} now leads"
    return f"Installed, with its state in {home}{link}."


def uninstall(role: Role, *, purge: bool) -> str:
    """Returns what was removed and what was kept, for the user."""
    check_machine()
    system, home = role.system_folder, role.system_folder.resolve()
    if purge and system.is_symlink() and not (home.exists() and any(home.iterdir())):
        raise UsageError(f"{system} leads to {home}, which is missing or empty. Mount its disk, or remove the link.")
    lines = [f"Removed the service {role.service}." if _remove_units(role) else f"{role.service} is not installed."]
    folders = [folder for folder in ([system, TRAINER_HOME] if role is AGENT else [system]) if folder.exists()]
    names = " and ".join(str(folder.resolve()) for folder in folders)
    if folders and purge:
        with sole_owner(folders[0], role):
            disks = [disk for folder in folders for disk in placement.erase(folder)]
        lines += [f"Deleted the data in {names}.", *(f"Kept {disk}, which is on another disk." for disk in disks)]
    elif folders:
        lines.append(f"Kept {names}, with the keys and models. `sudo {role.service} install` uses them again.")
        lines.append(f"To delete them:\n  sudo {role.service} uninstall --purge")
    return "\n".join(lines)


def _remove_units(role: Role) -> bool:
    """The users stay, since files elsewhere may be theirs and a new user could be given the same number."""
    units = [unit for unit in LAYOUTS[role].units if (UNIT_FOLDER / unit).exists()]
    for unit in units:
        if is_booted():
            run("systemctl", "stop", unit.replace("@", "@*"))
        if unit == LAYOUTS[role].units[0]:
            run("systemctl", "disable", unit)
        (UNIT_FOLDER / unit).unlink()
    if units and is_booted():
        run("systemctl", "daemon-reload")
    return bool(units)

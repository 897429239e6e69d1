"""Decides where an installed service's folder lives, and puts it there. The system folder always leads to it."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from treecast_core.errors import TreecastError, UsageError
from treecast_core.system.files import Role, sole_owner

# The sandbox hides these places, and most of them are private to one user or emptied at boot.
UNFIT = r"/(home(/[^/]+)?|root|tmp|var/tmp|dev/shm|run(/user/\d+)?)(?=/|$)"
LOST_AND_FOUND = "lost+found"
MODELS = "models"  # On both ends, the entry that may be another disk or a link to one.


def unfit_place(path: Path) -> Path | None:
    """The home or temporary folder that holds `path`, if one does."""
    found = re.match(UNFIT, str(path))
    return Path(found[0]) if found else None


def other_disks(folder: Path) -> list[Path]:
    """The mount points in it, and where its models are if they are a link to elsewhere."""
    disks, models = [entry for entry in sorted(folder.iterdir()) if os.path.ismount(entry)], folder / MODELS
    return [*disks, models.resolve()] if models.is_symlink() else disks


def choose(role: Role, folder: Path, own_entries: Sequence[str]) -> Path:
    """Where the service will run on the resolved `folder`: in place, unless no service can. It changes nothing."""
    system, place = role.system_folder, unfit_place(folder)
    if folder != system.resolve():
        if system.is_symlink():
            raise UsageError(
                f"{system} already leads to {system.resolve()}. Remove that link, or leave out --dir to install it."
            )
        if system.exists() and _is_in_use(system, moving_in=place is not None):
            raise UsageError(f"{system} is already in use. Leave out --dir to install that one, or move it away first.")
        with sole_owner(folder, role):  # One that runs there by hand must not have the folder taken from it.
            _refuse_shared(role, folder, own_entries)
    for disk in [*other_disks(folder), *filter(os.path.ismount, [folder, *folder.parents])]:
        if (around := unfit_place(disk)) and disk != around and not around.is_relative_to(disk):
            raise UsageError(
                f"A service cannot use {disk}, since it is in {around}, and moving the folder would take it off "
                "that disk. Mount the disk elsewhere, such as under /mnt, and install from there."
            )
    if place and folder == system.resolve():
        raise UsageError(f"A service cannot use {folder}, where {system} leads. Remove the link and give --dir.")
    return system.resolve() if place else folder


def _is_in_use(system: Path, *, moving_in: bool) -> bool:
    """A folder can move in on top of disks that are mounted ready for it, but a link cannot."""
    if moving_in:
        return any(entry.name != LOST_AND_FOUND and not os.path.ismount(entry) for entry in system.iterdir())
    return os.path.ismount(system) or any(system.iterdir())


def _refuse_shared(role: Role, folder: Path, own_entries: Sequence[str]) -> None:
    """The service's user becomes the owner of all that is in the folder, and `uninstall --purge` deletes it."""
    advice = f"Move the {role.name}'s files to a folder of their own, such as {folder / role.service}, and give that."
    if folder == unfit_place(folder):
        raise UsageError(f"The service cannot take over {folder}. {advice}")
    if os.path.ismount(folder) or len(folder.parents) == 1:
        for entry in sorted(folder.iterdir()):
            if not any(entry.match(pattern) for pattern in (*own_entries, MODELS, LOST_AND_FOUND, ".new-*")):
                raise UsageError(f"{folder} also holds {entry.name}, which the service would take over. {advice}")


def settle(role: Role, folder: Path, home: Path) -> None:
    """Moves `folder` to `home`, or links to it. A copy would leave keys behind, and a second identity to start."""
    system = role.system_folder
    if folder != home:
        _move(folder, home)
    elif folder != system.resolve():
        if system.exists():
            system.rmdir()
        system.symlink_to(folder)


def _move(folder: Path, home: Path) -> None:
    with suppress(OSError):  # It fails between disks.
        folder.rename(home)
        return
    try:
        shutil.copytree(folder, home, symlinks=True, ignore=_sockets_and_pipes, dirs_exist_ok=True)
    except shutil.Error as error:
        _empty(home)
        raise TreecastError(
            f"Cannot move {folder} to {home}, so it stays as it was: {error.args[0][0][2]}. "
            "Free some space, or put it on a larger disk and give that."
        ) from None
    os.sync()
    shutil.rmtree(folder)


def _sockets_and_pipes(folder: str, names: list[str]) -> list[str]:
    """They cannot be copied, and the service makes them again."""
    return [name for name in names if Path(folder, name).is_socket() or Path(folder, name).is_fifo()]


def erase(folder: Path) -> list[Path]:
    """Deletes a folder, or a link and what it leads to. Returns the disks in it, which may hold others' files too."""
    home = folder.resolve()
    kept = _empty(home)
    if not os.path.ismount(home) and not any(home.iterdir()):
        home.rmdir()
    if folder.is_symlink():
        folder.unlink()
    return kept


def _empty(folder: Path) -> list[Path]:
    kept = other_disks(folder)
    for entry in folder.iterdir():
        if entry.is_symlink() or not entry.is_dir():
            entry.unlink()
        elif entry not in kept and entry.name != LOST_AND_FOUND:
            shutil.rmtree(entry)
    return kept

"""The users that installed services run as, and what they may read and write."""

import grp
import os
import pwd
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from treecast_core.errors import UsageError
from treecast_core.system.files import SHARED_FOLDER, set_mode, set_owner
from treecast_core.system.placement import LOST_AND_FOUND, other_disks
from treecast_core.system.programs import run


def add_user(name: str, home: Path, groups: Sequence[str] = ()) -> None:
    """Makes the user if need be, and adds it to those of the groups that this machine has."""
    present = {group.gr_name for group in grp.getgrall()}
    try:
        pwd.getpwnam(name)
    except KeyError:
        own_group = f"--gid={name}" if name in present else "--user-group"
        run("useradd", "--system", own_group, "--home-dir", home, "--shell", "/usr/sbin/nologin", name)
    if wanted := present.intersection(groups):
        run("usermod", "--append", "--groups", ",".join(sorted(wanted)), name)


def succeeds_as(user: str, *words: str | Path) -> bool:
    """Tries it, since modes alone do not tell what access lists and mount options allow."""
    group = pwd.getpwnam(user).pw_gid
    try:
        done = subprocess.run(
            words, user=user, group=group, extra_groups=os.getgrouplist(user, group), cwd="/", capture_output=True
        )
    except OSError:
        return False
    return done.returncode == 0


def check_reach(user: str, folder: Path) -> None:
    for place in (folder, *other_disks(folder)):
        for parent in reversed(place.parents):
            if not succeeds_as(user, "test", "-x", parent):
                raise UsageError(
                    f"The user {user} cannot reach {place}, since {parent} is closed to it. "
                    f"Open that with `sudo chmod o+x {parent}`, or choose another folder."
                )


def hand_over(user: str, folder: Path, secrets: Sequence[str]) -> None:
    """Gives the folder to the user, and lets its group in to all but the secrets, whatever modes a copy gave them."""
    account = pwd.getpwnam(user)
    for parent, folders, files in os.walk(folder):  # It follows no link, since the service could have made one.
        folders[:] = [name for name in folders if name != LOST_AND_FOUND]
        for name in (".", *files):
            with suppress(FileNotFoundError):  # A running service may have removed it.
                set_owner(Path(parent, name), account.pw_uid, account.pw_gid)
    set_mode(folder, SHARED_FOLDER)
    for secret in (folder / name for name in secrets):
        if secret.is_symlink() or not secret.exists():
            continue
        set_mode(secret, secret.stat().st_mode & 0o700)
        if secret.stat().st_mode & 0o077 or secret.stat().st_uid != account.pw_uid:
            raise UsageError(
                f"The disk of {folder} cannot keep {secret.name} private to {user}, as is so with FAT and exFAT. "
                "Move the folder to a Linux file system. Such a disk can be mounted on its folder of models."
            )
    for place in (folder, *other_disks(folder)):
        if not succeeds_as(user, "test", "-w", place):
            raise UsageError(
                f"The user {user} cannot write in {place}. Run `sudo chown -R {user}: {place}`, or for FAT and exFAT "
                f"mount it with uid={account.pw_uid},gid={account.pw_gid},umask=027. Then run install again."
            )

"""Turns a folder into a running systemd service with its own user."""

import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

from treecast_core.errors import TreecastError, UsageError
from treecast_core.system.files import Role, sole_owner, template, write_atomically

UNIT_FOLDER = Path("/etc/systemd/system")
HIDDEN_FROM_SERVICES = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


def unit_text(role: Role, program: Path) -> str:
    quoted = str(program).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("$", "$$")
    return Template(template(f"systemd/{role.service}.service")).substitute(program=f'"{quoted}"')


def install(role: Role, folder: Path) -> Path:
    """Moves `folder` to the system folder, which it returns, and starts the service on it."""
    if os.geteuid() != 0:
        raise UsageError("Installing a service needs root. Run the command again with sudo.")
    if not shutil.which("systemctl"):
        raise TreecastError("This machine has no systemd. Start treecast from your own service manager instead.")
    for needed in (Path(sys.prefix).resolve(), Path(sys.executable).resolve()):
        if any(needed.is_relative_to(hidden) for hidden in HIDDEN_FROM_SERVICES):
            raise UsageError(
                f"The service could not read {needed}. Install treecast with the system's Python in a shared place, "
                "such as a virtual environment in /opt/treecast, and run the command from there."
            )
    home = role.system_folder
    if folder.resolve() != home.resolve():
        _move(folder, home, role)
    try:
        pwd.getpwnam(role.service)
    except KeyError:
        _run("useradd", "--system", "--user-group", "--home-dir", home, "--shell", "/usr/sbin/nologin", role.service)
    _run("chown", "-R", "--no-dereference", f"{role.service}:{role.service}", home)
    home.chmod(0o750)
    unit = UNIT_FOLDER / f"{role.service}.service"
    write_atomically(unit, unit_text(role, Path(sys.argv[0]).resolve()).encode(), 0o644)
    _run("systemctl", "enable", unit.name)
    if Path("/run/systemd/system").exists():  # In an image that is being prepared, it starts at first boot.
        _run("systemctl", "daemon-reload")
        _run("systemctl", "restart", unit.name)
    return home


def _move(folder: Path, home: Path, role: Role) -> None:
    """A copy would leave keys behind, and a second identity to start by mistake."""
    if home.exists() and any(home.iterdir()):
        raise UsageError(f"{home} is already in use. Leave out --dir to install that one, or move it away first.")
    with sole_owner(folder, role):
        if home.exists():
            home.rmdir()
        shutil.move(folder.resolve(), home)


def _run(*words: str | Path) -> None:
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        raise TreecastError(f"`{words[0]} {words[1]}` failed: {done.stderr.strip()}")

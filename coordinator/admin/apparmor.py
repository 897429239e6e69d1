"""Ubuntu's AppArmor profile keeps Mosquitto to /etc/mosquitto. Its local override is the place to allow our files."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from coordinator.admin.mosquitto import ACL_FILE, CONFIG_FILE
from treecast_core.system.files import write_atomically
from treecast_core.system.programs import run

PROFILES = Path("/etc/apparmor.d")
SWITCH = Path("/sys/module/apparmor/parameters/enabled")
CONFINED_PROGRAM = Path("/usr/sbin/mosquitto")
DEMO_PREFIX = "treecast-demo-"
MARK = "  # Added by `treecast install`."
READ_BY_MOSQUITTO = CONFIG_FILE, ACL_FILE, "keys/ca.crt", "keys/broker.crt", "keys/broker.key", "keys/revoked.crl"


@dataclass(frozen=True)
class Profile:
    path: Path
    override: Path | None  # The administrator's own profile may include none.

    def is_in_force(self) -> bool:
        is_disabled = (PROFILES / "disable" / self.path.name).is_symlink()
        return SWITCH.exists() and SWITCH.read_text().strip() == "Y" and not is_disabled

    def local_lines(self) -> list[str]:
        return self.override.read_text().splitlines() if self.override and self.override.exists() else []


def _find_profile() -> Profile | None:
    for path in filter(Path.exists, (PROFILES / "mosquitto", PROFILES / "usr.sbin.mosquitto")):
        found = re.search(r"^\s*#?include (?:if exists )?<(local/[\w.-]+)>", path.read_text(), re.MULTILINE)
        return Profile(path, PROFILES / found[1] if found else None)
    return None


def rule(folder: Path) -> str:
    """It allows reading the broker's files, and neither the signing key nor the authority's."""
    pattern = re.sub(r'([][*?{}^"\\])', r"\\\1", str(folder.resolve()))
    pattern = re.sub(rf"/{DEMO_PREFIX}\w+/", f"/{DEMO_PREFIX}*/", pattern)  # Each demo has a new folder.
    return f'"{pattern}/{{{",".join(READ_BY_MOSQUITTO)}}}" r,'


def allow(folder: Path | None, *, reload: bool) -> None:
    """Makes this the one folder that `install` has allowed, or none. The administrator's lines stay."""
    if not (profile := _find_profile()) or not profile.override:
        return
    before = profile.local_lines()
    lines = [line for line in before if not line.endswith(MARK)] + ([rule(folder) + MARK] if folder else [])
    if lines != before:
        profile.override.parent.mkdir(exist_ok=True)
        write_atomically(profile.override, "".join(f"{line}\n" for line in lines).encode(), 0o644)
    if (folder or lines != before) and reload and profile.is_in_force():
        run("apparmor_parser", "-r", profile.path)


def advice(program: str, folder: Path) -> str:
    """What to do if the profile can be why Mosquitto did not start, or nothing."""
    try:
        profile = _find_profile()
        if Path(program).resolve() != CONFINED_PROGRAM.resolve() or not profile or not profile.is_in_force():
            return ""
        if any(line.startswith(rule(folder)) for line in profile.local_lines()):
            return ""
    except PermissionError:
        return f"If it could not open a file, allow this in its AppArmor profile, in {PROFILES}:\n  {rule(folder)}"
    cause = f"AppArmor's profile {profile.path} does not let it read its files in {folder}."
    reload = f"sudo apparmor_parser -r {profile.path}"
    if not profile.override:
        return f"{cause} Add this line inside the profile, and run `{reload}`:\n  {rule(folder)}"
    append = f"echo {shlex.quote(rule(folder))} | sudo tee -a {profile.override}"
    return f"{cause} Allow them, then try again:\n  {append}\n  {reload}"

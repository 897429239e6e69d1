import subprocess

import pytest


def damage(path, *offsets):
    path.chmod(0o600)
    with path.open("r+b") as file:
        for offset in offsets:
            file.seek(offset)
            file.write(b"rot" * 10)


def mount_disk(fleet, folder, size):
    """An empty disk of that size on `folder`, until the fleet ends."""
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]).returncode:
        pytest.skip("mounting a small disk needs root")
    fleet.callback(subprocess.run, ["umount", "--lazy", folder])

"""Makes a coordinator's folder, and backs one up."""

import os
import shutil
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from coordinator import registry, settings
from coordinator.admin import mosquitto
from coordinator.admin.authority import Authority
from coordinator.admin.signer import Signer
from coordinator.registry import Registry
from coordinator.settings import SETTINGS_FILE, CoordinatorSettings
from treecast_core.errors import UsageError
from treecast_core.system.files import PRIVATE, make_folder, sync, write_atomically
from treecast_core.system.settings import dump


def init(folder: Path, chosen: CoordinatorSettings) -> None:
    if not str(folder).isprintable() or str(folder) != str(folder).strip():
        raise UsageError(f"Mosquitto cannot use a folder named {str(folder)!r}. Choose a plainer name.")
    make_folder(folder, 0o700)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".new-") as name:
        draft = Path(name)
        Authority.create(draft, chosen.fleet, chosen.host)
        Signer.generate().save(draft)
        Registry.create(draft)
        mosquitto.write_files(draft, chosen, folder)
        write_atomically(draft / SETTINGS_FILE, dump(chosen).encode())
        made = sorted(os.listdir(draft), key=SETTINGS_FILE.__eq__)  # The settings go last: they mark a whole folder.
        if taken := [entry for entry in made if os.path.lexists(folder / entry)]:
            raise UsageError(f"{folder} already holds {taken[-1]}, and init never overwrites. Use another --dir.")
        for entry in made:
            (draft / entry).rename(folder / entry)
    sync(folder)


def back_up(folder: Path, archive: Path) -> None:
    """Everything but the model files, as one consistent archive. Safe while `serve` runs."""
    chosen = settings.load(folder)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".new-") as name, closing(Registry(folder)) as live:
        copy, packed = Path(name, registry.FILE), Path(name, "archive")
        copy.touch(PRIVATE)
        live.copy_to(copy)
        with tarfile.open(packed, "w:gz") as tar:
            tar.add(copy, registry.FILE)
            for entry in (SETTINGS_FILE, "keys", mosquitto.CONFIG_FILE, mosquitto.ACL_FILE, chosen.broker.ca_file):
                if entry and not os.path.isabs(entry) and (folder / entry).exists():
                    tar.add(folder / entry, entry)
        try:
            fd = os.open(archive, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE)
        except FileExistsError:
            raise UsageError(f"{archive} already exists. Give the backup a new name.") from None
        with open(fd, "wb") as target, packed.open("rb") as source:
            shutil.copyfileobj(source, target)
    sync(archive)

import os
import random


def write_tree(root, tree):
    """Bytes make a file, and None an empty folder. A file whose name ends in .sh is executable."""
    root.mkdir(parents=True, exist_ok=True)
    for name, data in tree.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if data is None:
            path.mkdir()
        else:
            path.write_bytes(data)
            path.chmod(0o755 if name.endswith(".sh") else 0o644)
    return root


def read_model(path):
    """A file's bytes, or a folder as `write_tree` takes it."""
    if path.is_file():
        return path.read_bytes()
    tree = {}
    for folder, folders, files in os.walk(path, followlinks=True):
        for name in files:
            file = path / folder / name
            assert bool(file.stat().st_mode & 0o100) == name.endswith(".sh"), f"{file} has the wrong mode"
            tree[str(file.relative_to(path))] = file.read_bytes()
        if not (folders or files) and folder != str(path):
            tree[os.path.relpath(folder, path)] = None
    return tree


def random_tree(seed, files, largest):
    rng = random.Random(seed)
    return {f"part{number % 3}/f{number}": rng.randbytes(rng.randrange(largest)) for number in range(files)}

"""Users' arrays, to and from safetensors files."""

import errno
import importlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file

from treecast_core.arrays import tensors
from treecast_core.errors import Untrusted, UsageError
from treecast_core.relay.content.manifest import Manifest
from treecast_core.relay.content.sources import OnDisk

Arrays = dict[str, NDArray[Any]]


def save(arrays: Mapping[str, Any], path: Path) -> None:
    """Raises OSError if the disk fails."""
    if not 0 < len(arrays) <= tensors.MAX_TENSORS:
        raise UsageError(f"Give from 1 to {tensors.MAX_TENSORS} arrays, not {len(arrays)}.")
    specs, stored = {}, {name: plain(name, value) for name, value in arrays.items()}
    for name, (dtype, array) in stored.items():
        try:
            specs[name] = TensorSpec(dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes)
        except SafetensorError:
            raise _not_numbers(name, arrays[name]) from None
    try:
        serialize_file(specs, path, tensors.order_note(list(arrays)))
    except SafetensorError as error:
        number = int(found[1]) if (found := re.search(r"os error (\d+)", str(error))) else errno.EIO
        raise OSError(number, os.strerror(number)) from None


class Plain(NamedTuple):
    """An array as it is stored. NumPy may have a bfloat16 one only as its bits."""

    dtype: str
    array: NDArray[Any]


def plain(name: object, value: Any) -> Plain:
    if not isinstance(name, str) or name == "__metadata__" or not name.isprintable():
        raise UsageError(f"An array cannot be named {name!r}. Give it a name of plain text.")
    if isinstance(value, Plain):
        return value
    try:
        if hasattr(value, "detach") and str((value := value.detach().cpu()).dtype) == "torch.bfloat16":
            return Plain("bfloat16", plain(name, value.view(importlib.import_module("torch").int16)).array)
        array = np.asarray(value)
        return Plain(array.dtype.name, np.asarray(array, array.dtype.newbyteorder("<"), order="C"))
    except (TypeError, ValueError, RuntimeError):
        raise _not_numbers(name, value) from None


def _not_numbers(name: str, value: object) -> UsageError:
    what = getattr(value, "dtype", type(value).__name__)
    return UsageError(f"{name!r} is {what}, not a dense array of numbers. Leave it out, or convert it.")


def load(model: Path, manifest: Manifest | None = None) -> Arrays:
    """The tensors of a file, or of all of a folder's safetensors files. Raises Untrusted if they are not that."""
    found: Arrays = {}
    if not (paths := tensors.tensor_files(manifest)):
        raise Untrusted(f"the folder has no {tensors.SUFFIX} file")
    for path in paths:
        index = tensors.read_index(OnDisk(model), path)
        if twice := found.keys() & index.keys():
            raise Untrusted(f"two of its files have a tensor named {min(twice)!r}")
        if any(each.tensor.dtype == "BF16" for each in index.values()):
            import ml_dtypes  # noqa: F401  It teaches NumPy that type, but is slow to load.
        try:
            with safe_open(model / os.fsdecode(path), "np", backend="pread") as file:
                found |= {name: file.get_tensor(name) for name in index}
        except (SafetensorError, TypeError, AttributeError) as error:
            raise Untrusted(str(error)) from None
    return found


def as_tensors(arrays: Arrays) -> dict[str, Any]:
    """PyTorch tensors that share the arrays' memory."""
    torch = importlib.import_module("torch")
    return {
        name: torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        if array.dtype.name == "bfloat16"
        else torch.from_numpy(array)
        for name, array in arrays.items()
    }

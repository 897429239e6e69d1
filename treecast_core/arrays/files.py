"""Users' arrays, to and from safetensors files."""

import errno
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
    specs, alive = {}, []
    for name, value in arrays.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise UsageError(f"An array cannot be named {name!r}. Give it a name of plain text.")
        try:
            dtype, array = plain(value)
            alive.append(array)
            specs[name] = TensorSpec(dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes)
        except (SafetensorError, TypeError, ValueError, RuntimeError):
            what = getattr(value, "dtype", None) or type(value).__name__
            raise UsageError(
                f"{name!r} is {what}, not a dense array of numbers. Leave it out, or convert it."
            ) from None
    try:
        serialize_file(specs, path, tensors.order_note(list(arrays)))
    except SafetensorError as error:
        number = int(found[1]) if (found := re.search(r"os error (\d+)", str(error))) else errno.EIO
        raise OSError(number, os.strerror(number)) from None


def plain(value: Any) -> tuple[str, NDArray[Any]]:
    """The name of its type, and its bytes as they are stored. PyTorch gives bfloat16 to NumPy only as its bits."""
    dtype = ""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            import torch

            dtype, value = "bfloat16", value.view(torch.int16)
    array = np.asarray(value)
    return dtype or array.dtype.name, np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def load(model: Path, manifest: Manifest | None = None, framework: str = "np") -> dict[str, Any]:
    """The tensors of a file, or of all of a folder's safetensors files. Raises Untrusted if they are not that."""
    found: dict[str, Any] = {}
    if not (paths := tensors.tensor_files(manifest)):
        raise Untrusted(f"the folder has no {tensors.SUFFIX} file")
    for path in paths:
        index = tensors.read_index(OnDisk(model), path)
        if twice := found.keys() & index.keys():
            raise Untrusted(f"two of its files have a tensor named {min(twice)!r}")
        if framework == "np" and any(each.tensor.dtype == "BF16" for each in index.values()):
            import ml_dtypes  # noqa: F401  It teaches NumPy that type, but is slow to load.
        try:
            with safe_open(model / os.fsdecode(path), framework, backend="pread") as file:
                found |= {name: file.get_tensor(name) for name in index}
        except (SafetensorError, TypeError, AttributeError) as error:
            raise Untrusted(str(error)) from None
    return found

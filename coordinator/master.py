"""Sends a model in 16 bits, and keeps what that rounds away. Changes smaller than a 16-bit step then still add up."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from treecast_core.arrays import files, numbers
from treecast_core.arrays.files import Arrays
from treecast_core.errors import UsageError

STORED_NAMES = {"float16": "F16", "bfloat16": "BF16"}


class Master:
    def __init__(self) -> None:
        self._remainders: Arrays = {}

    def round_off(self, arrays: Mapping[str, Any], dtype: str) -> dict[str, files.Plain]:
        """The arrays to send. Only float32 and float64 ones change."""
        if (dtype := str(dtype).removeprefix("torch.")) not in STORED_NAMES:
            raise UsageError(f"dtype must be 'bfloat16' or 'float16', not {dtype!r}.")
        sent = {name: files.plain(name, value) for name, value in arrays.items()}
        for name, (exact_type, exact) in sent.items():
            if exact_type in ("float32", "float64"):
                with np.errstate(all="ignore"):
                    rounded = numbers.Block(
                        STORED_NAMES[dtype], numbers.rounded_to(STORED_NAMES[dtype], exact.reshape(-1))
                    )
                    remainder = np.where(np.isfinite(exact), exact - rounded.values.reshape(exact.shape), 0)
                if not np.isfinite(remainder).all():
                    raise UsageError(f"{name!r} has numbers that are too large for {dtype}. Send it as it is.")
                sent[name], self._remainders[name] = files.Plain(dtype, rounded.raw.reshape(exact.shape)), remainder
        return sent

    def restore(self, mean: Arrays) -> Arrays:
        """The master, moved as the mean has moved from what was sent."""
        restored = dict(mean)
        for name, values in mean.items():
            if (remainder := self._remainders.get(name)) is not None and remainder.shape == values.shape:
                values = values.astype(remainder.dtype)
                moved = np.where(remainder == 0, values, values + remainder)
                # A tensor with no negative number, such as a variance, must not get one from the remainder.
                restored[name] = moved if (values < 0).any() else np.where(moved < 0, 0, moved)
        return restored

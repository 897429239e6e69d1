"""Flower's array records as one dict of arrays, and back. Each array's name says where it belongs."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord


def _numbers(array: Array) -> Any:
    """None if it holds anything else."""
    with suppress(TypeError, ValueError, EOFError):
        values = array.numpy()
        if values.dtype.kind in "fiub" and values.dtype.isnative and values.dtype.itemsize <= 8:
            return values
    return None


def to_arrays(records: Iterable[ArrayRecord]) -> dict[str, Any]:
    """What is not numbers travels as bytes, and labels that do not follow from the numbers go in the name."""
    arrays = {}
    for number, record in enumerate(records):
        for position, (key, array) in enumerate(record.items()):
            name, values = [number, position, key], _numbers(array)
            if values is None or (array.dtype, tuple(array.shape)) != (str(values.dtype), values.shape):
                name += [array.dtype, array.shape, array.stype, values is None]
            arrays[json.dumps(name, separators=(",", ":"))] = (
                np.frombuffer(array.data, np.uint8) if values is None else values
            )
    return arrays


def as_addends(arrays: Mapping[str, Any]) -> dict[str, Any] | None:
    """Flower averages whole numbers as float64. None if they are not all plain numbers."""
    if any(len(json.loads(name)) > 3 for name in arrays):
        return None
    return {name: values if values.dtype.kind == "f" else values.astype(np.float64) for name, values in arrays.items()}


def to_records(arrays: Mapping[str, Any], names: Sequence[str]) -> dict[str, ArrayRecord]:
    records = {name: ArrayRecord() for name in names}
    for (number, _, key, *labels), values in sorted(
        ((json.loads(name), each) for name, each in arrays.items()), key=lambda item: item[0][:2]
    ):
        if not labels:
            array = Array(np.asarray(values))
        else:
            dtype, shape, stype, is_bytes = labels
            array = Array(dtype, tuple(shape), stype, values.tobytes() if is_bytes else Array(np.asarray(values)).data)
        records[names[number]][key] = array
    return records

"""Array records as one file: each array's bytes, padded; then a JSON index; then the index's length.

The index goes last so that a change in it moves no weight, which keeps differences between rounds small.
"""

import json
from collections.abc import Iterator, Mapping

from flwr.app import Array, ArrayRecord

ALIGNMENT = 64
LENGTH_BYTES = 8


def parts(records: Mapping[str, ArrayRecord]) -> Iterator[bytes]:
    index: dict[str, list[object]] = {}
    for name, record in records.items():
        rows = index[name] = []
        for key, array in record.items():
            rows.append([key, array.dtype, list(array.shape), array.stype, len(array.data)])
            yield array.data
            yield bytes(-len(array.data) % ALIGNMENT)
    text = json.dumps(index, separators=(",", ":")).encode()
    yield text + len(text).to_bytes(LENGTH_BYTES, "little")


def unpack(data: bytes) -> dict[str, ArrayRecord]:
    length = int.from_bytes(data[-LENGTH_BYTES:], "little")
    records, offset = {}, 0
    for name, rows in json.loads(data[-LENGTH_BYTES - length : -LENGTH_BYTES]).items():
        record = records[name] = ArrayRecord()
        for key, dtype, shape, stype, size in rows:
            record[key] = Array(dtype, tuple(shape), stype, data[offset : offset + size])
            offset += size + -size % ALIGNMENT
    return records

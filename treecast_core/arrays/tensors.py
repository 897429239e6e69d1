"""Where the tensors of a safetensors file lie, so that they can be read and written a block at a time.

The format keeps no order of its own, so ours is a note in its metadata.
"""

import json
import math
import zlib
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Annotated

import msgspec
from msgspec import Meta

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import MAX_FILE_BYTES, Count
from treecast_core.relay.content.manifest import Manifest
from treecast_core.relay.content.sources import WHOLE, Source

SUFFIX = ".safetensors"
ORDER_KEY = "treecast.order"
MAX_TENSORS = 50_000
MAX_HEADER_BYTES = 16 << 20
MAX_DIMENSIONS = 32

# NumPy's name for each type that can be averaged. It has no bfloat16, so that is read as its bits.
STORED_AS = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "<i1",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "<u1",
    "BOOL": "<b1",
}
FLOATS = ("F64", "F32", "F16", "BF16")

Shape = Annotated[tuple[Annotated[int, Meta(ge=0, le=MAX_FILE_BYTES)], ...], Meta(max_length=MAX_DIMENSIONS)]


class Tensor(msgspec.Struct, array_like=True, frozen=True, gc=False):
    name: str
    dtype: str
    shape: Shape

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return int(STORED_AS[self.dtype][-1])

    @property
    def size(self) -> int:
        return self.count * self.item_bytes

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS


class Stored(msgspec.Struct, frozen=True, gc=False):
    tensor: Tensor
    source: Source
    path: bytes
    offset: int


Index = dict[str, Stored]  # In the model's own order.
Layout = Sequence[Tensor]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]


def read_index(source: Source, path: bytes = WHOLE) -> Index:
    """Raises Untrusted if the file is not safetensors, or is not whole."""
    start = source.read(path, 0, 9)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or length > MAX_HEADER_BYTES:
        raise Untrusted(f"it does not begin with a safetensors header of at most {MAX_HEADER_BYTES >> 20} MiB")
    try:
        header = msgspec.json.decode(source.read(path, 8, length), type=dict[str, msgspec.Raw])
        notes = msgspec.json.decode(header.pop("__metadata__", b"null"), type=dict[str, str] | None) or {}
        if len(header) > MAX_TENSORS:
            raise Untrusted(f"it is over the limit of {MAX_TENSORS} tensors")
        decoder = msgspec.json.Decoder(_Entry)
        entries = {name: decoder.decode(raw) for name, raw in header.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Untrusted(f"its header is damaged ({error})") from None
    index, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        tensor, (first, last) = Tensor(name, entry.dtype, entry.shape), entry.data_offsets
        if first != end or last < first or (entry.dtype in STORED_AS and last - first != tensor.size):
            raise Untrusted(f"the bytes of {name[:80]!r} do not fit its shape")
        index[name], end = Stored(tensor, source, path, 8 + length + first), last
    if not source.read(path, 8 + length + end - 1, 1):
        raise Untrusted("it has been cut short")
    return {name: index[name] for name in _ordered(list(entries), notes.get(ORDER_KEY, ""))}


def order_note(names: Sequence[str]) -> dict[str, str]:
    ranks = {name: rank for rank, name in enumerate(sorted(names))}
    return {ORDER_KEY: " ".join(str(ranks[name]) for name in names)}


def _ordered(names: list[str], note: str) -> list[str]:
    """Another program may have kept the note and changed the tensors."""
    by_rank, ranks = {str(rank): name for rank, name in enumerate(sorted(names))}, note.split()
    return [by_rank[rank] for rank in ranks] if sorted(ranks) == sorted(by_rank) else names


def tensor_files(manifest: Manifest | None) -> list[bytes]:
    """The paths within a model that may hold tensors."""
    if manifest is None:
        return [WHOLE]
    return sorted(span.path for span in manifest.spans() if span.path.endswith(SUFFIX.encode()))


def model_index(source: Source, manifest: Manifest | None) -> Index:
    """All that replies can be compared with. A model in another format has nothing."""
    index: Index = {}
    for path in tensor_files(manifest):
        try:
            index = read_index(source, path) | index
        except Untrusted:
            continue
    return index


def base_for(tensor: Tensor, model: Index) -> Stored | None:
    """The model's tensor from which this one is a change."""
    if not (base := model.get(tensor.name)) or base.tensor.shape != tensor.shape:
        return None
    return base if base.tensor.dtype == tensor.dtype or (base.tensor.is_float and tensor.is_float) else None


def by_name(layout: Iterable[Tensor]) -> list[Tensor]:
    """The order in which numbers travel, so that replies need not agree on one."""
    return sorted(layout, key=lambda tensor: tensor.name)


def layout_digest(layout: Iterable[Tensor]) -> bytes:
    return sha256(msgspec.msgpack.encode(by_name(layout))).digest()


def encode_layout(layout: Layout) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(layout))


def decode_layout(data: bytes, digest: bytes, size: int) -> Layout:
    """Raises Untrusted unless it is the layout with this digest, and fits into `size` bytes."""
    try:
        raw = zlib.decompressobj().decompress(data, MAX_HEADER_BYTES)
        layout: Layout = msgspec.msgpack.decode(raw, type=Annotated[list[Tensor], Meta(max_length=MAX_TENSORS)])
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Untrusted(f"its list of tensors is malformed: {error}") from None
    names = {tensor.name for tensor in layout if tensor.dtype in STORED_AS} - {"__metadata__"}
    if len(names) < len(layout) or layout_digest(layout) != digest or sum(tensor.size for tensor in layout) > size:
        raise Untrusted("its list of tensors is not the one that it announced")
    return layout


def lay_out(layout: Layout) -> tuple[bytes, list[Tensor]]:
    """A safetensors header, and the order of the data after it: widest first, so that every number is aligned."""
    stored = sorted(by_name(layout), key=lambda tensor: -tensor.item_bytes)
    header: dict[str, object] = {"__metadata__": order_note([tensor.name for tensor in layout])}
    end = 0
    for tensor in stored:
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (end, end + tensor.size)}
        end += tensor.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, stored

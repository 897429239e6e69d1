import random
import zlib
from hashlib import sha256
from types import SimpleNamespace

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.weights import training
from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding, RoundConfig
from treecast_core.relay.content import alignment, chunks, coding
from treecast_core.relay.content.chunk_file import ChunkFile
from treecast_core.relay.content.manifest import Entry, EntryKind, Manifest, padded
from treecast_core.relay.content.packed import Packed
from treecast_core.relay.content.sources import Stream
from treecast_core.relay.receiving.decoder import Decoder, Failure
from treecast_core.relay.wire.frames import Chunk

widths = st.sampled_from([1, 2, 4, 8])
edgy_bytes = st.binary(max_size=200) | st.lists(st.sampled_from([0, 0x7F, 0x80, 0xFF]), max_size=50).map(bytes)


@given(edgy_bytes, edgy_bytes | st.none(), widths)
def test_coding_is_lossless(chunk, base, width):
    base = None if base is None else base[: len(chunk)].ljust(len(chunk), b"\xff")

    assert coding.decode(coding.encode(chunk, width, base), len(chunk), width, base) == chunk


@pytest.mark.parametrize("length", [32768, 32767, 32766, 32765, 5])
def test_weight_decay_is_foretold(length):
    old = numpy.random.default_rng(0).normal(0, 0.05, 8192).astype("float32")
    new = old.copy()
    for _ in range(16):
        new *= numpy.float32(1 - 2e-7)
    chunk, base = new.tobytes()[:length], old.tobytes()[:length]
    coded = coding.encode(chunk, 4, base)

    assert coding.decode(coded, length, 4, base) == chunk
    assert len(coded) < 400  # Without the table it is over 800.


@given(st.binary(max_size=100), widths)
def test_garbage_is_refused_or_decodes_to_the_right_length(garbage, width):
    try:
        assert len(coding.decode(garbage, 7, width)) == 7
    except Untrusted as error:
        assert "decode" in str(error)


def test_a_chunk_never_decodes_to_more_than_its_size():
    with pytest.raises(Untrusted, match="wrong length"):
        coding.decode(zlib.compress(bytes(50_000_000), wbits=-15), 8192, 4)


@pytest.mark.parametrize("change", [lambda coded: coded + b"x", lambda coded: coded[:-1]], ids=["longer", "shorter"])
def test_a_coded_chunk_must_end_where_its_bytes_end(change):
    with pytest.raises(Untrusted):
        coding.decode(change(coding.encode(bytes(8192), 4)), 8192, 4)


def test_a_coded_chunk_that_is_padded_inside_or_behind_is_the_senders_lie():
    config = RoundConfig("f", 1, 0, "m", 8192, bytes(32), 8192, bytes(32), bytes(32))
    at_once = SimpleNamespace(submit=lambda job, on_done: on_done(job()))
    file = ChunkFile(config, None, None)
    file.hashes = sha256(bytes(8192)).digest()
    decoder = Decoder(file, lambda _: None, at_once)
    coded, results = coding.encode(bytes(8192), 4), []
    decoder.allow(how := Coding(4))
    empty_blocks = b"\0\0\0\xff\xff" * 2000

    for data in (coded, coded + b"x", empty_blocks + coded):
        decoder.submit([Chunk(0, 0, how.tag, data)], results.extend)

    assert results == [bytes(8192), Failure.BAD_CHUNK, Failure.BAD_CHUNK]


def test_the_bytes_of_a_coding_never_change_under_its_id():
    """If this fails, devices that are in the field cannot decode what we send. Give the new coding a new id."""
    base = bytes(range(64))
    planes = bytes([0x80, 0x81] * 8) + bytes([0x82] * 16) + bytes([0x80] * 32) + bytes([0x83] * 256)

    decoded = coding.decode(zlib.compress(planes, wbits=-15), 64, 4, base)

    assert coding.KNOWN_CODINGS == (3,)
    assert coding.decode(b"", 64, 4, base) == base
    assert list(decoded[:8]) == [3, 3, 2, 3, 8, 7, 6, 7]


@given(st.integers(0, 300), st.integers(1, 8))
def test_stripes_deal_every_chunk_once(count, stripes):
    dealt = [list(chunks.members(chunks.stripe(stripe, stripes, count))) for stripe in range(stripes)]

    assert dealt == [list(range(stripe, count, stripes)) for stripe in range(stripes)]


class InMemory(bytes):
    def read(self, _path, offset, length):
        return self[offset : offset + length]


def packed(model):
    """Bytes, or a folder of files with no subfolder."""
    if isinstance(model, bytes):
        return Packed(InMemory(model), len(model))
    entries = [Entry(name.encode(), EntryKind.FILE, len(data)) for name, data in sorted(model.items())]
    stream = b"".join(data.ljust(padded(len(data)), b"\0") for _, data in sorted(model.items())) + bytes(8)
    return Packed(InMemory(stream), len(stream), Manifest(zlib.compress(Manifest.encode(entries))))


def share_sent(new, old):
    """Codes the whole of `new` the way that the samples chose."""
    new, old, size = packed(new), packed(old), 0
    options = alignment.options(new, {b"b" * 32: old})
    for at in range(0, new.size, 32768) if options else ():
        how, chunk = options[0].coding, new.read(b"", at, 32768)
        base = Stream(old, new.manifest).read_as_base(how, at, len(chunk)) if how.base else None
        coded = coding.encode(chunk, how.width, base)
        assert coding.decode(coded, len(chunk), how.width, base) == chunk
        size += min(len(chunk), len(coded))
    return size / new.size if options else None


@pytest.mark.parametrize("change", ["added", "removed", "grown", "shrunk", "header grows", "mostly new"])
def test_a_change_to_one_file_of_a_folder_makes_no_other_travel(change):
    rng = random.Random(0)
    old = {f"{number:03}": rng.randbytes(rng.choice([10, 700, 3001, 40_000])) for number in range(120)}
    old["050"] = middle = rng.randbytes(400_000)
    new, fresh = {
        "added": (old | {"000a": rng.randbytes(1001)}, 1001),
        "removed": ({name: data for name, data in old.items() if name != "003"}, 0),
        "grown": (old | {"050": middle + rng.randbytes(333)}, 333),
        "shrunk": (old | {"050": middle[:-333]}, 0),
        "header grows": (old | {"050": rng.randbytes(13) + middle}, 13),
        "mostly new": (old | {"000a": rng.randbytes(20_000_000)}, 20_000_000),
    }[change]

    assert share_sent(new, old) * packed(new).size < fresh + 10_000


def test_one_changed_layer_among_many_is_neither_missed_nor_taken_for_the_whole():
    old, changed = training(2, count=2_000_000)
    new = old[:520_000] + changed[520_000:920_000] + old[920_000:]

    (best, *_) = alignment.options(packed(new), {b"b" * 32: packed(old)})

    assert best.ratio == pytest.approx(share_sent(new, old), rel=0.3)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("change", ["header grows", "header shrinks", "header and trailer", "middle"])
def test_a_shifted_file_codes_about_as_well_as_an_aligned_one(dtype, change):
    old, new = training(2, count=500_000, dtype=dtype)
    aligned, half = share_sent(new, old), len(new) // 2
    if change == "header shrinks":
        old = b"h" * 1001 + old
    elif change == "middle":
        new = new[:half] + b"m" * 333 + new[half:]
    else:
        new = b"h" * 1237 + new + b"t" * (5001 if change == "header and trailer" else 0)

    assert aligned < (0.8 if dtype == "float64" else 0.55)
    assert share_sent(new, old) < aligned + 0.04


def test_unrelated_random_bytes_are_not_coded():
    assert share_sent(random.Random(1).randbytes(300_000), random.Random(2).randbytes(300_000)) is None

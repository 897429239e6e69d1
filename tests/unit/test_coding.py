import os
import random
import tempfile
import zlib

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.planning import alignment
from tests.weights import training
from treecast_core.errors import Untrusted
from treecast_core.relay.content import chunks, coding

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


@given(st.integers(0, 300), st.integers(1, 8))
def test_stripes_deal_every_chunk_once(count, stripes):
    dealt = [list(chunks.members(chunks.stripe(stripe, stripes, count))) for stripe in range(stripes)]

    assert dealt == [list(range(stripe, count, stripes)) for stripe in range(stripes)]


def share_sent(new, old):
    """Codes the whole of `new` the way that the samples chose."""
    files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
    fds = [file.fileno() for file in files]
    for fd, data in zip(fds, (new, old), strict=True):
        os.write(fd, data)
    options, size = alignment.options(fds[0], {b"b" * 32: fds[1]}), 0
    for at in range(0, len(new), 32768) if options else ():
        how, chunk = options[0].coding, new[at : at + 32768]
        size += len(
            coding.encode(chunk, how.width, coding.read_base(fds[1], how, at, len(chunk)) if how.base else None)
        )
    for file in files:
        file.close()
    return size / len(new) if options else None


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

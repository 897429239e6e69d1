"""The arithmetic of the way up, with no network."""

import io
import os
import random

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from coordinator.replies.tally import Tally
from tests.means import BFLOAT16, assert_mean, every_kind, trained
from treecast_core.arrays import files, lanes, pads, replies, scale, tensors
from treecast_core.errors import Untrusted, UsageError
from treecast_core.relay.content.sources import OnDisk
from treecast_core.relay.summing.addends import add

CHUNK = 8 << 10


class InMemory:
    def __init__(self, data):
        self.data = data

    def read(self, _path, offset, length):
        return self.data[offset : offset + length]


@pytest.fixture
def average(tmp_path):
    """Takes the replies through every step, in groups of this size. `spoil` may change each chunk's addends."""

    def indexed(arrays):
        files.save(arrays, path := tmp_path / os.urandom(8).hex())
        return tensors.read_index(OnDisk(path))

    def average(model, updates, weights, size=250, bits=None, spoil=lambda addends: addends):
        base, indexes = indexed(model), {name: indexed(update) for name, update in updates.items()}
        names = list(indexes)
        with (tmp_path / "tally").open("w+b") as file:
            tally = Tally([each.tensor for each in indexes[names[0]].values()], file)
            for group in (names[start : start + size] for start in range(0, len(names), size)):
                surveys, total = (
                    {name: replies.survey(indexes[name], base) for name in group},
                    scale.GroupSurvey(tally.by_name),
                )
                for name in group:
                    total.add(surveys[name][0], weights[name])
                rows, secrets = total.scale(bits), [os.urandom(32) for _ in group]
                streams = [
                    replies.stream(indexes[name], base, surveys[name][1], weights[name], rows, is_stochastic=bool(bits))
                    for name in group
                ]
                padded = [pads.addends(stream, CHUNK, secret) for stream, secret in zip(streams, secrets, strict=True)]
                average.size = sum(part.size for part in lanes.parts(tally.by_name, rows))
                arrived = [[add(spoil(list(addends)))] for addends in zip(*padded, strict=True)]
                stream = io.BytesIO(pads.Unpadder(secrets, average.size, CHUNK).open(arrived))
                tally.check(stream, rows)
                tally.add(stream, rows, total.is_negative)
            (tmp_path / "mean").write_bytes(b"".join(tally.mean(base, sum(weights.values()))))
        return files.load(tmp_path / "mean")

    return average


@pytest.mark.parametrize("seed", range(30))
def test_every_type_is_averaged_as_exactly_as_promised(seed, average):
    rng = random.Random(seed)
    model, count = every_kind(seed, rng.choice([1, 300, 30_000])), rng.choice([1, 2, 3, 9])
    updates = {name: trained(model, seed * 100 + name) for name in range(count)}
    draw = rng.choice([lambda: 1, lambda: rng.randint(1, 5000), rng.random, lambda: 10 ** rng.uniform(-17, 17)])
    weights = {name: draw() for name in updates}

    assert_mean(average(model, updates, weights, rng.choice([1, 2, 250])), model, updates, weights)


def test_the_largest_group_stays_within_the_bound_when_all_round_the_same_way(average):
    rng = np.random.default_rng(0)
    model, update = ({"w": rng.uniform(-1, 1, 2000).astype("f4")} for _ in range(2))
    updates, weights = dict.fromkeys(range(250), update), dict.fromkeys(range(250), 3)

    assert_mean(average(model, updates, weights), model, updates, weights)


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f4", "i1", "u2", "i4", "u4"])
def test_the_ends_of_a_type_are_neither_clipped_nor_passed(dtype, average):
    ends = np.iinfo(dtype) if np.dtype(dtype).kind in "iu" else ml_dtypes.finfo(dtype)
    model = {"w": np.array([ends.min, ends.max, 0, 0], dtype)}
    updates = {name: {"w": np.array([ends.max, ends.min, ends.max, ends.max * name], dtype)} for name in range(2)}

    assert_mean(average(model, updates, {0: 1, 1: 3}), model, updates, {0: 1, 1: 3})


def test_a_huge_change_of_a_64_bit_integer_does_not_wrap_around(average):
    ends = np.iinfo("i8")
    mean = average({"w": np.array([ends.min, ends.max])}, {0: {"w": np.array([ends.max, ends.min])}}, {0: 1})

    assert mean["w"].astype(float) == pytest.approx([ends.max, ends.min], rel=1e-13)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_models_infinity_stays_until_every_device_has_replaced_it(size, average):
    model = {"least": np.array([np.inf, np.inf, np.inf, np.nan, 1], "f4")}
    rows = [2, 2, np.inf, 5, 1], [4, np.inf, np.inf, 5, 2], [6, 1, np.inf, 8, 3]
    updates, weights = (
        {name: {"least": np.array(row, "f4")} for name, row in enumerate(rows)},
        dict.fromkeys(range(3), 1),
    )

    assert average(model, updates, weights, size)["least"] == pytest.approx([4, np.inf, np.inf, 6, 2])


def test_a_reply_may_have_some_tensors_new_ones_and_another_type(average):
    model = every_kind(0)
    updates = {
        name: {
            "lora": np.full(5, name, "f4"),
            "2": trained(model, name)["2"].astype("f4"),
            "bytes": np.full(30, name / 3),
        }
        for name in range(3)
    }
    weights = {0: 1, 1: 2, 2: 4}

    assert_mean(average(model, updates, weights), {"2": model["2"]}, updates, weights)


def test_a_frozen_tensor_takes_no_bits_and_a_small_change_takes_few(average):
    model = {"frozen": np.ones(100_000, "f4"), "tuned": np.ones(100_000, "f4")}

    average(model, {0: model | {"tuned": model["tuned"] + np.float32(2**-12)}}, {0: 1})

    assert 100_000 < average.size < 100_000 * 12 / 8


@pytest.mark.parametrize("bits", [8, 11, 16])
def test_fewer_bits_are_smaller_and_have_no_bias_and_leave_counters_exact(bits, average):
    count = 200_000
    model = {"w": np.zeros(count, "f4"), "steps": np.array(7), "variance": np.ones(1000, "f4")}
    change = np.concatenate([[-1, 1], np.full(count - 2, 0.3 * 2.0**-bits)]).astype("f4")
    update = {"w": change, "steps": np.array(1007), "variance": np.zeros(1000, "f4")}

    mean = average(model, dict.fromkeys(range(4), update), dict.fromkeys(range(4), 5), bits=bits)

    assert average.size < 1.01 * count * bits / 8
    assert mean["w"][2:].mean() == pytest.approx(change[2], rel=0.05)
    assert abs(mean["w"] - change).max() < 1.2 * 4 * 2 * 2.0**-bits  # One step, with room for four changes of 2.
    assert mean["steps"] == 1007 and mean["variance"].min() == 0


def flipped(addends, bit):
    return [(int.from_bytes(addends[0], "little") ^ 1 << bit).to_bytes(len(addends[0]), "little"), *addends[1:]]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda each: each[1:],
        lambda each: each + each[:1],
        *(lambda each, bit=bit: flipped(each, bit) for bit in range(0, 900, 37)),
    ],
)
def test_a_lost_doubled_or_damaged_addend_is_caught(spoil, average):
    updates = {name: {"w": np.random.default_rng(name).normal(size=999).astype("f4")} for name in range(3)}

    with pytest.raises(Untrusted):
        average({"w": np.zeros(999, "f4")}, updates, dict.fromkeys(updates, 1), spoil=spoil)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f4", "f8"])
def test_a_new_nan_or_infinity_is_refused_by_name(odd, dtype, average):
    model = {"fine": np.ones(3, dtype), "head.bias": np.array([1, -odd if np.isinf(odd) else np.inf], dtype)}

    for bad in ([odd, model["head.bias"][1]], [1, odd]):
        with pytest.raises(UsageError, match=r"'head\.bias' has a NaN"):
            average(model, {0: model | {"head.bias": np.array(bad, dtype)}}, {0: 1})


def test_saved_arrays_keep_their_order_and_values_whatever_their_memory_layout(tmp_path):
    grid = np.arange(12, dtype="f4").reshape(3, 4)
    arrays = {"z": grid.T, "10": grid[::2, 1], "2": grid.astype(">f4"), "ü": np.float64(3), "list": [1, 2]}

    files.save(arrays, tmp_path / "m")

    loaded = files.load(tmp_path / "m")
    assert list(loaded) == list(arrays)
    for read in (loaded, safetensors.numpy.load_file(tmp_path / "m")):
        assert all(np.array_equal(read[name], arrays[name]) for name in arrays)


@pytest.mark.parametrize("value", ["text", None, {"nested": 1}, [[1], [1, 2]], np.array(["a"])])
def test_what_is_not_an_array_of_numbers_is_named(value, tmp_path):
    with pytest.raises(UsageError, match="'odd' is"):
        files.save({"w": np.ones(2), "odd": value}, tmp_path / "m")


WHOLE_FILE = safetensors.numpy.save({"a": np.ones((2, 3), "f4"), "b": np.arange(3)}, tensors.order_note(["a", "b"]))


@given(st.integers(0, len(WHOLE_FILE) - 1), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_header_is_refused_or_lies_within_its_file(at, inserted, removed):
    data = WHOLE_FILE[:at] + inserted + WHOLE_FILE[at + removed :]
    try:
        index = tensors.read_index(InMemory(data))
    except Untrusted:
        return
    known = [each for each in index.values() if each.tensor.dtype in tensors.STORED_AS]
    assert all(each.offset + each.tensor.size <= len(data) for each in known)


def test_a_layout_that_is_larger_than_its_reply_is_refused():
    layout = [tensors.Tensor("w", "F32", (1 << 30, 1 << 30))]

    with pytest.raises(Untrusted):
        tensors.decode_layout(tensors.encode_layout(layout), tensors.layout_digest(layout), 1 << 30)

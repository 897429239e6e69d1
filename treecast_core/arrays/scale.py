"""How finely each tensor's change is counted. Devices survey their replies, and the root fixes a scale from that.

Sizes travel as their logarithm, in sixteenths of a doubling.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treecast_core.arrays.numbers import Floats
from treecast_core.arrays.tensors import Layout
from treecast_core.errors import Untrusted

PER_DOUBLING = 16
ZERO = -(1 << 15)
MAX_SPREAD = 2.0**930  # Times any weight and any group's size, it still fits into a float64.
LEAST_STEP, MOST_STEP = -1074, 1000  # In doublings, as are the next two.
# A float's step is at most 2**FLOAT_STEP of its tensor's largest magnitude. Rounding moves the mean by half a step at
# most, which with float32's own rounding stays under 2^-22 of that magnitude.
FLOAT_STEP = math.log2(1.45) - 22
INTEGER_STEP = -22  # Of 1. It is a power of two, so whole weights give an exact mean.
MIN_WIDTH, MAX_WIDTH = 8, 56
LEAST_LEVELS = 8  # For each device, however few bits were asked for.

SURVEY = np.dtype([("spread", "<i2"), ("magnitude", "<i2"), ("is_negative", "?"), ("replaces", "?")])
SCALE = np.dtype([("step", "<i2"), ("width", "u1"), ("has_mask", "?")])

Rows = NDArray[Any]  # One for each tensor, by name.


def survey(spreads: list[float], magnitudes: list[float], is_negative: list[bool], replaces: list[bool]) -> bytes:
    """A spread is the distance from the most negative change to the most positive, with zero between them."""
    rows = np.zeros(len(spreads), SURVEY)
    with np.errstate(divide="ignore"):
        rows["spread"] = np.maximum(ZERO, np.ceil(PER_DOUBLING * np.log2(spreads)))
        rows["magnitude"] = np.maximum(ZERO, np.floor(PER_DOUBLING * np.log2(magnitudes)))
    rows["is_negative"], rows["replaces"] = is_negative, replaces
    return rows.tobytes()


def sizes(codes: Rows) -> Floats:
    return np.exp2(codes / PER_DOUBLING)


class GroupSurvey:
    """What the surveys of a group's members come to. It keeps none of them."""

    def __init__(self, layout: Layout) -> None:
        """`layout` is by name."""
        self.members, self._weight = 0, 0.0
        self.is_negative = np.zeros(len(layout), bool)
        self._types = np.array([tensor.dtype for tensor in layout], str)
        self._is_float = np.array([tensor.is_float for tensor in layout], bool)
        self._spread = np.zeros(len(layout))  # Of the weighted sum.
        self._magnitude = np.full(len(layout), ZERO)
        self._replaces = np.zeros(len(layout), bool)

    def add(self, data: bytes, weight: float) -> None:
        if len(data) != len(self._spread) * SURVEY.itemsize:
            raise Untrusted("its survey is not of its tensors")
        rows = np.frombuffer(data, SURVEY)
        if (rows["spread"] > PER_DOUBLING * math.log2(MAX_SPREAD)).any():
            raise Untrusted("its survey is out of range")
        self.members, self._weight = self.members + 1, self._weight + weight
        # However small the weight, a change must not vanish.
        self._spread += np.where(rows["spread"] == ZERO, 0, np.maximum(weight * sizes(rows["spread"]), 5e-324))
        self._magnitude = np.maximum(self._magnitude, rows["magnitude"])
        self.is_negative |= rows["is_negative"] != 0
        self._replaces |= rows["replaces"] != 0

    def scale(self, bits: int | None) -> Rows:
        """For each tensor a step, and a width that has room for the whole group's sum. A frozen tensor's is 0."""
        spread, slack = self._spread * (1 + 1e-9), 2 * self.members  # Rounding may add a step at either end.
        asked = MAX_WIDTH if bits is None else max(bits, math.ceil(math.log2(LEAST_LEVELS * self.members)))
        widest = np.where(self._is_float, asked, MAX_WIDTH)
        usual_weight = math.log2(self._weight / self.members)
        enough = np.where(
            self._is_float,
            np.floor(self._magnitude + PER_DOUBLING * (FLOAT_STEP + usual_weight)),
            PER_DOUBLING * math.floor(INTEGER_STEP + usual_weight),
        )
        with np.errstate(divide="ignore"):

            def step_for(width: Rows) -> Rows:
                return np.asarray(np.ceil(PER_DOUBLING * (np.log2(spread) - np.log2(np.exp2(width) - 1 - slack))))

            needed = np.ceil(np.logaddexp2(np.log2(spread) - enough / PER_DOUBLING, math.log2(slack + 1.001)))
            width = np.clip(np.where(self._types == "F64", widest, needed), MIN_WIDTH, widest)
            # A float's step fills its width. That is finer for free, and hides the weights that `enough` would show.
            step = np.where(self._is_float, step_for(width), np.maximum(enough, step_for(width)))
        rows = np.zeros(len(spread), SCALE)
        rows["step"] = np.where(spread > 0, np.clip(step, PER_DOUBLING * LEAST_STEP, PER_DOUBLING * MOST_STEP), 0)
        rows["width"] = np.where(spread > 0, width, 0)
        rows["has_mask"] = self._replaces
        return rows

"""Finds, from a few samples, how a file is best coded: its numbers' width, and where it lines up with a base."""

import os
from collections import Counter

import msgspec

from treecast_core.protocol.messages import MAX_SHIFTS, Coding
from treecast_core.relay.content import coding

SAMPLE_BYTES = 4 << 10
TRIAL_BYTES = 16 << 10
TRIAL_POINTS = 8
WIDTHS = (4, 2, 8, 1)
WORTHWHILE = 0.97
SEARCH_BYTES = 128 << 10
NEEDLE_BYTES = 14
NEEDLES = 3
STRIDE = 8  # A multiple of every width.
FAILED_SEARCHES = 2


class Option(msgspec.Struct, frozen=True):
    coding: Coding
    ratio: float  # Coded size over raw size.


def options(fd: int, bases: dict[bytes, int]) -> list[Option]:
    """The codings that pay, best first. `bases` maps hashes to open files."""
    plain = _best_width(fd, None, Coding(0))
    found = [plain] if plain.ratio < WORTHWHILE else []
    for sha256, base in bases.items():
        if shifts := _line_up(fd, base):
            option = _best_width(fd, base, Coding(0, sha256, shifts))
            if option.ratio < WORTHWHILE * min(1, plain.ratio):
                found.append(option)
    return sorted(found, key=lambda option: option.ratio)


def _points(fd: int, most: int, length: int) -> list[int]:
    size = os.fstat(fd).st_size
    count = max(1, min(most, size // length))
    return [max(0, (2 * point + 1) * size // (2 * count) - length // 2) for point in range(count)]


def _cost(fd: int, base: int | None, how: Coding, offset: int, length: int) -> int:
    sample = os.pread(fd, length, offset)
    reference = None if base is None else coding.read_base(base, how, offset, len(sample))
    return min(len(sample), len(coding.encode(sample, how.width, reference)))


def _best_width(fd: int, base: int | None, how: Coding) -> Option:
    points = _points(fd, TRIAL_POINTS, TRIAL_BYTES)
    raw = len(points) * min(TRIAL_BYTES, os.fstat(fd).st_size)
    trials = []
    for width in WIDTHS:
        trial = Coding(width, how.base, how.shifts)
        coded = sum(_cost(fd, base, trial, point, TRIAL_BYTES) for point in points)
        trials.append(Option(trial, coded / raw if raw else 1))
        if trials[0].ratio >= 1:  # Noise in four planes is noise in any number of them.
            break
    return min(trials, key=lambda option: option.ratio)


def _line_up(fd: int, base: int) -> tuple[tuple[int, int], ...]:
    """For each stretch of the file, the distance to its counterpart in the base. Empty if they are unrelated."""

    def cost(offset: int, shift: int) -> int:
        return _cost(fd, base, Coding(WIDTHS[0], shifts=((0, shift),)), offset, SAMPLE_BYTES)

    known = list(dict.fromkeys([0, os.fstat(base).st_size - os.fstat(fd).st_size]))
    shifts: list[tuple[int, int]] = []
    searches, previous = FAILED_SEARCHES, 0
    for point in _points(fd, MAX_SHIFTS, SAMPLE_BYTES):
        enough = WORTHWHILE * _cost(fd, None, Coding(WIDTHS[0]), point, SAMPLE_BYTES)
        least, _, best = min((cost(point, shift), rank, shift) for rank, shift in enumerate(known))
        if least >= enough and searches:
            least, best = min([(least, best), *((cost(point, s), s) for s in _search(fd, base, point, known[0]))])
            searches -= least >= enough
        if least >= enough:
            continue
        if not shifts:
            shifts.append((0, best))
        elif best != (before := shifts[-1][1]):
            low, high = previous, point
            while high - low > SAMPLE_BYTES:
                middle = (low + high) // 2
                low, high = (low, middle) if cost(middle, best) < cost(middle, before) else (middle, high)
            shifts.append((high, best))
        known, previous = list(dict.fromkeys([best, *known])), point
    return tuple(shifts)


def _search(fd: int, base: int, point: int, near: int) -> list[int]:
    """Training seldom changes a weight's top byte, so a run of top bytes can be looked up in the base."""
    start = max(0, point + near - SEARCH_BYTES)
    haystack, sample = os.pread(base, 2 * SEARCH_BYTES, start), os.pread(fd, SAMPLE_BYTES, point)
    planes = [haystack[plane::STRIDE] for plane in range(STRIDE)]
    votes: Counter[int] = Counter()
    for at in (needle * 256 + phase for needle in range(NEEDLES) for phase in range(STRIDE)):
        needle = sample[at::STRIDE][:NEEDLE_BYTES]
        for plane, bytes_of_plane in enumerate(planes):
            if len(set(needle)) > 2 and (hit := bytes_of_plane.find(needle)) >= 0:
                votes[start + hit * STRIDE + plane - point - at] += 1
    return [shift for shift, _ in votes.most_common(3)]

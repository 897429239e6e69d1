"""Finds, from a few samples, how a model is best coded: its numbers' width, and where it lines up with a base."""

from collections import Counter

import msgspec

from treecast_core.protocol.messages import MAX_SHIFTS, Coding
from treecast_core.relay.content import coding
from treecast_core.relay.content.packed import Packed
from treecast_core.relay.content.sources import WHOLE, Stream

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
SHIFT_POINTS = 16
LINED_UP_FILES = 32
PROBES, PROBE_BYTES = 512, 1 << 10

Shifts = tuple[tuple[int, int], ...]


class Option(msgspec.Struct, frozen=True):
    coding: Coding
    ratio: float  # Coded size over raw size.
    has_unchanged_parts: bool = False


def options(model: Packed, bases: dict[bytes, Packed]) -> list[Option]:
    """The codings that pay, best first. `bases` are by their hash."""
    plain = _best_width(model, None, Coding(0), _points(model, TRIAL_POINTS, TRIAL_BYTES))
    found = [plain] if plain.ratio < WORTHWHILE else []
    for sha256, base in bases.items():
        if model.manifest is None and base.manifest is None and (shifts := _line_up(model, base)):
            option = _difference(model, base, Coding(0, sha256, shifts))
            if option.ratio < WORTHWHILE * min(1, plain.ratio):
                found.append(option)
        elif shared := model.files.keys() & base.files.keys():  # However few they are, they must not travel again.
            option = _difference(model, base, Coding(0, sha256, _line_up_files(model, base, shared)))
            found.append(Option(option.coding, option.ratio, has_unchanged_parts=True))
    return sorted(found, key=lambda option: option.ratio)


def _points(model: Packed, most: int, length: int) -> list[int]:
    count = max(1, min(most, model.size // length))
    return [max(0, (2 * point + 1) * model.size // (2 * count) - length // 2) for point in range(count)]


def _sample(model: Packed, base: Packed | None, how: Coding, offset: int, length: int) -> tuple[bytes, bytes | None]:
    sample = model.read(WHOLE, offset, length)
    return sample, Stream(base, model.manifest).read_as_base(how, offset, len(sample)) if base else None


def _cost(model: Packed, base: Packed | None, how: Coding, offset: int, length: int) -> int:
    sample, reference = _sample(model, base, how, offset, length)
    return min(len(sample), len(coding.encode(sample, how.width, reference)))


def _difference(model: Packed, base: Packed, how: Coding) -> Option:
    """A few trials could miss the one layer that has changed. So if any finds no change, many quick probes follow."""

    def has_changed(point: int) -> bool:
        sample, reference = _sample(model, base, how, point, PROBE_BYTES)
        return sample != reference

    points = _points(model, TRIAL_POINTS, TRIAL_BYTES)
    if all(map(has_changed, points)):
        return _best_width(model, base, how, points)
    probes = _points(model, PROBES, TRIAL_BYTES)
    changed = list(filter(has_changed, probes))
    best = _best_width(model, base, how, changed[:: len(changed) // TRIAL_POINTS + 1] or points[:1])
    return Option(best.coding, (best.ratio * len(changed) + 1 / 2) / len(probes), has_unchanged_parts=True)


def _best_width(model: Packed, base: Packed | None, how: Coding, points: list[int]) -> Option:
    raw = sum(min(TRIAL_BYTES, model.size - point) for point in points)
    trials = []
    for width in WIDTHS:
        trial = Coding(width, how.base, how.shifts)
        coded = sum(_cost(model, base, trial, point, TRIAL_BYTES) for point in points)
        trials.append(Option(trial, coded / raw if raw else 1))
        if trials[0].ratio >= 1:  # Noise in four planes is noise in any number of them.
            break
    return min(trials, key=lambda option: option.ratio)


def _line_up_files(model: Packed, base: Packed, shared: set[bytes]) -> Shifts:
    """A folder's files line up by name. Within one that was resized, the bytes may have moved too."""
    resized = [span for span in map(model.files.__getitem__, shared) if span.length != base.files[span.path].length]
    shifts: dict[int, int] = {}
    for span in sorted(resized, key=lambda span: (-span.length, span.path))[:LINED_UP_FILES]:
        found = _line_up(model.member(span.path), base.member(span.path)) if span.length >= TRIAL_BYTES else ()
        if any(shift for _, shift in found) and len(shifts) + len(found) < MAX_SHIFTS:
            shifts.setdefault(span.stream_offset + span.length, 0)
            shifts.update((span.stream_offset + start, shift) for start, shift in found)
    return tuple(sorted(shifts.items()))


def _line_up(model: Packed, base: Packed) -> Shifts:
    """For each stretch of the file, the distance to its counterpart in the base. Empty if they are unrelated."""

    def cost(offset: int, shift: int) -> int:
        return _cost(model, base, Coding(WIDTHS[0], shifts=((0, shift),)), offset, SAMPLE_BYTES)

    known = list(dict.fromkeys([0, base.size - model.size]))
    shifts: list[tuple[int, int]] = []
    searches, previous = FAILED_SEARCHES, 0
    for point in _points(model, SHIFT_POINTS, SAMPLE_BYTES):
        enough = WORTHWHILE * _cost(model, None, Coding(WIDTHS[0]), point, SAMPLE_BYTES)
        least, _, best = min((cost(point, shift), rank, shift) for rank, shift in enumerate(known))
        if least >= enough and searches:
            least, best = min([(least, best), *((cost(point, s), s) for s in _search(model, base, point, known[0]))])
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


def _search(model: Packed, base: Packed, point: int, near: int) -> list[int]:
    """Training seldom changes a weight's top byte, so a run of top bytes can be looked up in the base."""
    start = max(0, point + near - SEARCH_BYTES)
    haystack, sample = base.read(WHOLE, start, 2 * SEARCH_BYTES), model.read(WHOLE, point, SAMPLE_BYTES)
    planes = [haystack[plane::STRIDE] for plane in range(STRIDE)]
    votes: Counter[int] = Counter()
    for at in (needle * 256 + phase for needle in range(NEEDLES) for phase in range(STRIDE)):
        needle = sample[at::STRIDE][:NEEDLE_BYTES]
        for plane, bytes_of_plane in enumerate(planes):
            if len(set(needle)) > 2 and (hit := bytes_of_plane.find(needle)) >= 0:
                votes[start + hit * STRIDE + plane - point - at] += 1
    return [shift for shift, _ in votes.most_common(3)]

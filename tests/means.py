"""Replies of every kind, and what their mean must be."""

from fractions import Fraction

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALF_STEPS = {np.dtype("f2"): 2.0**-11, BFLOAT16: 2.0**-8}


def every_kind(seed, count=3000):
    rng = np.random.default_rng(seed)
    return {
        "weights": rng.normal(0, 0.1, (count, 3)).astype("f4"),
        "10": rng.normal(0, 1, 50).astype("f2"),
        "2": rng.normal(0, 1, 50).astype(BFLOAT16),
        "double": rng.normal(0, 1e6, 40),
        "variance": (rng.uniform(0, 1, 60) ** 20).astype("f4"),
        "mask": np.array([0, -0.0, -np.inf, np.inf, np.nan, 1e-45], "f4"),
        "steps": np.array(2**62 + 5),
        "bytes": rng.integers(0, 256, 30).astype("u1"),
        "flags": rng.random(20) < 0.5,
        "scale": np.array(0.5, "f4"),
        "empty": np.zeros((0, 4), "f4"),
    }


def trained(model, seed):
    rng, other = np.random.default_rng([seed, 1]), every_kind([seed, 2], len(model["weights"]))
    moved = {
        name: (model[name] + rng.normal(0, 0.01, model[name].shape)).astype(model[name].dtype)
        for name in ("weights", "10", "2", "double", "scale")
    }
    return (
        model
        | moved
        | {name: other[name] for name in ("variance", "bytes", "flags")}
        | {"steps": model["steps"] + rng.integers(9)}
    )


def assert_mean(mean, model, replies, weights):
    """`weights` names those of the replies that count."""
    counted = [replies[name] for name in weights]
    assert [(key, each.dtype, each.shape) for key, each in mean.items()] == [
        (key, np.asarray(each).dtype, np.shape(each)) for key, each in counted[0].items()
    ]
    for key, found in mean.items():
        values, base = [np.asarray(reply[key]) for reply in counted], model.get(key)
        if base is not None and all(each.tobytes() == base.tobytes() for each in values):
            assert found.tobytes() == base.tobytes(), key
        elif found.dtype.kind in "iub":
            shares = [Fraction(weight) / sum(map(Fraction, weights.values())) for weight in weights.values()]
            exact = [
                sum(int(each.flat[at]) * share for each, share in zip(values, shares, strict=True))
                for at in range(found.size)
            ]
            if all(weight == int(weight) for weight in weights.values()):
                assert list(map(int, found.flat)) == list(map(round, exact)), key
            assert all(abs(int(one) - other) <= 0.5 + 2**-22 for one, other in zip(found.flat, exact, strict=True)), key
        else:
            _assert_near(key, found, values, [] if base is None else [base], list(weights.values()))


def _assert_near(key, found, values, bases, weights):
    with np.errstate(invalid="ignore"):
        exact = sum(each.astype(np.longdouble) * weight for each, weight in zip(values, weights, strict=True)) / sum(
            map(np.longdouble, weights)
        )
    largest = max(abs(np.nan_to_num(each.astype("f8"), posinf=0, neginf=0)).max(initial=0) for each in values + bases)
    allowed = largest * (2.0**-52 * (len(values) + 2) if found.dtype == "f8" else 2.0**-22)
    allowed += HALF_STEPS.get(found.dtype, 0) * (abs(exact) + allowed) + 2.0**-25 * (found.dtype == "f2")
    is_finite = np.isfinite(exact)
    with np.errstate(invalid="ignore"):
        assert (abs(found.astype("f8") - exact) <= allowed)[is_finite].all(), key
    np.testing.assert_array_equal(found.astype("f8")[~is_finite], exact[~is_finite])
    if all((each.astype("f8") >= 0).all() for each in values):
        assert not np.signbit(found.astype("f8")).any(), key

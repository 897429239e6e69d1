import numpy


def training(rounds, count=250_000, dtype="float32", step=1e-5):
    """The bytes of a model over some rounds, each a small step from the last."""
    random = numpy.random.default_rng(0)
    weights = random.normal(0, 0.05, count)
    for _ in range(rounds):
        weights = weights + random.normal(0, step, count)
        if dtype == "bfloat16":
            yield (weights.astype("float32").view("uint32") >> 16).astype("uint16").tobytes()
        else:
            yield (weights * 600 if dtype == "int8" else weights).astype(dtype).tobytes()

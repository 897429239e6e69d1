"""A trainer that does no training: it answers each model with that model plus one real client's change."""

import sys

import ml_dtypes  # noqa: F401  A real trainer has loaded its libraries before the first round.
from safetensors.numpy import load_file

from edge_agent import Models

folder, base, update, weight = sys.argv[1:]
before = load_file(base)
change = {name: values - before[name] for name, values in load_file(update).items()}
del before
for model in (models := Models(folder)).follow():
    models.reply(
        model, {name: values.astype("f4") + change[name] for name, values in model.arrays().items()}, int(weight)
    )

"""A plain Flower app. The four lines marked `treecast` are all that it adds."""

import time
import warnings

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

from treecast_flower import TreecastGrid, treecast_mod  # treecast

server = ServerApp()
client = ClientApp(mods=[treecast_mod])  # treecast

IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = (IMAGES / 16).astype(np.float32)
TEST = slice(1500, None)


def network(context, arrays=None):
    model = MLPClassifier((context.run_config["hidden"],), solver="sgd", learning_rate_init=0.1, random_state=0)
    model.partial_fit(IMAGES[:1] * 0, LABELS[:1], classes=range(10))  # Gives the weights their shapes.
    if arrays:
        for weights, given in zip(model.coefs_ + model.intercepts_, arrays.to_numpy_ndarrays(), strict=True):
            weights[...] = given
    return model


@client.train()
def train(message, context):
    model = network(context, message.content["arrays"])
    mine = slice(context.node_config.get("shard", 0), TEST.start, context.run_config["nodes"])
    with warnings.catch_warnings(action="ignore"):
        for _ in range(5):
            model.partial_fit(IMAGES[mine], LABELS[mine])
    metrics = MetricRecord({"num-examples": len(LABELS[mine])})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.coefs_ + model.intercepts_), "metrics": metrics}), reply_to=message
    )


@server.main()
def main(grid, context):
    nodes, first = context.run_config["nodes"], network(context)
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=nodes, min_available_nodes=nodes)
    if context.run_config["treecast"]:  # treecast
        grid = TreecastGrid(grid, strategy=strategy)  # treecast
    began = time.monotonic()

    def evaluate(number, arrays):
        model = network(context, arrays)
        accuracy, norm = model.score(IMAGES[TEST], LABELS[TEST]), np.linalg.norm(model.coefs_[1])
        print(f"round {number} at {time.monotonic() - began:.1f} s: accuracy {accuracy:.3f}, norm {norm:.6f}")

    strategy.start(
        grid, ArrayRecord(first.coefs_ + first.intercepts_), context.run_config["rounds"], evaluate_fn=evaluate
    )

"""A plain Flower app. The four lines marked `treecast` are all that it adds."""

import time
import warnings
from hashlib import sha256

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


class RepeatableFedAvg(FedAvg):
    """Floating-point sums depend on their order, which would otherwise be that of the replies."""

    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, sorted(replies, key=lambda reply: reply.metadata.src_node_id))


@server.main()
def main(grid, context):
    if context.run_config["treecast"]:  # treecast
        grid = TreecastGrid(grid)  # treecast
    nodes, first = context.run_config["nodes"], network(context)
    began = time.monotonic()

    def evaluate(number, arrays):
        accuracy = network(context, arrays).score(IMAGES[TEST], LABELS[TEST])
        digest = sha256(b"".join(array.data for array in arrays.values())).hexdigest()
        print(f"round {number} at {time.monotonic() - began:.1f} s: accuracy {accuracy:.3f}, sha256 {digest}")

    strategy = RepeatableFedAvg(fraction_evaluate=0, min_train_nodes=nodes, min_available_nodes=nodes)
    strategy.start(
        grid, ArrayRecord(first.coefs_ + first.intercepts_), context.run_config["rounds"], evaluate_fn=evaluate
    )

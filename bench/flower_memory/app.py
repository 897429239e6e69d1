"""One round of FedAvg on 100 MB, after which the ServerApp tells its peak memory."""

import resource

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from treecast_flower import TreecastGrid, treecast_mod

server = ServerApp()
client = ClientApp(mods=[treecast_mod])


@client.train()
def train(message, _context):
    arrays = ArrayRecord([each * np.float32(1.001) for each in message.content["arrays"].to_numpy_ndarrays()])
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message)


@server.main()
def main(grid, context):
    nodes, rng = context.run_config["nodes"], np.random.default_rng()
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=nodes, min_available_nodes=nodes)
    model = ArrayRecord([rng.standard_normal(2_500_000, np.float32) for _ in range(10)])
    strategy.start(TreecastGrid(grid, strategy=strategy), model, 1)
    print(f"peak of {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss} kB")

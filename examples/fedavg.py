"""FedAvg with PyTorch, on scikit-learn's digits.

On the server:    python fedavg.py server [--fast]
On each device:   python fedavg.py device SHARD      (0 to 7)

Each half finds its folder as the commands do: in $TREECAST_DIR or $TREECAST_AGENT_DIR, or in the default place.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

from coordinator import Coordinator
from edge_agent import Models

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images, TEST = images.float().view(-1, 1, 8, 8) / 16, slice(1500, None)
net = nn.Sequential(
    *(nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()),
    *(nn.Linear(32 * 6 * 6, 128), nn.ReLU(), nn.Linear(128, 10)),
)


def server(fast=False):
    """With `fast`, 16 bits go down and 8 come up. `net` stays the float32 master."""
    coordinator = Coordinator()
    for number in range(10):
        delivery = coordinator.publish(
            net.state_dict(),
            channel="digits",
            sample=min(6, len(coordinator.online())) or None,
            metadata={"lr": 0.05 * 0.9**number},
            dtype="bfloat16" if fast else None,
        )
        mean = delivery.average(quorum=0.6, grace=2, timeout=300, bits=8 if fast else None)
        if mean.quorum_met:
            net.load_state_dict(mean.state_dict())
        accuracy = (net.eval()(images[TEST]).argmax(1) == labels[TEST]).float().mean()
        print(
            f"round {mean.round}: {len(mean.weights)} devices, loss {mean.metric('loss'):.3f}, accuracy {accuracy:.3f}"
        )
        for name, why in mean.missing.items():
            print(f"  without {name}: {why}")


def device(shard):
    models, mine = Models(channel="digits"), torch.arange(shard, TEST.start, 8)
    for count, model in enumerate(models.follow()):
        if shard == 0 and count == 3:
            return  # This device drops out, and the quorum carries on without it.
        net.load_state_dict(model.state_dict())
        optimiser = torch.optim.SGD(net.train().parameters(), lr=model.metadata["lr"], momentum=0.9)
        for batch in mine[torch.randperm(len(mine))].tensor_split(12):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(net(images[batch]), labels[batch])
            loss.backward()
            optimiser.step()
        models.reply(model, net.state_dict(), weight=len(mine), metrics={"loss": loss})


match sys.argv[1:]:
    case ["server", *options] if options in ([], ["--fast"]):
        server(fast=bool(options))
    case ["device", shard] if shard.isdigit():
        device(int(shard))
    case _:
        sys.exit(__doc__)

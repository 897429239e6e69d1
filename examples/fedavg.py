"""FedAvg on scikit-learn's digits. The model goes down by treecast; updates come back through a shared folder.

On each device:   python fedavg.py client AGENT_DIR UPDATES_DIR SHARD
On the server:    python fedavg.py server COORDINATOR_DIR UPDATES_DIR
"""

import io
import sys
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from coordinator import Coordinator
from edge_agent import Models

ROUNDS, SHARDS, HIDDEN = 5, 4, 512
IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = (IMAGES / 16).astype(np.float32)
TEST = slice(1500, None)


def forward(weights, images):
    hidden = np.maximum(images @ weights["first"], 0)
    return hidden, hidden @ weights["second"]


def train(weights, images, labels):
    for _ in range(40):
        hidden, scores = forward(weights, images)
        error = np.exp(scores - scores.max(1, keepdims=True))
        error = (error / error.sum(1, keepdims=True) - np.eye(10, dtype=np.float32)[labels]) / len(labels)
        weights["first"] -= 0.2 * images.T @ (error @ weights["second"].T * (hidden > 0))
        weights["second"] -= 0.2 * hidden.T @ error
    return weights


def server(folder, updates):
    coordinator, random = Coordinator(folder), np.random.default_rng(0)
    shapes = {"first": (64, HIDDEN), "second": (HIDDEN, 10)}
    weights = {name: random.normal(0, 0.05, shape).astype(np.float32) for name, shape in shapes.items()}
    for _ in range(ROUNDS):
        np.savez(file := io.BytesIO(), **weights)
        result = coordinator.publish(file.getvalue(), coordinator.online(), name="digits.npz").wait(timeout=120)
        paths = [Path(updates, f"{result.round}-{device}.npz") for device in result.delivered]
        while not all(path.exists() for path in paths):
            time.sleep(0.05)
        weights = {name: np.mean([np.load(path)[name] for path in paths], axis=0) for name in weights}
        accuracy = np.mean(forward(weights, IMAGES[TEST])[1].argmax(1) == LABELS[TEST])
        print(f"round {result.round}: {len(paths)} devices, accuracy {accuracy:.3f}", flush=True)


def client(folder, updates, shard):
    models, last_round, mine = Models(folder), 0, slice(int(shard) % SHARDS, TEST.start, SHARDS)
    while True:
        model = models.wait_for(after=last_round)
        draft = Path(updates, f"draft-{models.device_id}.npz")
        np.savez(draft, **train(dict(np.load(model.path)), IMAGES[mine], LABELS[mine]))
        draft.rename(Path(updates, f"{model.round}-{models.device_id}.npz"))
        last_round = model.round


if __name__ == "__main__":
    roles = {("server", 4): server, ("client", 5): client}
    if not (role := roles.get((*sys.argv[1:2], len(sys.argv)))):
        sys.exit(__doc__)
    role(*sys.argv[2:])

"""The trainers of `treecast demo`: one for each agent's folder on the command line, each with examples of its own."""

import sys
from threading import Thread

from edge_agent import Models
from treecast_core.arrays import toy


def train_for_ever(number: int, folder: str) -> None:
    models, data = Models(folder), toy.examples(number, count := 100 + 20 * number)
    for model in models.follow():
        models.reply(model, toy.train(model.arrays(), data), weight=count)


if __name__ == "__main__":
    for arguments in enumerate(sys.argv[1:]):
        Thread(target=train_for_ever, args=arguments).start()

"""One rank of torch.distributed on Gloo, connected before the clock starts."""

import json
import sys
import time

import torch
from torch import distributed

server, ranks, count, trials, rank = sys.argv[1:]
distributed.init_process_group("gloo", f"tcp://{server}:7000", rank=int(rank), world_size=int(ranks))
for operation, dtype in json.loads(trials):
    numbers = torch.randn(int(count)).to(getattr(torch, dtype))
    distributed.all_reduce(torch.zeros(int(ranks)))
    print(flush=True)
    sys.stdin.readline()
    distributed.reduce(numbers, 0) if operation == "reduce" else distributed.all_reduce(numbers)
    print(time.time(), flush=True)
sys.stdin.readline()

"""Writes consecutive global models of real FedAvg runs into bench/data, once. It downloads MiniLM and ResNet-18.

Four clients with label-skewed shards take 16 local steps a round. The images are scikit-learn's digits; the texts
are docstring lines of four standard modules, to be told apart.
"""

import copy
import functools
import importlib
import inspect
import shutil
from pathlib import Path

DATA = Path(__file__).parent / "data"
CLIENTS, STEPS, BATCH = 4, 16, 16
UPDATES = 32
HELD_OUT = slice(1300, None)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def models(run):
    """The run's files, oldest first."""
    if not (DATA / "done").exists():
        _write_all()
    if not (DATA / "gru-float32/02.safetensors").exists():
        _write_gru()
    return sorted((DATA / run).iterdir())


def updates():
    """The CNN's last model, and what 32 clients make of it, each with the size of its shard."""
    from safetensors.torch import load_file, save_file

    last = models("cnn-float32")[-1]
    if not (DATA / "cnn-updates/done").exists():
        model, loss, labels, optimiser = cnn()
        model.load_state_dict(load_file(last))
        for number, shard in enumerate(shards(labels, UPDATES)):
            save_file(
                trained(model, loss, shard, optimiser), _path("cnn-updates", f"{number:02}-{len(shard)}.safetensors")
            )
        (DATA / "cnn-updates/done").touch()
    return last, [(path, int(path.stem[3:])) for path in sorted((DATA / "cnn-updates").glob("*.safetensors"))]


def shards(labels, count):
    import torch

    return (labels + torch.rand(len(labels)) * labels.max()).argsort().tensor_split(count)


def trained(model, loss, shard, optimiser, steps=STEPS):
    import torch

    local = copy.deepcopy(model).train()
    stepper = optimiser(local.parameters())
    for _ in range(steps):
        stepper.zero_grad()
        loss(local, shard[torch.randint(len(shard), (BATCH,))]).backward()
        stepper.step()
    return local.state_dict()


def _fedavg(model, loss, labels, optimiser, rounds):
    parts = shards(labels, CLIENTS)
    for _ in range(rounds):
        average = dict.fromkeys(model.state_dict(), 0)
        for shard in parts:
            for key, value in trained(model, loss, shard, optimiser).items():
                average[key] = average[key] + value * len(shard)
        model.load_state_dict({key: value / len(labels) for key, value in average.items()})
        yield model.state_dict()


@functools.cache
def _digits():
    import torch
    from sklearn.datasets import load_digits

    digits = load_digits()
    small = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    return torch.nn.functional.interpolate(small, 28, mode="bilinear"), torch.tensor(digits.target)


def accuracy(model):
    images, labels = _digits()
    return float((model(images[HELD_OUT]).argmax(1) == labels[HELD_OUT]).float().mean())


def cnn():
    import torch
    from torch import nn

    images, labels = _digits()
    blocks = [[nn.Conv2d(a, b, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)] for a, b in ((1, 32), (32, 64))]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 10))
    return (
        model,
        lambda local, batch: nn.functional.cross_entropy(local(images[batch]), labels[batch]),
        labels,
        lambda weights: torch.optim.SGD(weights, lr=0.01, momentum=0.9, weight_decay=5e-4),
    )


def _minilm():
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    lines = {
        line.strip(): label
        for label, module in enumerate(("argparse", "asyncio", "decimal", "email.message"))
        for _, kind in inspect.getmembers(importlib.import_module(module), inspect.isclass)
        for _, member in inspect.getmembers(kind)
        for line in (inspect.getdoc(member) or "").splitlines()
        if len(line) > 40
    }
    options = {"padding": True, "truncation": True, "max_length": 20, "return_tensors": "pt"}
    tokens, labels = AutoTokenizer.from_pretrained(MINILM)(list(lines), **options), torch.tensor(list(lines.values()))
    return _fedavg(
        AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=4),
        lambda local, batch: local(**{key: value[batch] for key, value in tokens.items()}, labels=labels[batch]).loss,
        labels,
        lambda weights: torch.optim.AdamW(weights, lr=2e-5),
        rounds=3,
    )


def _path(run, name):
    (DATA / run).mkdir(parents=True, exist_ok=True)
    return DATA / run / name


def _save_in_other_formats(state, number):
    """With a log that grows from round to round, in front of the weights."""
    import numpy
    import onnx
    import torch
    from safetensors.torch import save_file

    notes, arrays = "a line of the log\n" * 37 * number, {key: value.numpy() for key, value in state.items()}
    torch.save({"log": notes, "model": state}, _path("torch.save", f"{number:02}.pt"))
    numpy.savez(_path("npz", f"{number:02}.npz"), log=numpy.array(notes), **arrays)
    graph = onnx.helper.make_graph([], notes, [], [], [onnx.numpy_helper.from_array(v, k) for k, v in arrays.items()])
    onnx.save(onnx.helper.make_model(graph), _path("onnx", f"{number:02}.onnx"))
    halves = {key: value.half() for key, value in state.items()}
    save_file(halves, _path("float16", f"{number:02}.safetensors"), {"log": notes})
    bytes_ = {key: (value * 127 / value.abs().max()).round().to(torch.int8) for key, value in state.items()}
    save_file(bytes_, _path("int8", f"{number:02}.safetensors"), {"log": notes})


def _write_gru():
    """A model and an optimiser that the coder was never tuned on. It reads each image row by row."""
    import torch
    from safetensors.torch import save_file
    from sklearn.datasets import load_digits
    from torch import nn

    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32) / 16, torch.tensor(digits.target)

    def loss(local, batch):
        return nn.functional.cross_entropy(local["head"](local["gru"](images[batch])[0][:, -1]), labels[batch])

    model = nn.ModuleDict({"gru": nn.GRU(8, 736, batch_first=True), "head": nn.Linear(736, 10)})
    for number, state in enumerate(_fedavg(model, loss, labels, torch.optim.Adam, rounds=2), 1):
        save_file(state, _path("gru-float32", f"{number:02}.safetensors"))


def _write_all():
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import save_file

    torch.manual_seed(0)
    for name, run, dtypes in (
        ("cnn", lambda: _fedavg(*cnn(), rounds=10), ("float32", "bfloat16")),
        ("minilm", _minilm, ("float32",)),
    ):
        for number, state in enumerate(run(), 1):
            for dtype in dtypes:
                cast = {key: value.to(getattr(torch, dtype)).contiguous() for key, value in state.items()}
                save_file(cast, _path(f"{name}-{dtype}", f"{number:02}.safetensors"))
            if name == "cnn" and number > 8:
                _save_in_other_formats(state, number)
    shutil.copyfile(
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), _path("resnet18", "model.safetensors")
    )
    (DATA / "done").touch()

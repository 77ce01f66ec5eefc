"""The compile matrix: studies that between them have every pair of a family, a dtype, a packing, an option and a card.

test_lowering.py lowers their programs for a TPU, and tests/extras/gpu compiles them for the cards. A new family needs
a line in `FAMILIES` and four in `ROWS`, and test_lowering.py names any pair that is still missing.
"""

import dataclasses
from typing import NamedTuple
from unittest import mock

import numpy as np

from actbench.config import load_config
from actbench.study.plan import make_plan
from actbench.training import cost
from actbench.training.compiling import LaneFunction
from actbench.training.probes import Prober
from actbench.training.programs import Programs

VOCABULARY = 2048
"""This is large enough for the loss and the scores to be taken in pieces."""


class Family(NamedTuple):
    """A model with few layers, which compiles quickly, on a batch so large that a step's results dwarf the weights."""

    model: str
    activation: str
    batch_size: int
    shape: tuple[int, ...] | None
    """The shape of an example, or None for text."""
    values: int
    """The numbers that its layers put out for one example, counted from its description, without attention's scores."""
    heads: int = 0
    length: int = 0
    """The heads and the positions of its one attention layer, if it has one."""
    convolves: bool = False
    filling: float = 1.0
    """The most by which the filling of experts' tiles and the sums over their copies raise its FLOPs."""


PICTURE = (16, 16, 3)
STREAM = 10 * 128
"""For one position, a block's residual stream thrice, its three norms, queries, keys, values, and their mixture."""
FAMILIES = {
    "linear": Family("linear(norm=layer)", "relu", 2**18, PICTURE, 768),
    "mlp": Family("mlp(width=512, depth=2, dropout=0.1)", "layers(prelu, relu)", 2**17, PICTURE, 2 * 3 * 512),
    "resmlp": Family("resmlp(width=128, depth=1)", "swiglu", 2**17, PICTURE, 4 * 128 + 3 * 512),
    "cnn": Family(
        "cnn(width=32, depth=2)", "gated(swish(learn=True))", 2**13, PICTURE, 3 * (64 * 32 + 16 * 64), convolves=True
    ),
    "resnet": Family("resnet(width=32, depth=1, norm=batch)", "relu", 2**13, PICTURE, 8 * 256 * 32, convolves=True),
    "vit": Family("vit(width=128, depth=1, heads=2, patch=1)", "gelu", 512, (197, 3), 197 * (STREAM + 2 * 512), 2, 197),
    "transformer": Family(
        "transformer(width=128, depth=1, heads=2, context=65)",
        "relu2",
        512,
        None,
        65 * (STREAM + 2 * 512 + 2048),
        2,
        65,
    ),
    "llama": Family(
        "llama(width=128, depth=1, heads=4, kv_heads=2, context=160)",
        "swiglu",
        512,
        None,
        160 * (STREAM + 3 * 512 + 2048),
        4,
        160,
    ),
    "convnext": Family(
        "convnext(width=32, depth=1, drop_path=0.1)", "gelu", 2**13, PICTURE, 256 * (7 * 32 + 2 * 128), convolves=True
    ),
    # The last is no family of its own. It has experts, a function at every site, and muP.
    "experts": Family(
        "llama(width=128, depth=1, heads=2, hidden=256, context=160, experts=8, active=2, init=mup, base_width=32)",
        "sites(hidden=gated(swish(learn=True)), norm=dyt, gate=sigmoid, router=sigmoid)",
        512,
        None,
        160 * (STREAM + 2 * 128 + 2 * (3 * 256 + 2 * 128) + 2048),
        2,
        160,
        filling=1.15,
    ),
}
PACKINGS = ("solo", "stacked", "sharded", "fsdp")
OPTIONS = {"remat": "train.remat=true", "accumulate": "train.accumulate=2", "muon": "train.optimizer=muon"}
LANES_PER_CARD = 2


class Row(NamedTuple):
    family: str
    packing: str
    machine: str
    dtype: str
    options: str = ""

    def __str__(self):
        return "-".join([*self[:-1], *self.options.split()])

    @property
    def cards(self):
        return int(self.machine.partition("x")[2] or 1)

    @property
    def has_every_program(self):
        """Whether the row includes initialisation, selection and the probes, as one of each family does."""
        return list(FAMILIES).index(self.family) % len(PACKINGS) == PACKINGS.index(self.packing)

    @property
    def factors(self):
        """The row's value of each factor whose pairs the matrix covers."""
        named = {"family": self.family, "packing": self.packing, "dtype": self.dtype}
        hardware = {"card": self.machine.partition("x")[0], "cards": self.cards}
        return named | hardware | {option: option in self.options.split() for option in OPTIONS}


ROWS = [
    Row("linear", "solo", "h100", "float32", "muon"),
    Row("linear", "stacked", "a100x8", "bfloat16", "remat"),
    Row("linear", "sharded", "a100x8", "float32", "accumulate"),
    Row("linear", "fsdp", "h100x8", "bfloat16"),
    Row("mlp", "solo", "a100", "bfloat16", "accumulate muon"),
    Row("mlp", "stacked", "h100x8", "float32", "muon"),
    Row("mlp", "sharded", "h100x8", "bfloat16", "remat"),
    Row("mlp", "fsdp", "a100x8", "float32"),
    Row("resmlp", "solo", "h100", "bfloat16"),
    Row("resmlp", "stacked", "a100", "float32", "accumulate"),
    Row("resmlp", "sharded", "a100x8", "float32"),
    Row("resmlp", "fsdp", "h100x8", "float32", "remat muon"),
    Row("cnn", "solo", "a100", "float32", "remat"),
    Row("cnn", "stacked", "h100x8", "bfloat16", "accumulate"),
    Row("cnn", "sharded", "h100x8", "float32", "muon"),
    Row("cnn", "fsdp", "a100x8", "bfloat16"),
    Row("resnet", "solo", "h100", "float32", "muon"),
    Row("resnet", "stacked", "a100x8", "float32"),
    Row("resnet", "sharded", "a100x8", "bfloat16", "remat"),
    Row("resnet", "fsdp", "h100x8", "bfloat16", "accumulate"),
    Row("convnext", "solo", "a100", "bfloat16", "accumulate"),
    Row("convnext", "stacked", "h100x8", "float32", "remat"),
    Row("convnext", "sharded", "h100x8", "bfloat16"),
    Row("convnext", "fsdp", "a100x8", "float32", "muon"),
    Row("vit", "solo", "h100", "float32", "muon"),
    Row("vit", "stacked", "h100x8", "bfloat16", "remat"),
    Row("vit", "sharded", "a100x8", "bfloat16"),
    Row("vit", "fsdp", "a100x8", "float32", "accumulate"),
    Row("transformer", "solo", "a100", "bfloat16", "muon"),
    Row("transformer", "stacked", "h100", "float32"),
    Row("transformer", "sharded", "h100x8", "float32", "remat"),
    Row("transformer", "fsdp", "h100x8", "bfloat16", "accumulate"),
    Row("llama", "solo", "a100", "float32"),
    Row("llama", "stacked", "a100x8", "bfloat16"),
    Row("llama", "sharded", "h100x8", "bfloat16", "muon"),
    Row("llama", "fsdp", "h100x8", "bfloat16", "remat accumulate"),
    Row("experts", "stacked", "a100x8", "bfloat16"),
    Row("experts", "sharded", "h100x8", "bfloat16", "accumulate"),
    Row("experts", "fsdp", "h100x8", "bfloat16", "remat muon"),
]


def data_of(small, shape):
    """Write random examples of this shape, or a random text, and return the overrides that read them."""
    rng = np.random.default_rng(0)
    if shape is None:
        tokens = [*range(VOCABULARY), *rng.integers(VOCABULARY, size=100_000)]
        (small.root / "text.txt").write_text("".join(chr(0x4E00 + token) for token in tokens), encoding="utf-8")
        return "data.source=text.txt", "data.tokenizer=None", "data.split=random"
    for_all = {f"x_{split}": rng.normal(size=(250, *shape)).astype(np.float32) for split in ("train", "val", "test")}
    small.write_data(**for_all, **{f"y_{split}": np.arange(250) % 16 for split in ("train", "val", "test")})
    return ("data.task=classification",)


def program_of(small, row, target, *overrides):
    """Plan the row's study for the target, and return the program and a job that `run` would train."""
    family = FAMILIES[row.family]
    settings = [
        *data_of(small, family.shape),
        f"models={family.model}",
        f"activations={family.activation}",
        "tune.learning_rates=",
        "budget.match=none",
        f"train.batch_size={family.batch_size}",
        f"train.dtype={row.dtype}",
        "train.clip=1",
        "train.weight_decay=0.1",
        f"execution.packing={row.packing}",
        *[f"execution.stack_size={LANES_PER_CARD * row.cards}"] * (row.packing == "stacked"),
        *(OPTIONS[option] for option in row.options.split()),
    ]
    config = load_config(small.config, [*settings, *overrides])
    plan = make_plan(config, target=dataclasses.replace(target, device_count=row.cards))
    (arm,) = plan.arms
    workload, job = arm.job(arm.record.swap, 0)
    return Programs(plan.manifest).of(workload), job


def functions_of(program, job, every=False):
    """Return, by name, the functions that a study compiles, each with the abstract arguments that it compiles it for.

    Those that run only a few times are left out without `every`.
    """
    prober, subject, arguments = Prober(program), cost._Subject(program, job), {}
    with mock.patch.object(LaneFunction, "compile", lambda function, *args: arguments.setdefault(function, args)):
        for compilation in (*program.compilations(job), subject.compile, lambda: prober.compile(job)):
            compilation()
    names = {
        program.full_chunk: "training",
        program.evaluate._score: "evaluation",
        subject._forward: "inference",
        program._measure: "batch statistics",
    }
    rare = {
        program._init: "initialisation",
        program.validate._review: "selection",
        prober._of_inputs: "probe of inputs",
        prober._of_outputs: "probe of outputs",
    }
    return {(names | rare)[each]: (each, args) for each, args in arguments.items() if every or each not in rare}

"""The recipes that were chosen, and the comparisons that they were chosen by. Each varies one thing around a centre."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cells import DOUBLINGS, THIRDS, Cell
from runs import Settings


class Recipe(NamedTuple):
    """A default recipe. Where it tunes the decay, `settings` has the value at which other things were compared."""

    settings: Settings
    grid: Sequence[float]
    decays: Sequence[float] = ()
    """The weight decays that tuning begins with, if it varies them."""
    further_decays: Sequence[float] = ()
    """Those by which their range may widen."""


TABLE = Recipe(
    {"clip": 1.0, "weight_decay": 0.3},
    (0.003, 0.01, 0.03, 0.1),
    (0.1, 0.31623, 1.0),
    (0.0, 0.01, 0.031623, 3.1623, 10.0, 31.623, 100.0),
)
CNN = Recipe(
    {"clip": 1.0, "weight_decay": 0.1, "batch_size": 64}, (0.01, 0.03, 0.1, 0.3), (0.0, 0.1, 0.2), (0.4, 0.8, 1.6, 3.2)
)
DEEP = Recipe({"clip": 1.0, "weight_decay": 0.1, "batch_size": 32}, (0.003, 0.01, 0.03, 0.1))
FIELD = Recipe({"clip": 1.0, "beta2": 0.95, "batch_size": 256}, (0.001, 0.003, 0.01, 0.03))
LANGUAGE = Recipe(
    {"clip": 1.0, "weight_decay": 0.1, "beta2": 0.95, "warmup_fraction": 0.2, "batch_size": 16},
    (0.002, 0.004, 0.008, 0.016),
)

MLP = "mlp(width=100, depth=2)"
RESMLP = "resmlp(width=32, depth=2)"
RESNET = "resnet(width=8, depth=2, stages=2)"
VIT = "vit(width=16, depth=2, heads=2)"
WIDER_LLAMA = "llama(width=64, depth=2, context=64)"
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARMS = ("gelu", "swiglu")
_AT_THE_END = {"eval_every": 100_000}


def examples(
    data: Sequence[str], model: str, arms: Sequence[str] = ARMS, start: float = 0.01, seeds: tuple[int, int] = (3, 4)
) -> list[Cell]:
    """Return cells on tables, signals or images. A small data set validates on 40%, or its scores would be coarse."""
    fixed = {name: {"data.val_fraction": 0.4} for name in ("wine", "cancer", "diabetes", "digits")}
    return [Cell(name, model, arm, start, THIRDS, *seeds, fixed.get(name, {})) for name in data for arm in arms]


def pictures(arms: Sequence[str] = ("relu", "swiglu", "sine(omega=30)")) -> list[Cell]:
    fixed = {"data.val_fraction": 0.1, "data.test_fraction": 0.1, **_AT_THE_END}
    return [
        Cell(name, "mlp(width=64, depth=3)", arm, 0.001 if arm.startswith("sine") else 0.03, fixed=fixed)
        for name in ("china", "flower")
        for arm in arms
    ]


def text(data: str, arm: str, model: str | None = None, start: float = 0.016) -> Cell:
    """Return a cell that validates on about 40 kB. By default speeches go into a Llama, and code into a transformer."""
    family, share = {"speeches": ("llama", 0.003), "code": ("transformer", 0.01)}[data]
    fixed = {"data.val_fraction": share, "data.test_fraction": share, "data.tokenizer": "bytes", **_AT_THE_END}
    return Cell(data, model or f"{family}(width=32, depth=2, heads=2, context=32)", arm, start, DOUBLINGS, fixed=fixed)


def pretrained(data: str, arm: str) -> Cell:
    """Return a cell that validates on one or two pieces of text, since each token passes through 135M weights."""
    share = {"speeches": 0.0003, "code": 0.0008}[data]
    fixed = {"data.val_fraction": share, "data.test_fraction": share, "data.tokenizer": CHECKPOINT, **_AT_THE_END}
    return Cell(data, f'llama(pretrained="{CHECKPOINT}", context=32)', arm, 1e-4, fresh_seeds=0, fixed=fixed)


class Comparison(NamedTuple):
    title: str
    cells: Sequence[Cell]
    centre: Settings
    variants: Sequence[Settings] = ()


def _each(key: str, *values: object) -> list[Settings]:
    return [{key: value} for value in values]


_TEXTS = [text(data, arm) for data in ("speeches", "code") for arm in ARMS]
_TWO_TEXTS = [text("speeches", "gelu"), text("code", "swiglu")]
_TABLES = ("mnist1d", "friedman")
_EXACT = ("exact friedman", "small exact friedman")
_FLAT = ("sigmoid", "smooth_leaky(a=0.1, tau=1.0)")
_IMAGES = ("digits", "mnist1d")
_LIGHT_DECAY = {"clip": 1.0, "weight_decay": 0.1}
_LENGTHS = _each("steps", 250, 4000)

COMPARISONS = [
    Comparison(
        "Language: warm-up and optimiser",
        _TEXTS,
        LANGUAGE.settings,
        [
            *_each("warmup_fraction", 0.05, 0.5),
            {"beta2": 0.999},
            {"weight_decay": 0.0},
            {"clip": None},
            {"schedule": "wsd"},
        ],
    ),
    Comparison(
        "Language: warm-up under GPT-2's initialisation",
        [replace(cell, start=0.008) for cell in _TEXTS],
        {**LANGUAGE.settings, "init": "gpt2"},
        [*_each("warmup_fraction", 0.05, 0.5), {"init": "matched"}],
    ),
    Comparison(
        "Language: a wider Llama",
        [text("speeches", arm, WIDER_LLAMA, 0.008) for arm in ARMS],
        LANGUAGE.settings,
        [{"init": "gpt2"}],
    ),
    Comparison(
        "Tables: around no decay and no clipping",
        examples((*_TABLES, "diabetes", "cancer"), MLP, ("relu", "swiglu"), seeds=(2, 4)),
        {},
        [
            *_each("weight_decay", 0.1, 1.0),
            {"warmup_fraction": 0.2},
            {"clip": 1.0},
            {"beta2": 0.95},
            {"init": "uniform"},
        ],
    ),
    Comparison(
        "Tables: initialisation",
        examples((*_TABLES, "digits", "diabetes", "cancer"), MLP),
        _LIGHT_DECAY,
        _each("init", "uniform", "lecun"),
    ),
    Comparison(
        "Fields",
        pictures(),
        {**FIELD.settings, "beta2": 0.999},
        [{"beta2": 0.95}, {"warmup_fraction": 0.2}, {"weight_decay": 0.1}, {"clip": None}],
    ),
    Comparison(
        "cnn", examples(_IMAGES, "cnn", ("relu", "swiglu"), 0.1, (2, 2)), CNN.settings, _each("weight_decay", 0.0, 1.0)
    ),
    Comparison(
        "resmlp", examples(_TABLES, RESMLP, ARMS, 0.03, (1, 1)), TABLE.settings, _each("weight_decay", 0.1, 1.0)
    ),
    Comparison("vit", examples(_IMAGES, VIT, seeds=(1, 1)), DEEP.settings),
    Comparison("resnet", examples(_IMAGES, RESNET, seeds=(1, 1)), DEEP.settings),
    Comparison(
        "Tables: decay",
        examples((*_TABLES, "digits"), MLP, start=0.03),
        TABLE.settings,
        _each("weight_decay", 0.0, 0.1, 1.0),
    ),
    Comparison(
        "Small tables: decay",
        examples(("diabetes", "cancer", "wine"), MLP, start=0.1, seeds=(2, 4)),
        {**TABLE.settings, "weight_decay": 3.0},
        _each("weight_decay", 0.3, 10.0),
    ),
    Comparison(
        "Tables without noise: decay",
        examples(_EXACT, MLP, start=0.03, seeds=(2, 2)),
        TABLE.settings,
        _each("weight_decay", 0.0, 0.03, 3.0),
    ),
    Comparison(
        "Flat activations in a cnn: decay",
        examples(_IMAGES, "cnn", _FLAT, 0.03, (2, 2)),
        {**CNN.settings, "weight_decay": 0.0},
        _each("weight_decay", 0.01, 0.1),
    ),
    Comparison(
        "Flat activations in an mlp: decay",
        examples(_TABLES, MLP, _FLAT, 0.03, (2, 2)),
        {**TABLE.settings, "weight_decay": 0.0},
        _each("weight_decay", 0.01, 0.1, 0.3),
    ),
    Comparison(
        "Flat activations in a Llama: decay",
        [text("speeches", "sigmoid")],
        {**LANGUAGE.settings, "weight_decay": 0.0},
        _each("weight_decay", 0.1),
    ),
    Comparison(
        "SGD",
        examples(_TABLES, MLP, start=0.1, seeds=(2, 2)),
        {"optimizer": "sgd", "clip": 1.0},
        [{"clip": None}],
    ),
    Comparison("Muon", examples(_TABLES, MLP, seeds=(1, 1)), {**_LIGHT_DECAY, "optimizer": "muon"}),
    Comparison(
        "Language: tokenizers, at about equal FLOPs",
        _TWO_TEXTS,
        LANGUAGE.settings,
        [{"data.tokenizer": "bpe(vocab=512)", "steps": 800}, {"data.tokenizer": "bpe(vocab=2048)", "steps": 400}],
    ),
    Comparison(
        "Tables: length and batch",
        examples(_TABLES, MLP, ["gelu"], 0.03, (2, 4)),
        TABLE.settings,
        [*_LENGTHS, {"batch_size": 25, "steps": 4000}, {"batch_size": 400, "steps": 250}],
    ),
    Comparison(
        "cnn: length and batch",
        examples(_IMAGES, "cnn", ["relu"], 0.1, (2, 2)),
        CNN.settings,
        [*_LENGTHS, {"batch_size": 32, "steps": 2000}, {"batch_size": 128, "steps": 500}],
    ),
    Comparison(
        "Fields: length and batch",
        pictures(["relu"]),
        FIELD.settings,
        [{"steps": 4000}, {"batch_size": 128, "steps": 2000}, {"batch_size": 512, "steps": 500}],
    ),
    Comparison(
        "Pretrained weights",
        [pretrained(data, "swiglu") for data in ("speeches", "code")],
        {**LANGUAGE.settings, "steps": 10, "batch_size": 2},
    ),
]

BASELINES = [
    *((cell, TABLE, 20) for cell in examples((*_TABLES, "digits"), MLP, ["gelu"])),
    *((cell, TABLE, 20) for cell in examples(("diabetes", "cancer", "wine", *_EXACT), MLP, ["gelu"], seeds=(2, 4))),
    *((cell, CNN, 20) for cell in examples(_IMAGES, "cnn", ["relu"], seeds=(2, 2))),
    *((cell, FIELD, 20) for cell in pictures(["relu"])),
    *((text(data, "gelu"), LANGUAGE, 4) for data in ("speeches", "code")),
]
"""The baselines whose regret is measured, each with its recipe and a number of seeds."""

PAIRS = [
    *((examples([data], MLP, start=0.03), TABLE, 5) for data in (*_TABLES, "digits")),
    (pictures(["relu", "swiglu"])[:2], FIELD, 5),
    (pictures(["relu", "swiglu"])[2:], FIELD, 5),
    (_TEXTS[:2], LANGUAGE, 2),
    (_TEXTS[2:], LANGUAGE, 2),
]
"""The pairs of arms by which the size of a held-out split is judged, each with its recipe and a number of seeds."""

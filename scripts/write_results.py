"""Write the tables of results/README.md from the studies' records.

    .venv/bin/python scripts/write_results.py

A table goes between `<!-- NAME -->` and `<!-- end -->`, where NAME is the study's folder.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import actbench
from actbench.api import Results

RESULTS = Path(__file__).parents[1] / "results"
PAGE = RESULTS / "README.md"
MNIST1D = {"linear": (410, 31.6, 32), "mlp": (15_210, 65.4, 68), "cnn": (5_210, 93.4, 94)}
"""The authors' parameter counts, and test accuracy from their code and in their README."""
SHAZEER = {
    **{"relu": 1.997, "gelu": 1.983, "silu": 1.994, "glu": 1.982},
    **{"bilinear": 1.960, "reglu": 1.953, "swiglu": 1.944, "geglu": 1.942},
}
"""Log-perplexity of T5-base after 65,536 steps. The paper calls SiLU Swish."""
SMOOTH_LEAKY = {
    "smooth_leaky(a=0.1, tau=1.0)": "smooth_leaky, fixed",
    "smooth_leaky": "smooth_leaky, tuned",
    "smooth_leaky(learn=True)": "smooth_leaky, learned",
}
Block = Iterator[str]


def table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def score(row: Any, column: str, digits: int, scale: float = 1) -> str:
    mean, high = scale * row[column], scale * row[f"{column}_high"]
    diverged = f" ({row.diverged} diverged)" if row.diverged else ""
    return f"{mean:.{digits}f} ± {high - mean:.{digits}f}{diverged}"


def difference(row: Any, digits: int, scale: float = 1) -> str:
    mean, low, high = (f"{scale * value:+.{digits}f}" for value in (row.difference, row.low, row.high))
    return f"{mean} ({low} to {high}) {row.verdict}"


def scope(study: Results) -> str:
    """As the report gives it."""
    return re.findall(r"^Scope: .*", study.report("md"), re.M)[-1]


def mnist1d(study: Results) -> Block:
    rows = {row.model.partition("(")[0]: row for _, row in study.arms.iterrows()}
    yield table(
        ("Model", "Parameters", "Theirs", "actbench", "Their code, rerun", "Their README"),
        (
            (name, f"{rows[name].params:,}", f"{params:,}", score(rows[name], "test_accuracy", 2, 100), *published)
            for name, (params, *published) in MNIST1D.items()
        ),
    )


def nanogpt(study: Results) -> Block:
    row, seeds = study.arms.iloc[0], ", ".join(f"{loss:.3f}" for loss in study.runs.val_loss)
    yield table(
        ("Parameters", "Theirs", "actbench", "Its seeds", "Their code, rerun", "Their README"),
        [(f"{row.params:,}", "804,096", score(row, "val_loss", 3), seeds, 1.886, 1.88)],
        labels=0,
    )
    yield scope(study)


def contest(study: Results, metric: str, digits: int, scale: float = 1, **more: dict[str, float]) -> Block:
    """The tuned stage on the test split. `more` adds columns of published figures."""
    arms, column = study.arms.set_index(["stage", "activation"]), f"test_{metric}"
    paired = study.comparisons.query("stage == 'tuned' and split == 'test'")
    knobs = [name for name in arms if name.startswith("knobs_")]

    def setting(row: Any) -> str:
        tuned = [f"{name.removeprefix('knobs_')}={row[name]:.2g}" for name in knobs if pd.notna(row[name])]
        return ", ".join([f"{row.learning_rate:.2g}" + " (edge)" * isinstance(row.edge, str), *tuned])

    yield table(
        ("Arm", "Swap", "Tuned", "Its rate", "Step time", "Memory", *more),
        (
            (
                SMOOTH_LEAKY.get(name, name) + " (baseline)" * row.baseline,
                *(score(stage, column, digits, scale) for stage in (arms.loc["swap", name], row)),
                setting(row),
                *(f"{ratio:.2f}" for ratio in (row.time_ratio, row.memory_ratio)),
                *(f"{figures[name]:.3f}" for figures in more.values()),
            )
            for name, row in arms.loc["tuned"].iterrows()
        ),
    )
    yield table(
        ("Candidate", *(f"Against {name}" for name in paired.baseline.unique()), "Earns its place"),
        (
            (
                SMOOTH_LEAKY.get(row.activation, row.activation),
                *(difference(pair, digits, scale) for pair in paired.itertuples() if pair.activation == row.activation),
                {True: "yes", False: "no"}.get(row.earned, "undecided"),
            )
            for row in study.decisions.itertuples()
        ),
    )
    yield scope(study)


def gated_warmup(study: Results) -> Block:
    (paired,) = study.comparisons.itertuples()
    scores = [score(row, "val_loss", 3) for _, row in study.arms.iterrows()]
    yield table((*study.arms.activation, "Difference"), [(*scores, difference(paired, 3))], labels=0)


def depth(study: Results) -> Block:
    """An arm with a recipe of its own is the same under every rule, and is listed once."""
    arms = study.arms.query("stage == 'tuned'").drop_duplicates(["model", "activation", "init"])
    depths = [model.partition("depth=")[2].rstrip(")") for model in arms.model.unique()]
    theory = json.loads((RESULTS / "depth" / "theory.json").read_text())
    yield table(
        ("Activation", "Init", "Phase", "Gradient²", "E[z²], theory", "Measured", *(f"{n} layers" for n in depths)),
        (
            (
                *(row[key] for key in ("activation", "init", "phase")),
                "n/a" if row["gradient_factor"] is None else f"{row['gradient_factor']:.2f}",
                *(f"{row[key]:.2g}" for key in ("predicted_second_moment", "second_moment")),
                *(
                    score(arm, "val_accuracy", 1, 100) + "*" * isinstance(arm.edge, str)
                    for _, arm in arms[(arms.activation == row["activation"]) & (arms.init == row["init"])].iterrows()
                ),
            )
            for row in theory
        ),
        labels=3,
    )


BLOCKS: dict[str, Callable[[Results], Block]] = {
    "mnist1d": mnist1d,
    "nanogpt": nanogpt,
    "smooth_leaky_mlp": lambda study: contest(study, "accuracy", 1, 100),
    "smooth_leaky_cnn": lambda study: contest(study, "accuracy", 2, 100),
    "gated": lambda study: contest(study, "loss", 3, Shazeer=SHAZEER),
    "gated_warmup": gated_warmup,
    "depth": depth,
    "siren": lambda study: contest(study, "psnr", 2),
}


def current(page: str) -> str:
    """The page with today's tables."""
    for name, blocks in BLOCKS.items():
        before, start, rest = page.partition(f"<!-- {name} -->")
        _, end, after = rest.partition("<!-- end -->")
        if not end:
            raise ValueError(f"{PAGE} has no place for {name}")
        page = "\n\n".join([before + start, *blocks(actbench.load(RESULTS / name)), end + after])
    return page


if __name__ == "__main__":
    PAGE.write_text(current(PAGE.read_text(encoding="utf-8")), encoding="utf-8")

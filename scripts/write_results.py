"""Write the tables of README.md and results/README.md from the studies' records.

    .venv/bin/python scripts/write_results.py
    .venv/bin/python scripts/write_results.py NAME FOLDER    # print NAME's tables for a study of your own

A table goes between `<!-- NAME -->` and `<!-- end -->`, where NAME is the study's folder. The README's table is
named `front`.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from scipy import stats

import actbench
from actbench.api import Results
from actbench.report import numbers

RESULTS = Path(__file__).parents[1] / "results"
PAGE = RESULTS / "README.md"
FRONT_PAGE = RESULTS.parent / "README.md"
MNIST1D = {"linear": (410, 31.6, 32), "mlp": (15_210, 65.4, 68), "cnn": (5_210, 93.4, 94)}
"""The authors' parameter counts, and test accuracy from their code and in their README."""
SHAZEER = {
    **{"relu": 1.997, "gelu": 1.983, "silu": 1.994, "glu": 1.982},
    **{"bilinear": 1.960, "reglu": 1.953, "swiglu": 1.944, "geglu": 1.942},
}
"""Log-perplexity of T5-base after 65,536 steps. The paper calls SiLU Swish."""
UVA = {
    **{"relu": (88.62, 88.65), "sigmoid": (10.00, 78.46), "tanh": (87.59, 88.57)},
    **{"leaky_relu(alpha=0.1)": (88.92, 88.33), "elu": (87.27, 88.32), "silu": (88.73, 88.33)},
}
"""Test accuracy on one seed, in the PyTorch and the JAX version of Tutorial 3 of the UvA Deep Learning course."""
RATIONAL = {"leaky_relu": (72.7, 0.8), "rational": (75.5, 0.7), "rational(shared=True)": (74.9, 0.6)}
"""The mean and the standard deviation of the last epoch's test accuracy, in rational_sl's cifar_all_nets.csv."""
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
    return f"{mean} ({low} to {high}) {row.result}"


def ratio(row: Any, kind: str) -> str:
    """Format a speed-up with its interval. A dagger marks one that is extrapolated."""
    mean, low, high = (f"{row[kind + end]:.2f}" for end in ("", "_low", "_high"))
    return f"{mean} ({low} to {high})" + "\N{DAGGER}" * bool(row.extrapolated)


def label(spelling: str) -> str:
    """Return the name that an arm was given, or else its spelling."""
    return named[1] if (named := re.search(r'name="(.*?)"', spelling)) else SMOOTH_LEAKY.get(spelling, spelling)


def short(column: str) -> str:
    """Shorten a column to the name of a tuned knob or of a key of the recipe."""
    return column.partition("_")[2].rpartition(".")[2]


def scope(study: Results) -> str:
    """Return the last paragraph of the study's report that states the scope of its findings."""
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
    """Tabulate the tuned stage on the test split. `more` adds columns of published figures."""
    arms, column = study.arms.set_index(["stage", "activation"]), f"test_{metric}"
    paired = study.comparisons.query("stage == 'tuned' and split == 'test'")
    extras = [name for name in arms if name.startswith(("knobs_", "recipe_"))]
    steps = ["Steps"] * (arms.steps.nunique() > 1)

    def setting(row: Any) -> str:
        tuned = [f"{short(name)}={row[name]:.3g}" for name in extras if pd.notna(row[name])]
        return ", ".join([f"{row.learning_rate:.2g}" + " (edge)" * isinstance(row.edge, str), *tuned])

    yield table(
        ("Arm", "Swap", "Tuned", "Its setting", *steps, "Step time", "Memory", *more),
        (
            (
                label(name) + " (baseline)" * row.baseline,
                *(score(stage, column, digits, scale) for stage in (arms.loc["swap", name], row)),
                setting(row),
                *(f"{row.steps:,}" for _ in steps),
                *(f"{ratio:.2f}" for ratio in (row.time_ratio, row.memory_ratio)),
                *(f"{figures[name]:.3f}" for figures in more.values()),
            )
            for name, row in arms.loc["tuned"].iterrows()
        ),
    )
    yield table(
        ("Candidate", *(f"Against {name}" for name in paired.baseline.unique()), "Finding"),
        (
            (
                label(row.activation),
                *(difference(pair, digits, scale) for pair in paired.itertuples() if pair.activation == row.activation),
                row.finding,
            )
            for row in study.decisions.itertuples()
        ),
    )
    yield scope(study)


def beside_published(study: Results, **theirs: dict[str, tuple[float, str]]) -> Block:
    """Tabulate test accuracy by the published recipe and after tuning, and then each lead over the baseline.

    `theirs` has columns of published figures, each as a number and as it is to be shown. Ranks are in brackets.
    """
    arms = study.arms.set_index(["stage", "activation"])
    stages = {stage: arms.loc[stage] for stage in ("swap", "tuned") if stage in set(study.arms.stage)}
    titles, names = {"swap": "actbench, their recipe", "tuned": "actbench, tuned"}, list(stages["swap"].index)
    columns = theirs | {
        titles[stage]: {name: (row.test_accuracy, score(row, "test_accuracy", 2, 100)) for name, row in own.iterrows()}
        for stage, own in stages.items()
    }

    def ranked(column: dict[str, tuple[float, str]], name: str) -> str:
        return f"{column[name][1]} [{1 + sum(column[other][0] > column[name][0] for other in names)}]"

    def rate(name: str) -> list[str]:
        rows = [stages["tuned"].loc[name]] if "tuned" in stages else []
        return [f"{row.learning_rate:.2g}" + " (edge)" * isinstance(row.edge, str) for row in rows]

    yield table(
        ("Test accuracy [rank]", *columns, *["Tuned rate"] * ("tuned" in stages)),
        ((name, *(ranked(column, name) for column in columns.values()), *rate(name)) for name in names),
    )
    scores = study.runs.query("stage != 'tune'").pivot_table("test_accuracy", "seed", ["stage", "activation"])
    baseline, level = names[0], 1 - study.study.manifest.settings.decision.alpha

    def lead(stage: str, name: str) -> str:
        leads = 100 * (scores[stage, name] - scores[stage, baseline]).dropna()
        half = stats.t.ppf((1 + level) / 2, len(leads) - 1) * leads.sem()
        return f"{leads.mean():+.2f} ± {half:.2f}"

    yield table(
        (f"Lead over {baseline}", *columns, "Finding"),
        (
            (
                row.activation,
                *(f"{column[row.activation][0] - column[baseline][0]:+.2f}" for column in theirs.values()),
                *(lead(stage, row.activation) for stage in stages),
                row.finding,
            )
            for row in study.decisions.itertuples()
        ),
    )
    yield (
        f"actbench's figures are means over {len(scores)} seeds, with {level:.0%} intervals for the seeds alone. Leads "
        "are paired by seed. A finding also allows for the test sample, luck in tuning and the number of comparisons."
    )
    yield scope(study)


def fashion_mnist(study: Results) -> Block:
    columns = ({name: (pair[side], f"{pair[side]:.2f}") for name, pair in UVA.items()} for side in (0, 1))
    return beside_published(study, **dict(zip(("Theirs, PyTorch", "Theirs, JAX"), columns, strict=True)))


def rational(study: Results) -> Block:
    yield from beside_published(study, Theirs={name: (m, f"{m} (sd {sd})") for name, (m, sd) in RATIONAL.items()})
    yield "These pictures were JPEG files, and 5% of them were held out of training. The authors had all 50,000."


def gated(study: Results) -> Block:
    *tables, scoped = contest(study, "loss", 3, Shazeer=SHAZEER)
    yield from tables
    recipes = study.recipes.rename(columns={"recipe_train.warmup_steps": "warmup"}).sort_values("warmup")
    yield table(
        ("Validation loss (rank)", *(f"Warm-up of {steps:.0f}" for steps in recipes.warmup.unique())),
        (
            (name, *(f"{row.score:.3f} ({row.rank})" for row in recipes[recipes.activation == name].itertuples()))
            for name in study.arms.activation.unique()
        ),
    )
    yield scoped


def ladder(study: Results) -> Block:
    """Tabulate test scores and best rates by rung, and then the speed-ups on the smallest and the largest."""
    arms = study.arms.query("stage == 'tuned'")
    rungs, firsts = list(arms.rung.unique()), arms.drop_duplicates("rung")
    flops = study.speedups.drop_duplicates("rung").flops
    yield table(
        ("Bits per byte (best rate)", *rungs),
        (
            *(
                (name, *(f"{score(row, 'test_bits_per_byte', 3)} ({row.learning_rate:g})" for _, row in own.iterrows()))
                for name, own in arms.groupby("activation", sort=False)
            ),
            ("Parameters", *(f"{count:,}" for count in firsts.params)),
            ("Training FLOPs", *map(numbers.flops, flops)),
            ("Seeds", *firsts.seeds),
        ),
    )
    speedups = study.speedups.set_index(["activation", "baseline", "rung"])
    columns = [(rungs[0], "compute"), (rungs[-1], "compute"), (rungs[-1], "time")]
    yield table(
        ("Candidate", "Over", *(f"{kind.title()} on {rung}" for rung, kind in columns), "Trend", "Finding"),
        (
            (
                row.activation,
                row.baseline,
                *(ratio(speedups.loc[row.activation, row.baseline, rung], kind) for rung, kind in columns),
                row.trend,
                row.finding,
            )
            for row in study.trends.itertuples()
        ),
        labels=2,
    )
    first, second = arms[arms.baseline].activation.unique()
    scores = study.scores[study.scores.activation.isin([first, second])]
    between = actbench.judge(scores, first, study.study.manifest.settings.decision.margin, higher_is_better=False)
    yield table(
        ("Exploratory", *rungs),
        [
            (
                f"Compute speed-up of {second} over {first}",
                *(ratio(row, "compute") for _, row in between.speedups.iterrows()),
            )
        ],
    )
    yield scope(study)


def front() -> Block:
    """Repeat the main table of the standard suite."""
    yield re.findall(r"(?:^\|.*\n)+", (RESULTS / "bench" / "report.md").read_text(encoding="utf-8"), re.M)[0].strip()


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
    "ladder": ladder,
    "mnist1d": mnist1d,
    "nanogpt": nanogpt,
    "fashion_mnist": fashion_mnist,
    "rational": rational,
    "smooth_leaky_mlp": lambda study: contest(study, "accuracy", 1, 100),
    "smooth_leaky_cnn": lambda study: contest(study, "accuracy", 2, 100),
    "gated": gated,
    "sites": lambda study: contest(study, "bits_per_byte", 3),
    "experts": lambda study: contest(study, "bits_per_byte", 3),
    "depth": depth,
    "siren": lambda study: contest(study, "psnr", 2),
}


def with_block(page: str, name: str, block: Block) -> str:
    """Return the page with a new text between the marks of that name."""
    before, start, rest = page.partition(f"<!-- {name} -->")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise ValueError(f"the page has no <!-- {name} --> ... <!-- end --> section")
    return "\n\n".join([before + start, *block, end + after])


def current(page: str) -> str:
    """Return the page of results with today's tables."""
    for name, blocks in BLOCKS.items():
        page = with_block(page, name, blocks(actbench.load(RESULTS / name)))
    return page


def current_front(page: str) -> str:
    """Return the README with today's table."""
    return with_block(page, "front", front())


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            for path, update in ((PAGE, current), (FRONT_PAGE, current_front)):
                path.write_text(update(path.read_text(encoding="utf-8")), encoding="utf-8")
        case [name, folder] if name in BLOCKS:
            print(*BLOCKS[name](actbench.load(folder)), sep="\n\n")
        case _:
            sys.exit(f"usage: write_results.py [NAME FOLDER], with one of: {', '.join(BLOCKS)}")

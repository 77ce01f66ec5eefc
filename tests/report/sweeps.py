"""A sweep with a known best setting, the layouts in which trackers' pages export it, and its analysis by SciPy."""

import csv
import io
import json
import shlex

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

from actbench.cli.app import app
from actbench.errors import InputError

RATES = (1e-4, 1e-3, 1e-2, 1e-1)
PEAKS = {"relu": (1e-3, 0.80), "mine": (1e-2, 0.83)}
"""Each arm's best rate, and its accuracy there."""


def sweep(peaks=PEAKS, rates=RATES, seeds=5, state=0, **columns):
    """Return one row for each run. Accuracy falls by 0.02 for each tenfold from the best rate, and the loss rises."""
    rng, rows = np.random.default_rng(state), []
    for name, (best, top) in peaks.items():
        for rate in rates:
            for seed in range(seeds):
                accuracy = top - 0.02 * abs(np.log10(rate / best))
                rows.append((name, seed, rate, 1 - accuracy + rng.normal(0, 0.002), accuracy + rng.normal(0, 0.002)))
    return pd.DataFrame(rows, columns=["activation", "seed", "lr", "val_loss", "score"]).assign(**columns)


def at(frame, activation, lr, seeds=None):
    """Select the runs of one arm and rate, on all seeds unless some are named."""
    return (frame.activation == activation) & (frame.lr == lr) & frame.seed.isin(frame.seed if seeds is None else seeds)


def _quoted(rows):
    stream = io.StringIO()
    csv.writer(stream, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
    return stream.getvalue()


def _blank(value):
    return "" if pd.isna(value) else value


def wandb_page(frame):
    """The runs table's "Export as CSV": W&B's own columns, then the config and the summary without a prefix."""
    header = ["Name", "State", "Notes", "User", "Tags", "Created", "Runtime", "Sweep"]
    rows = [
        [
            *(f"calm-sweep-{n}", getattr(run, "state", "finished"), "-", "ada", ""),
            *(f"2026-03-01T10:{n // 60:02}:{n % 60:02}.000Z", 60 + n % 3, "x1y2"),
            *(run.activation, 64, run.lr, f"out/{run.activation}/{run.seed}", run.seed),
            *(_blank(run.score), run.lr / 10, _blank(run.val_loss)),
        ]
        for n, run in enumerate(frame.itertuples())
    ]
    own = ["model.act", "batch_size", "optim.lr", "output_dir", "seed", "test/acc", "train/lr", "val/loss"]
    return _quoted([header + own, *rows[::-1]])


def wandb_api(frame):
    """The recipe in W&B's manual, which has a dictionary in each cell of `summary` and `config`, and no state."""
    runs = list(frame.itertuples())
    summaries = [
        {"_step": getattr(run, "step", 999), "_timestamp": 1.7e9 + n, "_wandb": {"runtime": 60 + n % 3}}
        | {"test/acc": run.score, "val/loss": run.val_loss, "samples": {"_type": "image-file", "path": f"{n}.png"}}
        for n, run in enumerate(runs)
    ]
    configs = [{"model": {"act": r.activation, "sizes": [8, 8]}, "optim": {"lr": r.lr}, "seed": r.seed} for r in runs]
    return pd.DataFrame(
        {"summary": summaries, "config": configs, "name": [f"calm-sweep-{n}" for n in range(len(runs))]}
    )


def mlflow_page(frame):
    """The runs table's download: no prefixes, and an apostrophe before whatever starts as a formula would."""
    header = ["Start Time", "Duration", "Run ID", "Name", "Source Type", "Source Name", "User", "Status"]
    rows = [
        [
            *(f"2026-03-01 10:{n // 60:02}:{n % 60:02}", f"1.{n % 3}min", f"{n * 7919:032x}", f"shy-fox-{n}", "LOCAL"),
            *("train.py", "ada", getattr(run, "state", "finished").upper(), run.activation, run.lr, run.seed),
            *(f"'{value}" if value < 0 else _blank(value) for value in (run.score, run.val_loss)),
        ]
        for n, run in enumerate(frame.itertuples())
    ]
    return _quoted(
        [[*header, "nonlinearity", "learning_rate", "random_seed", "test_accuracy", "val_loss"], *rows[::-1]]
    )


def run(arguments):
    """Run `actbench` with a list of arguments, and return what it prints."""
    found = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert found.exit_code == 0, found.output
    return found.stdout


def judge(file, options=""):
    usual = ["--baseline", "relu", "--margin", "0.005", "--higher-is-better", "--format", "json"]
    return json.loads(run(["judge", file, *usual, *shlex.split(options)]))


def refusal(file, options=""):
    with pytest.raises(InputError) as caught:
        judge(file, options)
    return str(caught.value)


def followed(message):
    """Run the command that ends a refusal."""
    *_, before, command = message.splitlines()
    assert before == "This would probably work:", message
    return json.loads(run(shlex.split(command)[1:]))


def assert_agrees(report, frame, model=""):
    """Check a report's choices, difference, interval and p-value against pandas and SciPy on the finished runs."""
    means = frame.groupby(["activation", "lr"]).val_loss.mean()
    best = dict(means.groupby("activation").idxmin().tolist())
    chosen = {row["activation"]: row for row in report["settings"] if row["chosen"] and row["model"] == model}
    assert {name: list(row["setting"].values()) for name, row in chosen.items()} == {n: [v] for n, v in best.items()}
    assert {n: row["validation"] for n, row in chosen.items()} == pytest.approx(
        {n: means[n, v] for n, v in best.items()}
    )
    scores = pd.DataFrame(
        {name: frame[at(frame, name, lr)].set_index("seed").score for name, lr in best.items()}
    ).dropna()
    (found,) = (row for row in report["comparisons"] if row["model"] == model)
    test = stats.ttest_rel(scores.mine, scores.relu)
    expected = (
        (scores.mine - scores.relu).mean(),
        *test.confidence_interval(1 - report["alpha"]),
        test.pvalue,
        len(scores),
    )
    assert [found[key] for key in ("difference", "low", "high", "p", "pairs")] == pytest.approx(expected)

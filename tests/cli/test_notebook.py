"""Python gives what the command line gives, in objects that a notebook can display."""

import io
import json
from pathlib import Path

import jax.numpy as jnp
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import actbench
from actbench.cli.app import app

RESULTS = Path(__file__).parents[2] / "results"
POOLED = [RESULTS / "smooth_leaky_mlp", RESULTS / "smooth_leaky_cnn"]


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def quickstart():
    return actbench.load(RESULTS / "quickstart")


def test_a_plan_needs_no_folder_and_writes_none(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    found = actbench.plan(small.config, overrides=["activations=relu,tanh"])
    assert list(found.arms.activation) == ["relu", "tanh"]
    assert 0 < found.estimate["least_seconds"] <= found.estimate["most_seconds"]
    assert found.runs["reused"] == 0
    assert "Estimated time" in repr(found)
    assert {path for path in tmp_path.rglob("*") if "__pycache__" not in path.parts} == before
    with pytest.raises(AttributeError, match=r"no 'arm'\. It has: arms"):
        _ = found.arm
    with pytest.raises(actbench.InputError, match="unknown format"):
        found.report("latex")


def test_a_function_of_the_notebook_is_checked_and_a_fault_raises_nothing():
    @actbench.activation
    def root_of_the_notebook(z):
        return jnp.where(z > 0, jnp.sqrt(z), 0.0)

    found = actbench.check("root_of_the_notebook")
    assert not found.passed
    assert "fault" in set(found.findings.level)
    with pytest.raises(actbench.InputError, match="Register a function first"):
        actbench.check(jnp.tanh)


def test_pooling_gives_the_numbers_of_the_command():
    found, expected = actbench.pool(POOLED), json.loads(printed("pool", *POOLED, "--format", "json"))
    assert list(found.standings["rank"]) == [row["rank"]["mean"] for row in expected["standings"]]
    assert found.report("latex") == printed("pool", *POOLED, "--format", "latex")


def test_a_figure_displays_and_is_saved(quickstart, tmp_path):
    assert {"paired differences", "learning"} <= set(quickstart.figures)
    figure = quickstart.figure("Differences")
    assert figure == quickstart.figure()
    assert Image.open(io.BytesIO(figure._repr_png_())).width > 500
    assert "grey band is the margin" in figure._repr_html_()
    figure.save(tmp_path / "new" / "a.pdf")
    assert (tmp_path / "new" / "a.pdf").read_bytes().startswith(b"%PDF")


def test_a_wrong_name_of_a_figure_gets_the_right_ones(quickstart):
    with pytest.raises(actbench.InputError, match="Did you mean 'learning'"):
        quickstart.figure("lerning")
    with pytest.raises(actbench.InputError, match=r"It shows: mlp"):
        quickstart.figure("learning", model="cnn")


def test_judged_scores_are_exported_and_their_names_stay_text(tmp_path):
    name = "<b>$mine$</b>"
    scores = {"activation": ["relu", name] * 3, "seed": [0, 0, 1, 1, 2, 2], "score": [1.0, 2.0, 1.1, 2.3, 0.9, 2.1]}
    judged = actbench.judge(pd.DataFrame(scores), name, 0.1, higher_is_better=True)
    assert "<b>" not in judged.figure()._repr_html_()
    with pytest.raises(actbench.InputError, match="say where to write"):
        judged.export()
    judged.export(tmp_path / "paper")
    assert sorted(pd.read_csv(tmp_path / "paper" / "data" / "scores.csv").score) == sorted(scores["score"])

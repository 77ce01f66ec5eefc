"""A folder of each released format opens whole, and its runs are still reused.

`released/N` is the small study as that release wrote it. Never write it again: add a migration instead.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import actbench
from actbench import api
from actbench.records import FORMAT_VERSION
from actbench.report import FORMATS

RELEASED = Path(__file__).parent / "released"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def released(request, tmp_path):
    return shutil.copytree(RELEASED / str(request.param), tmp_path / "released")


def assert_holds(found, stored, path=""):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value, f"{path}/{key}")
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(found, stored, strict=True)):
            assert_holds(*pair, f"{path}/{index}")
    else:
        assert found == (pytest.approx(stored) if isinstance(stored, float) else stored), path


def test_it_reports_the_same_figures(released):
    results = actbench.load(released / "out")
    stored = json.loads((released / "report.json").read_text())
    figures = {key: stored[key] for key in ("runs", "arms", "comparisons", "test_looks")}
    assert not results.study.damaged
    assert_holds(json.loads(results.report("json")), figures)
    assert all("prelu" in results.report(name) for name in FORMATS)


def test_its_config_needs_no_new_run_and_its_models_load(released):
    _, left = api.plan(released / "study.py", released / "out")
    assert (left.runs, left.reused > 0) == (0, True)
    results, data = actbench.load(released / "out"), np.load(released / "data.npz")
    x = (data["x_test"] - data["x_train"].mean(0)) / data["x_train"].std(0)
    run = results.runs.query("stage == 'tuned' and activation == 'prelu'").iloc[0]
    assert np.mean(results.model(run.id)(x).argmax(-1) == data["y_test"]) == pytest.approx(run.test_accuracy)

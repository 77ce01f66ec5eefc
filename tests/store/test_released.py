"""The folders that past releases wrote open whole, and their runs are still reused.

`released/cases.py` lists them, and `released/1` is one more study of format 1. Never write them again: add a migration
instead. These tests use only the public interface and the files on disk, so they hold for any implementation.
"""

import json
import re
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from flax import nnx

import actbench
from tests.store.released.cases import CASES, ROOT

pytestmark = pytest.mark.usefixtures("quick_compilation")

FORMATS = ("text", "md", "html", "json", "csv", "latex")
DROPPED = ("outcome", "earned", "format")
ADVICE = ("warnings", "next")
"""What today's rules advise may differ from what a release did."""
SENTENCES = ("reason", "reasons", "sentence", "scope", "changes")
OF_TIME = r"second|^time|_time|matrix_rate"
QUICK = ("de810d1/finished", "de810d1/solo")
"""The cases whose tests that compile are in the quick tier too."""

STUDIES = [case for case in CASES.values() if not case.is_search]
FINISHED = [case for case in STUDIES if not case.killed_at]
STOPPED = [case for case in STUDIES if case.killed_at]
SEARCHES = [case for case in CASES.values() if case.is_search]


def each(cases, compiles=False):
    marks = {case: [pytest.mark.slow] if compiles and str(case) not in QUICK else [] for case in cases}
    return pytest.mark.parametrize("case", [pytest.param(case, id=str(case), marks=marks[case]) for case in cases])


def sound(cases):
    return [case for case in cases if not case.fault]


@pytest.fixture
def out(case, tmp_path, monkeypatch):
    """A copy of the case's folder. It has no `origin.json`, so its data and plugins are found in the current folder."""
    monkeypatch.chdir(tmp_path)
    return case.copy_to(tmp_path)


def contents(folder, *patterns):
    """Each file's bytes and time of writing. A run that is trained again would give the same bytes."""
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def run(case, out, *overrides, test=False):
    """Run the case's config. Returns the JSON report, and the numbers of steps that were announced as done."""
    progress = Mock()
    results = actbench.run(
        out.parent / "study.py", out, test, overrides=[*case.overrides, *overrides], progress=progress
    )
    steps = [call.args[1] for call in progress.advance.call_args_list]
    return json.loads(results.report("json")), [count for count in steps if count]


def assert_holds(found, stored, path=""):
    """Later releases may add fields, and word their sentences otherwise."""
    if path.rpartition("/")[2] in SENTENCES:
        assert bool(found) == bool(stored), path
    elif path.endswith("/finding") and stored == "less stable":
        assert found != "wins", path  # A release counted divergences, and today they are tested.
    elif isinstance(stored, dict):
        for key in stored.keys() - {*DROPPED, *ADVICE}:
            assert key in found, f"{path}/{key}"
            assert_holds(found[key], stored[key], f"{path}/{key}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), path
        for index, pair in enumerate(zip(found, stored, strict=True)):
            assert_holds(*pair, f"{path}/{index}")
    else:
        assert found == (pytest.approx(stored) if isinstance(stored, float) else stored), path


def was_timed_on_a_busy_machine(out):
    """The times of such a profile are not used today, and `run` measures them again."""
    costs = json.loads(file.read_text())["costs"].values() if (file := out / "profile.json").exists() else ()
    quartiles = (np.percentile(cost["rounds"], [25, 75]) for cost in costs if cost.get("rounds"))
    return any(high > 2 * low for low, high in quartiles)


def without_times(stored):
    if isinstance(stored, dict):
        return {key: without_times(value) for key, value in stored.items() if not re.search(OF_TIME, key)}
    return list(map(without_times, stored)) if isinstance(stored, list) else stored


def expected(case, out):
    return without_times(case.report()) if was_timed_on_a_busy_machine(out) else case.report()


@each(FINISHED)
def test_a_finished_study_opens_with_its_runs_scores_and_looks(case, out):
    found, stored = json.loads(actbench.load(out).report("json")), expected(case, out)
    assert {run["id"] for run in found["runs"]} == {folder.name for folder in (out / "runs").iterdir()}
    assert (found["complete"], found["test_looks"]) == (True, int(case.tested))
    # Runs that a corrected fault made wrong keep their scores, but need not keep their findings.
    assert_holds(found, {key: stored[key] for key in ("runs", "arms")} if case.fault or case.suspected else stored)


@each(STOPPED)
def test_a_stopped_study_opens_with_the_runs_that_had_finished(case, out):
    found = json.loads(actbench.load(out).report("json"))
    done = {run["id"]: run["val"] for run in found["runs"] if run["status"] == "done"}
    recorded = {file.parent.name for file in out.glob("runs/*/record.json")}
    assert (found["complete"], found["test_looks"]) == (False, 0)
    assert done == {run["id"]: run["val"] for run in case.report()["runs"] if run["id"] in recorded}


@each(STUDIES)
def test_reporting_writes_nothing(case, out):
    before = set(out.rglob("*")), contents(out, "**/*")
    results = actbench.load(out)
    # An HTML report draws figures, which is slow, so only some cases have one.
    for name in FORMATS if str(case) in (*QUICK, "de810d1/ladder", "2af94a9/finished") else ("text", "json"):
        assert results.report(name)
    assert (set(out.rglob("*")), contents(out, "**/*")) == before


@each(FINISHED, compiles=True)
def test_the_models_have_the_stored_weights(case, out):
    results, files = actbench.load(out), sorted(out.glob("runs/*/weights.npz"))
    reported = results.runs.query("stage in ('swap', 'tuned') and status == 'done'")
    assert {file.parent.name for file in files} == set(reported.id)
    for file in {file.parent.name.partition("-")[0]: file for file in files}.values():
        state = nnx.to_flat_state(nnx.state(results.model(file.parent.name), nnx.Any(nnx.Param, nnx.BatchStat)))
        with np.load(file) as stored:
            assert state
            for path, variable in state:
                np.testing.assert_array_equal(variable[...], stored["/".join(map(str, path))])


@each([case for case in sound(FINISHED) if case.tested], compiles=True)
def test_the_weights_give_the_stored_test_scores(case, out):
    results = actbench.load(out)
    runs = [run for run in case.report()["runs"] if run["test"] and run["seed"] == 5 and run["status"] == "done"]
    assert runs
    for stored in runs:
        logits, labels = results.predictions(stored["id"], "test")
        losses = np.logaddexp.reduce(logits, axis=-1) - logits[np.arange(len(labels)), labels]
        assert losses.mean() == pytest.approx(stored["test"]["loss"], rel=1e-3)


@each(sound(FINISHED), compiles=True)
def test_a_finished_study_trains_nothing_again_and_takes_no_new_look(case, out):
    kept = (
        "runs/*/*",
        "looks.jsonl",
        "questions/*",
        "paces.json",
        *["profile.json"] * (not was_timed_on_a_busy_machine(out)),
    )
    before, stored = contents(out, *kept), expected(case, out)
    found, steps = run(case, out, test=case.tested)
    assert steps == []
    assert_holds(found, stored)
    assert contents(out, *kept).items() >= before.items()
    assert contents(out, "runs/*/*", "looks.jsonl").keys() <= before.keys()


@each(sound(STOPPED), compiles=True)
def test_a_stopped_study_continues_from_its_checkpoint(case, out):
    saved = max(int(folder.name) for folder in out.glob("checkpoints/*/*") if folder.name.isdecimal())
    found, steps = run(case, out, "probes.enabled=false", f"execution.cpu_optimizations={not case.per_leaf}")
    runs = found["runs"]
    # Progress is announced after each chunk of ten steps. The first announcement includes the steps that were saved.
    assert 0 < saved < 40
    assert np.cumsum(steps).tolist() == [step * len(runs) for step in range(saved + 10, 41, 10)]
    assert not (out / "damaged-checkpoints").exists()
    for continued, stored in zip(runs, case.report()["runs"], strict=True):
        assert (continued["id"], continued["status"]) == (stored["id"], "done")
        for key in ("selected_step", "spikes", "val", "initial_loss", "final_loss", "max_grad_norm"):
            assert continued[key] == pytest.approx(stored[key], rel=1e-3), key


@each(SEARCHES, compiles=True)
def test_a_search_keeps_its_runs_and_reaches_the_same_finalists(case, out):
    command = [sys.executable, "-m", "actbench", "search", "study.py", "--out", out, "--json"]
    before, stored = contents(out, "**/record.json"), case.report()
    found = json.loads(subprocess.check_output([*command, *(f"--set={each}" for each in case.overrides)]))
    after = contents(out, "**/record.json")
    assert stored["finalists"]
    assert_holds(found["finalists"], stored["finalists"])
    assert after.items() >= before.items()
    assert (len(after), len(after) > len(before)) == (stored["cost"]["runs"], bool(case.killed_at))
    assert {file.parent.name for file in after} == {
        file.parent.name for file in (ROOT / case.release / "search").glob("**/record.json")
    }


def test_the_first_study_keeps_its_figures_runs_and_weights(tmp_path):
    root = shutil.copytree(ROOT / "1", tmp_path / "1")
    stored, results = json.loads((root / "report.json").read_text()), actbench.load(root / "out")
    figures = {key: stored[key] for key in ("runs", "arms", "comparisons", "test_looks")}
    assert_holds(json.loads(results.report("json")), figures)
    assert all("prelu" in results.report(name) for name in FORMATS)

    data = np.load(root / "data.npz")
    x = (data["x_test"] - data["x_train"].mean(0)) / data["x_train"].std(0)
    run = results.runs.query("stage == 'tuned' and activation == 'prelu'").iloc[0]
    assert np.mean(results.model(run.id)(x).argmax(-1) == data["y_test"]) == pytest.approx(run.test_accuracy)

    before = contents(root / "out", "runs/*/*")
    actbench.run(root / "study.py", root / "out")
    assert contents(root / "out", "runs/*/*") == before

"""A folder of each released format opens whole, and its runs are still reused.

`released/1` is a small study of format 1. `released/2af94a9` holds what `released/make.py` wrote under that release: a
finished study, and studies that were killed after step 20 of 40. Never write them again: add a migration instead.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import actbench
from actbench import api
from actbench.report import FORMATS
from actbench.study.progress import Progress
from actbench.training import format1

RELEASED = Path(__file__).parent / "released"


CASES = json.loads((RELEASED / "2af94a9" / "cases.json").read_text())
STOPPED = [case for case in CASES if case != "finished"]


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED / "1", tmp_path / "released")


@pytest.fixture
def cases(tmp_path):
    return shutil.copytree(RELEASED / "2af94a9", tmp_path / "cases")


class Steps(Progress):
    def __init__(self):
        self.advances = []

    def advance(self, runs, steps):
        self.advances += [steps] * bool(steps)


def assert_holds(found, stored, path=""):
    """Later releases may add fields, and word their sentences otherwise."""
    if path.endswith(("/reasons", "/sentence", "/warnings")):
        assert (type(found), bool(found)) == (type(stored), bool(stored)), path
    elif isinstance(stored, dict):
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


def test_a_finished_study_keeps_its_runs_and_its_one_look(cases):
    out, steps = cases / "finished", Steps()
    before = {file: file.read_bytes() for file in (*out.glob("runs/*/*"), out / "looks.jsonl", out / "profile.json")}
    stored = json.loads((cases / "finished.json").read_text())
    assert_holds(json.loads(actbench.load(out).report("json")), stored)
    results = actbench.run(cases / "study.py", out, True, overrides=CASES["finished"], progress=steps)
    assert_holds(json.loads(results.report("json")), stored)
    assert (stored["test_looks"], steps.advances) == (1, [])
    assert {file: file.read_bytes() for file in (*out.glob("runs/*/*"), *before)} == before
    for run in results.runs.query("stage == 'tuned' and seed == 5").itertuples():
        outputs, targets = results.predictions(run.id, "test")
        assert np.mean(outputs.argmax(-1) == targets) == pytest.approx(run.test_accuracy)


def assert_continues(cases, case, *overrides):
    """It takes only the last two chunks of ten steps, and ends where the release's uninterrupted run did."""
    steps = Steps()
    overrides = [*CASES[case], "probes.enabled=false", *overrides]
    results = actbench.run(cases / "study.py", cases / case, overrides=overrides, progress=steps)
    runs, stored = json.loads(results.report("json"))["runs"], json.loads((cases / f"{case}.json").read_text())["runs"]
    assert steps.advances == [30 * len(runs), 10 * len(runs)]
    for found, expected in zip(runs, stored, strict=True):
        assert (found["id"], found["status"]) == (expected["id"], "done")
        for key in ("selected_step", "spikes", "val", "initial_loss", "final_loss", "max_grad_norm"):
            assert found[key] == pytest.approx(expected[key], rel=1e-3), key


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("case", STOPPED)
@pytest.mark.slow
def test_a_stopped_study_continues_from_its_checkpoint(cases, case):
    assert_continues(cases, case)


@pytest.mark.usefixtures("quick_compilation")
def test_so_does_one_of_the_layout_with_an_array_per_leaf(cases, tmp_path, monkeypatch):
    def noting(*arguments):
        arrays.extend(original(*arguments))
        return [array.copy() for array in arrays]

    original, arrays, again = format1._arrays, [], shutil.copytree(cases, tmp_path / "again")
    with monkeypatch.context() as patch:
        patch.setattr(format1, "_arrays", noting)
        assert_continues(cases, "solo")
    (pack,) = (again / "solo" / "checkpoints").iterdir()
    shutil.rmtree(pack)
    with ocp.CheckpointManager(pack) as manager:
        manager.save(20, args=ocp.args.StandardSave({str(number): array for number, array in enumerate(arrays)}))
    assert_continues(again, "solo", "execution.cpu_optimizations=false")

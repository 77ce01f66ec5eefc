"""What becomes of a released folder that holds wrong runs, that is killed while it migrates, or that is too new."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

import actbench
from actbench import api
from actbench.config import load_config
from actbench.report.publishing import publish
from actbench.store import folder as folder_module
from actbench.study.plan import make_plan
from tests.store.released.cases import CASES

pytestmark = pytest.mark.usefixtures("quick_compilation")

CAUSES = {
    "batch statistics": "running statistics",
    "coordinates": "bfloat16",
    "weight decay": "weight decay",
    "misread data": "misread",
    "fused matrix": "fused matrix",
    "experts": "mixture of experts",
    "FLOPs": "out of the FLOPs",
}
FINISHED = [name for name, case in CASES.items() if case.fault and not case.killed_at]
RETRAINED = [name for name, case in CASES.items() if case.fault and case.name not in ("refused_data", "ragged_flops")]


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def report(folder):
    return json.loads(actbench.load(folder).report("json"))


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The fixtures have no origin.json, so their data and plugins are looked for in the current folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", FINISHED)
def test_wrong_runs_open_whole_and_give_no_finding(here, name):
    case = CASES[name]
    out = case.copy_to(here)
    before, stored, found = files(out), case.report(), report(out)
    assert stored["decisions"]
    assert not found["decisions"]
    assert [(run["id"], run["val"], run["test"]) for run in found["runs"]] == [
        (run["id"], run["val"], run["test"]) for run in stored["runs"]
    ]
    assert found["test_looks"] == 1
    results = actbench.load(out)
    assert CAUSES[case.fault] in " ".join(results.report("md").split())
    arm = results.study.manifest.arms[0]
    assert np.isfinite(results.model(arm.swap.run_id(5))(np.ones((2, *arm.in_shape), np.float32))).all()
    assert files(out) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "de810d1/batch_norm_kept")) for name in RETRAINED]
)
def test_run_trains_wrong_runs_again_and_keeps_the_old_ones(here, name):
    case = CASES[name]
    out, overrides = case.copy_to(here), (*case.overrides, "probes.enabled=false")
    old = {file: content for file, content in files(out).items() if file.parts[len(out.parts)] == "runs"}
    again = actbench.run("study.py", out, overrides=overrides)
    fresh = actbench.run(out, here / "fresh")  # This takes the folder's own defaults.
    assert not set(again.runs.id) & {run["id"] for run in case.report()["runs"]}
    assert list(again.runs.val_loss) == list(fresh.runs.val_loss)
    assert len(report(out)["decisions"]) == len(report(here / "fresh")["decisions"])
    assert not any(arm.fault for arm in again.study.manifest.arms)
    assert all(file.read_bytes() == content for file, content in old.items())
    for lost in ("nothing", "specs.json"):
        (out / lost).unlink(missing_ok=True)
        assert api.plan("study.py", out, overrides)[1].runs == 0


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("de810d1" in name)) for name in CASES if CASES[name].suspected],
)
def test_runs_that_may_be_wrong_get_their_findings_back_once_planning_has_cleared_them(here, name):
    case = CASES[name]
    out = case.copy_to(here)
    assert (report(out)["decisions"], "may have" in " ".join(report(out)["warnings"])) == ([], True)
    assert api.plan("study.py", out, case.overrides)[1].runs == 0
    actbench.run(out, out)
    assert len(report(out)["decisions"]) == len(case.report()["decisions"]) == 1


@pytest.mark.slow
def test_miscounted_flops_retrain_only_the_arm_whose_steps_they_set(here):
    case = CASES["de810d1/ragged_flops"]
    out = case.copy_to(here)
    before = actbench.load(out).study.manifest.arms
    relu, swiglu = actbench.run("study.py", out, overrides=case.overrides).study.manifest.arms
    first, experts, head = 2 * 6 * 6, 3 * 6 * 16, 3 * 16 * 3  # Multiply-adds per example, with their gradients.
    assert swiglu.steps == round(40 * (first + experts + head) / (2 * first + experts + head)) != before[1].steps
    assert (relu.swap.key == before[0].swap.key, swiglu.swap.key == before[1].swap.key) == (True, False)
    assert len(report(out)["decisions"]) == 1


@pytest.mark.slow
def test_released_runs_of_a_callback_are_not_reused_once_its_file_has_changed(here):
    case = CASES["de810d1/callback"]
    out = case.copy_to(here)
    np.savez(here / "cap.npz", cap=0.25)
    assert {run.arm.name for run in api.plan("study.py", out, case.overrides)[1].due} == {"capped"}


def test_no_shipped_result_and_no_sound_folder_is_marked(here):
    folders = [file.parent for file in (Path(__file__).parents[2] / "results").glob("*/study.json")]
    sound = [case for case in CASES.values() if not (case.fault or case.suspected or case.is_search)]
    assert folders
    for folder in (*folders, *(case.copy_to(here) for case in sound if case.release == "de810d1")):
        assert [arm.fault for arm in folder_module.StudyFolder(folder).read().manifest.arms if arm.fault] == [], folder


def test_data_that_is_refused_today_trains_nothing(here):
    case = CASES["2af94a9/refused_data"]
    out = case.copy_to(here)
    before = files(out)
    with pytest.raises(actbench.InputError, match=r"1e\+38"):
        actbench.run("study.py", out, overrides=case.overrides)
    assert files(out) == before


def test_wrong_runs_get_no_look_and_stay_marked_in_a_published_copy(here):
    out = CASES["2af94a9/batch_norm_finished"].copy_to(here)
    with pytest.raises(actbench.InputError, match=r"running statistics.*Run its config again"):
        api.look(out)
    publish(out, here / "copy")
    assert (report(here / "copy")["decisions"], len(report(here / "copy")["runs"])) == ([], 4)


def test_data_that_cannot_be_checked_is_said_to_be_unchecked(here):
    case = CASES["2af94a9/own_model"]
    out = case.copy_to(here)
    assert not any("checked" in warning for warning in report(out)["warnings"])
    (here / "data.npz").unlink()
    assert any("data.npz is not here to be checked" in warning for warning in report(out)["warnings"])


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2af94a9/finished", "2af94a9/batch_norm_finished", "de810d1/batch_norm"])
def test_a_kill_after_any_write_of_a_migration_leaves_a_folder_that_opens(here, monkeypatch, name):
    case = CASES[name]
    write, formats = folder_module.write_bytes, []
    for writes in range(5):
        (root := here / str(writes)).mkdir()
        folder = folder_module.StudyFolder(case.copy_to(root))
        monkeypatch.chdir(root)
        before, left = report(folder.path), iter(range(writes))
        plan = make_plan(load_config("study.py", case.overrides), folder)

        def dying(path, content, left=left):
            if next(left, None) is None:
                raise Killed
            write(path, content)

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(folder_module, "write_bytes", dying)
            folder.write_plan(plan.manifest, plan.specs, plan.config)
        formats.append(json.loads((folder.path / "study.json").read_text())["format"])
        after = report(folder.path)
        assert after["test_looks"] == 1
        if case.fault and formats[-1] == 3:
            assert {run["status"] for run in after["runs"]} == {"pending"}
        else:
            assert (after["runs"], after["comparisons"]) == (before["runs"], before["comparisons"])
        assert make_plan(load_config("study.py", case.overrides), folder).manifest.arms == plan.manifest.arms
    assert formats[0] < formats[-1] == 3


def test_a_later_format_is_refused_untouched(here):
    case = CASES["de810d1/batch_norm"]
    out = case.copy_to(here)
    (out / "study.json").write_text(json.dumps(json.loads((out / "study.json").read_text()) | {"format": 4}))
    (out / "defaults.json").write_text("of another kind")
    before = files(out)
    for command in (
        actbench.load,
        api.look,
        api.profile,
        lambda out: actbench.run("study.py", out),
        lambda out: actbench.run(out, out),
    ):
        with pytest.raises(actbench.InputError, match=r"format 4.*Upgrade actbench"):
            command(out)
    assert files(out) == before

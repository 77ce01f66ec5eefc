"""No checkpoint is deleted or passed over on a guess."""

import errno
import json
import os
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import actbench
from actbench.errors import RunsCrashed
from actbench.executors import local as executor
from actbench.store import StudyFolder
from actbench.study.progress import Progress
from actbench.training import checkpoints
from actbench.training.checkpoints import CannotRestore, Checkpoints
from actbench.training.loop import Pack
from actbench.training.program import Program
from tests.small import ONE_ARM, SmallStudy, results_of
from tests.training.stopping import trained
from tests.training.test_checkpoints import pack_of, save, start_of

pytestmark = pytest.mark.usefixtures("quick_compilation")
RELEASED = Path(__file__).parents[1] / "store" / "released" / "2af94a9"
NAMES = [
    "lr[0.1]",
    "*",
    "a**b",
    "why?",
    "{a,b}",
    "100%s%20",
    "two words",
    "żółć 学习率",
    "a#b:c\\d",
    "a.__lock",
    "\udcff",
]
PASSING_ERRORS = [
    MemoryError(),
    OSError(errno.EIO, "Input/output error"),
    FileNotFoundError("a mount has gone"),
    ValueError("DATA_LOSS: only a claim"),
    ValueError("RESOURCE_EXHAUSTED: Too many open files"),
]


class Steps(Progress):
    def __init__(self):
        self.advances = []

    def advance(self, runs, steps):
        self.advances += [steps] * bool(steps)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A snapshot and its network. Its second layer is too large for TensorStore to keep inside its index."""
    return start_of(pack_of(SmallStudy(tmp_path_factory.mktemp("study"))))


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def stop_at_30(small, overrides, seeds, stack=None):
    plan, folder = small.plan(*overrides), StudyFolder(small.out)
    (arm,) = plan.arms
    (workload, *_), jobs = zip(*(arm.job(arm.record.swap, seed) for seed in seeds), strict=True)
    folder.write_manifest(plan.manifest, plan.root)
    place = folder.checkpoints_of([job.id for job in jobs], stack)
    trained(Pack(Program(workload, stack), jobs), place, stop_at=30)
    return place


def steps_of_run(small, overrides):
    steps = Steps()
    actbench.run(small.config, small.out, overrides=overrides, progress=steps)
    return steps.advances


@pytest.mark.parametrize("has_checksums", [True, False])
def test_an_error_in_restoring_changes_nothing(start, tmp_path, monkeypatch, has_checksums):
    for step in (10, 20):
        save(tmp_path / "c", step, start[0])
        if not has_checksums:
            (tmp_path / "c" / str(step) / "checksums.json").unlink()
    before = contents(tmp_path)
    for owner, name in ((ocp.Checkpointer, "restore"), (ocp.Checkpointer, "metadata"), (Path, "open")):
        for error in PASSING_ERRORS if owner is not Path else [PermissionError(), *PASSING_ERRORS[:2]]:
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, raising(error))
                with pytest.raises(CannotRestore, match=f"step 20 is kept.*{type(error).__name__}"):
                    Checkpoints(tmp_path / "c").restore(*start)
    assert contents(tmp_path) == before
    assert Checkpoints(tmp_path / "c").restore(*start)[0] == 20


@pytest.mark.parametrize(
    ("stack", "owner", "name"),
    [(None, ocp.Checkpointer, "restore"), (2, ocp.Checkpointer, "restore"), (2, executor, "train")],
)
@pytest.mark.slow
def test_runs_that_lack_memory_to_continue_crash_and_then_continue(small, monkeypatch, stack, owner, name):
    seeds = (5, 6)[: stack or 1]
    overrides = [*ONE_ARM, f"seeds={','.join(map(str, seeds))}", f"execution.packing={'stacked' if stack else 'solo'}"]
    before = contents(place := stop_at_30(small, overrides, seeds, stack))
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, raising(MemoryError("RESOURCE_EXHAUSTED")))
        with pytest.raises(RunsCrashed, match=r"MemoryError.*the same command tries these again"):
            small.run(*overrides)
    crashed = actbench.load(small.out).study.runs.values()
    assert [(run.status, run.environment.stack_size) for run in crashed] == [("crashed", len(seeds))] * len(seeds)
    assert contents(place) == before
    assert steps_of_run(small, overrides) == [40 * len(seeds)]  # One chunk, which ends at step 40.
    assert results_of(actbench.load(small.out).study) == results_of(small.run(*overrides, out="whole").study)


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_checksums", "harm"),
    [(True, flip), (True, halve), (True, Path.unlink), (False, halve), (False, Path.unlink)],
)
def test_damage_to_any_file_is_harmless_or_sets_the_checkpoint_aside(start, tmp_path, has_checksums, harm):
    snapshot, network = start
    for step in (10, 20):
        save(tmp_path / "whole", step, snapshot)
    if not has_checksums:
        (tmp_path / "whole" / "20" / "checksums.json").unlink()
    continued_from = {}
    for number, name in enumerate(contents(tmp_path / "whole" / "20")):
        if (name.name == "commit_success.txt" and harm is flip) or (name.name, harm) == ("checksums.json", flip):
            continue
        folder, aside = shutil.copytree(tmp_path / "whole", tmp_path / f"c{number}"), tmp_path / f"aside{number}"
        harm(folder / "20" / name)
        harmed = contents(folder / "20")
        continued_from[name.name], restored = Checkpoints(folder, aside).restore(snapshot, network)
        jax.tree.map(np.testing.assert_array_equal, restored.state.params, snapshot.state.params)
        kept = [contents(place) for place in aside.glob("*")]
        assert kept == ([harmed] if continued_from[name.name] == 10 else [])
    assert continued_from["_METADATA"] == 10
    assert sum(step == 10 for step in continued_from.values()) >= 3


def test_a_damaged_checkpoint_outlasts_its_run(small):
    overrides = [*ONE_ARM, "seeds=5"]
    place = stop_at_30(small, overrides, [5])
    halve(place / "30" / "_METADATA")
    damaged = contents(place / "30")
    assert steps_of_run(small, overrides) == [10] * 4
    assert [contents(kept) for kept in (small.out / "damaged-checkpoints").iterdir()] == [damaged]
    assert not (small.out / "checkpoints").exists()


def test_another_config_in_the_folder_leaves_a_stopped_runs_checkpoint(small):
    stop_at_30(small, [*ONE_ARM, "seeds=5"], [5])
    small.run(*ONE_ARM, "seeds=6")
    assert steps_of_run(small, [*ONE_ARM, "seeds=5"]) == [40]
    assert not (small.out / "checkpoints").exists()


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_any_folder_name_works(start, tmp_path, monkeypatch, name):
    try:
        (tmp_path / name / "tmp").mkdir(parents=True)
    except OSError:
        pytest.skip("this file system refuses the name")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name / "tmp"))
    save(tmp_path / name / "c", 10, start[0])
    plain = shutil.copytree(tmp_path / name / "c" / "10", tmp_path / "plain")
    with ocp.StandardCheckpointer() as checkpointer:
        stored = checkpointer.restore(plain)["params"]
    step, restored = Checkpoints(tmp_path / name / "c").restore(*start)
    assert step == 10
    for params in (stored, restored.state.params):
        for found, kept in zip(jax.tree.leaves(params), jax.tree.leaves(start[0].state.params), strict=True):
            np.testing.assert_array_equal(found.ravel(), kept.ravel())


def test_a_study_continues_under_a_name_that_is_a_pattern(tmp_path):
    root = tmp_path / " ".join(NAMES[:8])
    root.mkdir()
    small, overrides = SmallStudy(root), [*ONE_ARM, "seeds=5"]
    stop_at_30(small, overrides, [5])
    (left_over := small.out / ".record.json.0.partial").touch()
    assert steps_of_run(small, overrides) == [40]
    assert not left_over.exists()


def test_what_the_release_saved_under_such_a_name_continues(tmp_path):
    """Orbax found nothing to merge there, so the checkpoint's root has no index."""
    cases, steps = shutil.copytree(RELEASED, tmp_path / "lr[0.1]"), Steps()
    for checkpoint in cases.glob("solo/checkpoints/*/*"):
        (checkpoint / "manifest.ocdbt").unlink()
        shutil.rmtree(checkpoint / "d")
        assert checkpoints.damage(checkpoint) is None
    overrides = [*json.loads((cases / "cases.json").read_text())["solo"], "probes.enabled=false"]
    (run,) = actbench.run(cases / "study.py", cases / "solo", overrides=overrides, progress=steps).study.runs.values()
    (expected,) = json.loads((cases / "solo.json").read_text())["runs"]
    assert (steps.advances, run.final_loss) == ([30, 10], pytest.approx(expected["final_loss"], rel=1e-3))

"""`actbench bench`, on a stand-in for the standard suite that trains in seconds."""

import json
import re
import shlex
import shutil
import threading
from dataclasses import replace

import filelock
import numpy as np
import pytest
from typer.testing import CliRunner

import actbench
from actbench.cli.app import app
from actbench.errors import InputError
from actbench.executors import baselines
from actbench.executors.local import ThisMachine
from actbench.report.suite import SuiteDocument
from actbench.standard import candidates, running
from actbench.standard.candidates import Candidates, public_name
from actbench.standard.tasks import SUITE, Suite, Task
from actbench.store.suite import SuiteFolder
from actbench.study.progress import Progress

FAULTY = """import jax
import actbench

@actbench.activation
def halved(z):
    return z / 2 + jax.lax.stop_gradient(z / 2)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A suite of two small tasks, with a cache of baselines that no other test shares."""
    root, rng = tmp_path_factory.mktemp("bench"), np.random.default_rng(0)
    x = rng.normal(size=(1200, 2)).astype(np.float32)
    np.savez(root / "rings.npz", x=x, y=np.hypot(*x.T))
    task = Task("rings.", str(root / "rings.npz"), "mlp(width=16, depth=1)", 100, 0.04, baselines=("relu",))
    settings = {"decision.metric": "rmse"}
    tasks = {
        "plain": replace(task, settings=settings),
        "gated": replace(task, model="resmlp(width=8, depth=1)", settings=settings, baselines=("relu", "swiglu")),
    }
    design = {"seeds": list(range(100, 106)), "decision.settle_at": [4], "profile.enabled": False}
    design |= {"tune.extend": 2, "tune.max_seeds": 2}
    with pytest.MonkeyPatch.context() as patch:
        for module in (running, candidates):
            patch.setattr(module, "SUITE", Suite(1, tasks, {**SUITE.design, **design}))
        patch.setattr(baselines, "cache_folder", lambda name: root / "cache" / name)
        patch.chdir(root)
        yield root


@pytest.fixture
def trained(monkeypatch):
    """The runs that are really trained."""
    runs, train = [], ThisMachine.train
    monkeypatch.setattr(ThisMachine, "train", lambda self, due: runs.extend(due) or train(self, due))
    return runs


@pytest.fixture(scope="module")
def first(home):
    """The result of the first candidate's command."""
    result = CliRunner().invoke(app, ["bench", "identity", "--tasks", "plain", "--test"], catch_exceptions=False)
    assert result.exit_code == 0
    return result


def cells(results, activation):
    return next(row for row in json.loads(results.report("json"))["table"] if row["activation"] == activation)["cells"]


def scores(results):
    return {run_id: record.val for run_id, record in results.tasks["plain"].study.runs.items()}


@pytest.mark.slow
def test_the_command_ends_with_the_table_and_a_line_cannot_fit_a_ring(home, first):
    assert re.search(r"^ *identity .*\d\.\d", first.stdout, re.M)
    assert "The standard suite of actbench, version 1" in first.stdout
    assert "without gated" in " ".join(first.stdout.split())
    _, *suggested = shlex.split(first.stderr.rpartition("run: ")[2])
    assert r"\label{tab:actbench-main}" in CliRunner().invoke(app, suggested).stdout
    assert cells(actbench.load(home / "runs" / "bench-identity"), "identity")["plain"]["finding"] == "loses"


@pytest.mark.slow
def test_a_later_candidate_trains_no_baseline_again_and_owes_nothing_to_earlier_ones(home, first, trained):
    before = scores(actbench.load(home / "runs" / "bench-identity"))
    later = actbench.bench("tanh", home / "later", tasks="plain")
    assert {run.arm.activation for run in trained if run.id in before} == set()
    assert before.keys() & scores(later).keys()
    tuned = later.runs.query("stage == 'tune'").groupby("activation")
    ours, theirs = ({*zip(rows.learning_rate, rows.seed, strict=True)} for _, rows in tuned)
    assert ours == theirs

    shutil.move(home / "cache", home / "aside")
    try:
        alone = actbench.bench("tanh", home / "alone", tasks="plain")
    finally:
        shutil.rmtree(home / "cache")
        shutil.move(home / "aside", home / "cache")
    assert {run.arm.activation for run in trained if run.id in before} == {"relu"}
    assert scores(alone) == scores(later)


@pytest.mark.slow
def test_a_renamed_baseline_neither_wins_nor_loses_and_other_folders_looks_are_counted(home, first):
    actbench.bench("identity", home / "one", test=True, tasks=["plain"])
    results = actbench.bench('relu(name="mine")', home / "two", test=True, tasks=["plain"])
    copy, original = (cells(results, name)["plain"] for name in ("mine", "relu"))
    assert copy["finding"] not in ("wins", "loses")
    assert copy["mean"] == pytest.approx(original["mean"], rel=0.01)
    report = json.loads(results.report("json"))["tasks"]["plain"]
    assert (report["test_looks"], [look["folder"] for look in report["looks_elsewhere"]]) == (1, ["one/plain"])
    assert "up to 2 looks" in results.report("latex")
    assert "This user has asked" in results.tasks["plain"].report("md")
    assert "This user has asked" not in results.report("md")


@pytest.mark.slow
def test_damaged_baselines_are_trained_again_and_a_cache_that_cannot_be_written_costs_only_time(
    home, first, trained, monkeypatch
):
    expected = scores(actbench.bench("identity", home / "sound", tasks="plain"))
    assert not any(run.arm.baseline for run in trained)
    for file in (home / "cache").rglob("weights.npz"):
        file.write_bytes(file.read_bytes()[:100])
    assert scores(actbench.bench("identity", home / "damaged", tasks="plain")) == expected
    assert {run.stage for run in trained if run.arm.baseline} <= {"swap", "tuned"} != set()
    monkeypatch.setattr(baselines, "cache_folder", lambda name: home / "rings.npz" / name)
    assert scores(actbench.bench("identity", home / "uncached", tasks="plain")) == expected


@pytest.mark.slow
def test_a_command_waits_for_the_baselines_that_another_is_training(home, first, trained, monkeypatch):
    """The other command holds the lock, and has put its runs into the cache by the time that it lets go."""
    (runs,) = (home / "cache").glob("baselines/*/*/runs")
    lock, is_waiting = filelock.FileLock(runs.with_name(".lock"), thread_local=False), threading.Event()
    lock.acquire()
    runs.rename(runs.with_name("unfinished"))

    def finish():
        is_waiting.wait(120)
        runs.with_name("unfinished").rename(runs)
        lock.release()

    turn = baselines.WithSharedBaselines._turn
    monkeypatch.setattr(baselines.WithSharedBaselines, "_turn", lambda self: is_waiting.set() or turn(self))
    (other := threading.Thread(target=finish)).start()
    actbench.bench("identity", home / "second", tasks="plain")
    other.join()
    assert {run.arm.activation for run in trained} == {"identity"}


@pytest.mark.slow
def test_a_task_that_an_activation_cannot_enter_is_an_empty_cell_with_its_reason(home, first, quick_compilation):
    spelling = "sites(hidden=relu, norm=dyt)"
    results = actbench.bench(spelling, home / "partly")
    plain, gated = cells(results, spelling).values()
    assert (plain["mean"], gated["reason"]) == (None, None)
    assert gated["mean"] > 0
    assert "norm" in plain["reason"]
    assert "gated model" in cells(results, "swiglu")["plain"]["reason"]
    with pytest.raises(InputError, match=r"(?s)can enter none of the tasks.*plain: .*norm"):
        actbench.bench(spelling, home / "none", tasks="plain")
    assert not (home / "none").exists()


@pytest.mark.slow
def test_an_activation_looks_the_same_in_every_task(home, first):
    suite = SuiteDocument(SuiteFolder(actbench.bench("identity", home / "both").path).read())
    charts = [chart for figures in suite.figures.values() for figure in figures for chart in figure.charts]
    drawn = [series for chart in charts if chart.name == "training" for series in chart.series]
    assert [series.label for series in drawn].count("identity") == 2
    looks = {(series.label, series.style.colour) for series in drawn}
    assert len(looks) == len({colour for _, colour in looks}) == len({label for label, _ in looks}) == 3


@pytest.mark.slow
def test_other_commands_share_the_baselines_too_and_a_changed_suite_is_not_the_standard_one(home, first, trained):
    actbench.bench("identity", home / "continued", tasks="plain")
    shutil.rmtree(home / "continued" / "plain" / "runs")
    assert SUITE.title in actbench.run(home / "continued", home / "continued").report()
    assert {run.arm.activation for run in trained} == {"identity"}
    changed = actbench.run(home / "continued", home / "continued", overrides=["decision.margin=0.5"])
    assert SUITE.title not in changed.report()


def test_a_function_that_fails_its_check_stops_everything(home, trained):
    (home / "faulty.py").write_text(FAULTY)
    with pytest.raises(InputError, match=r"(?s)halved fails `actbench check`, so nothing was trained.*derivative"):
        actbench.bench(["relu", "halved"], home / "faulty", plugins="faulty.py")
    assert not trained
    assert not (home / "faulty").exists()


def test_a_plugin_cannot_replace_a_baseline(home):
    (home / "hiding.py").write_text(FAULTY.replace("halved", "relu"))
    with pytest.raises(InputError, match="your code defines relu, which would replace a part of the standard suite"):
        actbench.bench("tanh", plugins=[home / "hiding.py"])
    Candidates.checked(["relu"], [], Progress())  # This unregisters the plugin.


@pytest.mark.parametrize(
    ("activations", "options", "message"),
    [
        ("gleu", {}, "unknown activation 'gleu'"),
        ([], {}, "give an activation as a config spells it"),
        (np.tanh, {}, "Register a function first"),
        ("tanh", {"tasks": "plain,gatd"}, "unknown task 'gatd'. Did you mean 'gated'"),
        ("tanh", {"tasks": ""}, "no task is named. Choose from: plain, gated"),
        ("tanh", {"out": "."}, "is not empty and is not a suite's folder"),
    ],
)
def test_bad_input_is_refused(home, activations, options, message):
    with pytest.raises(InputError, match=message):
        actbench.bench(activations, **options)


def test_other_candidates_get_another_folder(home):
    checked = Candidates.checked(["relu"], [], Progress())
    spellings = [("mish",), ("mish", "elu"), ("elu",), ("elu(alpha=2)",), ('formula("z + 1")',), ('formula("z - 1")',)]
    folders = [replace(checked, spellings=each).folder.as_posix() for each in spellings]
    assert folders[:3] == ["runs/bench-mish", "runs/bench-mish-elu", "runs/bench-elu"]
    assert len(set(folders)) == len(folders)


def test_a_public_name_has_no_path():
    assert public_name('torch("/home/me/mine.py:QELU")') == "QELU"
    assert public_name('gated(torch("a/mine.py:QELU", alpha=0.5))') == "gated(QELU(alpha=0.5))"
    assert public_name('formula("z / 2")') == 'formula("z / 2")'

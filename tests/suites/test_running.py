"""A suite's passes: training, failures, looks, a changed list of tasks, and memory."""

import gc
import shutil
import statistics
import weakref

import pytest

import actbench
from actbench import InputError, api, suites
from actbench.errors import LookRefused
from actbench.executors import local
from actbench.store import StudyFolder
from actbench.study import plan
from actbench.study.progress import Progress
from tests.small import results_of
from tests.suites.conftest import TASKS

pytestmark = pytest.mark.slow


def in_task(monkeypatch, folder, error):
    """Make the training of one task's runs raise."""
    train = local.train

    def failing(pack, *others):
        if pack.folder.path.name == folder:
            raise error
        return train(pack, *others)

    monkeypatch.setattr(local, "train", failing)


def cells(suite, task):
    return {row["activation"]: row["cells"][task] for row in suite.report()["table"]}


def test_each_task_is_the_study_that_it_would_be_alone_and_the_table_has_its_test_scores(trained, monkeypatch):
    alone = actbench.run(trained.out / "second-task", trained.root / "alone", test=True).study
    monkeypatch.delattr(local, "train")
    results = api.look(trained.out)
    own = results.tasks["Second Task"].study
    assert (results_of(own), own.tests) == (results_of(alone), alone.tests)
    for arm in alone.manifest.arms:
        scores = [test.scores.metrics["accuracy"] for (_, run), test in alone.tests.items() if arm.owns(run)]
        cell = cells(trained, "Second Task")[arm.name]
        assert (cell["mean"], cell["sd"]) == pytest.approx((statistics.mean(scores), statistics.stdev(scores)))
    assert list(trained.report()["tasks"]) == list(TASKS)
    assert set(results.runs.task) == set(TASKS)
    actbench.run(trained.out, trained.out, test=True)
    assert trained.looks() == {"first": 1, "second-task": 1}


def test_a_crash_leaves_empty_cells_with_the_reason_until_the_task_is_run_again(suite, monkeypatch):
    with monkeypatch.context() as patch:
        in_task(patch, "first", RuntimeError(f"no luck in {suite.root}"))
        with pytest.raises(suites.TasksFailed, match="'first': 4 of the runs crashed"):
            suite.run(test=True)
    assert suite.looks() == {"first": 0, "second-task": 1}
    assert all(cell["mean"] is None and "crashed" in cell["reason"] for cell in cells(suite, "first").values())
    assert all(cell["mean"] for cell in cells(suite, "Second Task").values())
    assert "no luck" in (suite.out / "report.md").read_text()
    actbench.load(suite.out).export()
    assert not any(str(suite.root).encode() in file.read_bytes() for file in suite.out.glob("export/**/*.*"))
    with pytest.raises(suites.TasksFailed, match="crashed"):
        api.look(suite.out)
    actbench.run(suite.out / "first", suite.out / "first", test=True)
    assert "no luck" not in (suite.out / "report.md").read_text()
    assert suite.report()["complete"]


def test_an_interruption_spends_no_look_and_leaves_no_task_with_its_old_config(trained, monkeypatch):
    with monkeypatch.context() as patch:
        in_task(patch, "second-task", KeyboardInterrupt())
        trained.write(TASKS | {"third": "c.npz"})
        with pytest.raises(KeyboardInterrupt):
            trained.run("seeds=5,6,7", test=True)
    assert [len(own.study.manifest.settings.seeds) for own in actbench.load(trained.out).tasks.values()] == [3, 3, 3]
    with pytest.raises(InputError, match=r"task 'Second Task': .* is incomplete"):
        api.look(trained.out)
    assert set(trained.looks().values()) == {0}
    assert actbench.load(trained.out).report().endswith(f"Next: actbench run {trained.out}\n")
    actbench.run(trained.out, trained.out)
    assert trained.report()["complete"]


def test_no_test_set_is_opened_while_one_tasks_look_is_refused_or_the_user_declines(trained, monkeypatch):
    def refusing(progress, study):
        if study.folder.endswith("second-task"):
            raise LookRefused("its grid is too low")

    with monkeypatch.context() as patch:
        patch.setattr(suites, "may_look", refusing)
        with pytest.raises(suites.TasksFailed, match="'Second Task': its grid is too low"):
            trained.run(test=True)
    questions = []

    class Declining(Progress):
        def confirm(self, message, question):
            questions.append(message)
            return False

    trained.run("second-task:seeds=5", test=True, progress=Declining())
    (asked,) = questions
    assert "In Second Task" in asked
    assert "one seed gives no interval" in asked
    assert set(trained.looks().values()) == {0}


def test_a_task_whose_data_changes_while_others_train_is_not_looked_at(trained, monkeypatch):
    def changing(progress, study):
        shutil.copy(trained.root / "c.npz", trained.root / "a.npz")

    monkeypatch.setattr(suites, "MOST_KEPT_BYTES", 0)
    monkeypatch.setattr(suites, "may_look", changing)
    with pytest.raises(suites.TasksFailed, match=r"'first': its data, .* changed while the suite ran"):
        trained.run(test=True)
    assert trained.looks() == {"first": 0, "second-task": 1}


def test_a_list_of_tasks_that_changes_after_the_look_keeps_its_data_and_is_exploratory(trained):
    trained.run(test=True)
    before = StudyFolder(trained.out / "second-task").read().runs
    trained.write({"first": "a.npz"})
    trained.run(test=True)
    report = trained.report()
    assert (list(report["tasks"]), report["dropped"], report["exploratory"]) == (["first"], ["Second Task"], ["first"])
    assert "Second Task" in actbench.load(trained.out).report("latex")
    (trained.out / "suite.json").unlink()
    trained.run(test=True)
    assert trained.report()["exploratory"] == ["first"]
    trained.write(TASKS)
    assert trained.run(test=True).tasks["Second Task"].study.runs == before
    assert (trained.report()["dropped"], trained.report()["exploratory"]) == ([], [])
    assert trained.looks() == {"first": 1, "second-task": 1}


@pytest.mark.parametrize(("room", "most_held", "plannings"), [(0, 1, 6), (suites.MOST_KEPT_BYTES, 2, 2)])
def test_large_data_is_held_for_one_task_at_a_time_and_small_data_is_loaded_once(
    suite, monkeypatch, room, most_held, plannings
):
    loaded, held, with_data = [], [], plan.with_data

    def watched(*arguments):
        config, dataset = with_data(*arguments)
        loaded.append(weakref.ref(dataset.training))
        held.append(sum(each() is not None for each in loaded))
        return config, dataset

    monkeypatch.setattr(plan, "with_data", watched)
    monkeypatch.setattr(suites, "MOST_KEPT_BYTES", room)
    suite.run("activations=relu", test=True)
    gc.collect()
    assert (max(held), len(held)) == (most_held, plannings)
    assert set(suite.looks().values()) == {1}

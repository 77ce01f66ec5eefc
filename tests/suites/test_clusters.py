"""The drivers of a suite's tasks side by side, on an engine that stays in this process."""

import _thread
import itertools

import pytest

import actbench
from actbench.executors import cluster
from actbench.executors.sharing import SideBySide
from actbench.executors.worker import Engine, perform
from tests.small import results_of


@pytest.fixture
def queued(monkeypatch):
    """Lists the folders of the jobs that are on the cluster, each time that one is submitted."""
    seen, jobs = [], []

    class Queueing(Engine):
        name = "Queueing"

        def run(self, tasks, tick):
            while tasks:
                jobs.append(task := tasks.popleft())
                seen.append([job.folder for job in jobs])
                self.turns.sleep(0.2)
                jobs.remove(task)
                yield task, perform(task)

    monkeypatch.setattr(cluster, "find_engine", lambda *_: Queueing())
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("overrides", "at_once"), [((), 2), (("cluster.workers=1",), 1)])
def test_tasks_do_not_wait_for_each_other_unless_the_user_limits_the_jobs(
    suite, trained_once, queued, overrides, at_once
):
    results = suite.run("activations=relu", *overrides, test=True, executor="slurm")
    assert max(len(set(folders)) for folders in queued) == at_once
    assert set(suite.looks().values()) == {1}
    for name, local in actbench.load(trained_once.out).tasks.items():
        assert results_of(results.tasks[name].study).items() <= results_of(local.study).items()


def test_jobs_stay_within_the_limit_and_a_timing_has_the_cluster_to_itself():
    turns, running, seen = SideBySide(4), [], []

    def driver(jobs):
        with turns.room_for(jobs):
            running.append(jobs)
            seen.append(list(running))
            turns.sleep(0.1)
            running.remove(jobs)

    turns.run(lambda jobs=jobs: driver(jobs) for jobs in (2, 2, None, 3, 2))
    assert len(seen) == 5
    assert all(jobs == [None] or sum(jobs) <= 4 for jobs in seen)


def test_an_interruption_reaches_every_driver_whether_it_waits_for_jobs_or_for_room():
    turns, stopped, arrived = SideBySide(1), [], itertools.count(1)

    def driver():
        try:
            if next(arrived) == 2:
                turns.sleep(1)  # The main thread may still be starting this one, and would then not wait for it.
                _thread.interrupt_main()
            with turns.room_for(1):
                turns.sleep(600)
        except KeyboardInterrupt:
            stopped.append(True)
            raise

    with pytest.raises(KeyboardInterrupt):
        turns.run([driver, driver])
    assert len(stopped) == 2

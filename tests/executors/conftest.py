import pytest

from actbench.executors import cluster as driver
from actbench.executors.worker import Engine, perform


class Inline(Engine):
    """An engine that performs each task in this process, or passes it to `attempt`."""

    name = "Inline"

    def __init__(self):
        self.attempt, self.tasks = perform, []

    def run(self, tasks, tick):
        while tasks:
            self.tasks.append(task := tasks.popleft())
            yield task, self.attempt(task)


@pytest.fixture
def engine(monkeypatch):
    inline = Inline()
    monkeypatch.setattr(driver, "find_engine", lambda *_: inline)
    return inline

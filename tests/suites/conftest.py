import json
import shutil

import numpy as np
import pytest

import actbench
from actbench.store import StudyFolder
from tests.small import CONFIG, arrays

SUITE = (
    CONFIG.replace("def get_config():", "def task(source):")
    .replace('"data.npz"', "source")
    .replace("[3e-3, 3e-2]", "[]")
    + "\ndef get_config():\n    return {{name: task(source) for name, source in {tasks!r}.items()}}\n"
)
TASKS = {"first": "a.npz", "Second Task": "b.npz"}


class SmallSuite:
    """Tasks of the small study's sizes, so that they share its compiled programs."""

    def __init__(self, root):
        self.root, self.config, self.out = root, root / "suite.py", root / "out"
        self.write(TASKS)
        for shift, name in enumerate("abc"):
            np.savez(
                root / f"{name}.npz", **{k: np.roll(v, shift, -1) if v.ndim > 1 else v for k, v in arrays().items()}
            )

    def write(self, tasks):
        self.config.write_text(SUITE.format(tasks=tasks))

    def run(self, *overrides, test=False, **options):
        return actbench.run(self.config, self.out, test, overrides=overrides, **options)

    def report(self):
        return json.loads(actbench.load(self.out).report("json"))

    def looks(self):
        return {path.parent.name: len(StudyFolder(path.parent).looks()) for path in self.out.glob("*/study.json")}


@pytest.fixture
def suite(tmp_path):
    return SmallSuite(tmp_path)


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    (suite := SmallSuite(tmp_path_factory.mktemp("suite"))).run()
    return suite


@pytest.fixture
def trained(trained_once, suite):
    """A copy of a suite that is trained, and has not been tested."""
    shutil.copytree(trained_once.out, suite.out)
    return suite


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing each task's figures would take most of these tests' time."""
    monkeypatch.setattr("actbench.report.document.Document.figures", {})

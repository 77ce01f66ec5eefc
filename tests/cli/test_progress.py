"""Progress shows, and Ctrl-C is answered, while no training step completes."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import actbench
from actbench import activity
from actbench.cli import progress as display
from actbench.data import Split
from actbench.tasks.heads import Language
from actbench.tasks.scoring import Scorer
from actbench.training import batches
from actbench.training.evaluation import constant_columns
from tests.small import ONE_ARM


def wait_for(capsys, text):
    seen, deadline = "", time.monotonic() + 60
    while text not in seen:
        assert time.monotonic() < deadline, seen
        time.sleep(0.01)
        seen += capsys.readouterr().err


def test_lines_keep_coming_without_any_event(monkeypatch, capsys):
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LINES", 0.01)
    threads = set(threading.enumerate())
    with display.showing_progress() as progress:
        with activity.doing("loading the data"):
            wait_for(capsys, "planning, loading the data")
        progress.expect(2, 60)
        progress.advance(1, 45)
        for batch in activity.counted("evaluating", range(4)):
            if batch == 3:
                wait_for(capsys, "evaluating (75.0%)")
        wait_for(capsys, "1/2 runs, 45/60 steps")
    assert set(threading.enumerate()) <= threads


@pytest.mark.usefixtures("quick_compilation")
def test_every_long_part_of_a_study_of_text_is_named(small, monkeypatch):
    class Noting(dict):
        def __setitem__(self, token, work):
            named.add(work[0])
            super().__setitem__(token, work)

    named = set()
    monkeypatch.setattr(activity, "_current", Noting())
    (small.root / "a.txt").write_text("".join(np.random.default_rng(0).choice(list("abcdef "), 3000)))
    model = "models=transformer(width=8, depth=1, heads=1, context=8)"
    small.run(*ONE_ARM, "data.source=a.txt", model, "train.steps=2", "seeds=5")
    assert named >= {"loading the data", "scoring the constant predictor", "compiling", "shuffling", "evaluating"}
    assert activity.current() == []
    assert [run.status for run in actbench.load(small.out).study.runs.values()] == ["done"]


def test_the_constant_predictor_is_scored_without_a_logit_for_every_position(monkeypatch):
    frequencies = np.random.default_rng(0).dirichlet(np.ones(5000))
    y = np.random.default_rng(1).integers(5000, size=(40, 64), dtype=np.int32)
    monkeypatch.delattr(Scorer, "columns")
    found = constant_columns(Scorer(Language(tuple(frequencies))), Split(y, y))
    np.testing.assert_allclose(found["loss"], -np.log(frequencies)[y].mean(axis=1), rtol=1e-5)
    np.testing.assert_allclose(found["correct"], (y == frequencies.argmax()).mean(axis=1))


@pytest.mark.parametrize("most_bytes", [0, 2**28])
def test_a_long_text_is_shuffled_in_a_narrow_type_to_the_same_order(monkeypatch, most_bytes):
    monkeypatch.setattr(batches, "_MOST_KEPT_BYTES", most_bytes)
    expected = np.concatenate([np.random.default_rng([3, epoch]).permutation(70_000) for epoch in range(3)])
    found = batches.BatchOrder(70_000, 1000, 3, True).indices(60, 100)
    np.testing.assert_array_equal(found.ravel(), expected[60_000:160_000])


def test_a_signal_is_answered_even_if_it_arrives_in_a_finaliser(tmp_path):
    (tmp_path / "study.py").write_text("""import signal, time

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

Garbage()
time.sleep(60)
""")
    line = [sys.executable, "-m", "actbench", "plan", tmp_path / "study.py"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (75, "Interrupted. The same command continues from here.\n")

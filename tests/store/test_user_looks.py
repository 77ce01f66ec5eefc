"""A look at the same test split from another folder is recorded and mentioned, and blocks nothing."""

import os
import sys
from pathlib import Path

import pytest

import actbench
from actbench.store.ledger import state_folder
from actbench.study.progress import Progress
from tests.small import arrays
from tests.store.ledgers import standings

UNTUNED = "tune.learning_rates="


@pytest.fixture(autouse=True)
def no_pages(monkeypatch, quick_compilation):
    monkeypatch.setattr("actbench.report.leave_reports", lambda study, path: None)


def asked_before(small, out, *overrides):
    small.run(UNTUNED, *overrides, test=True, out=out)
    report = small.report(out)
    warnings = [warning for warning in report["warnings"] if "This user has asked" in warning]
    return report, {(look["folder"], look["same_question"]) for look in report["looks_elsewhere"]}, warnings


def test_a_reproduction_and_another_question_are_told_apart(small, monkeypatch):
    assert asked_before(small, "first")[1:] == (set(), [])
    report, looks, (warning,) = asked_before(small, "second", "activations=tanh,relu", "baselines=relu")
    assert (looks, report["test_looks"], standings(report)) == ({("first", True)}, 1, {"confirmatory"})
    assert "the same question of this test split before, in another folder: first" in warning
    assert str(small.root) not in (small.root / "second" / "looks.jsonl").read_text()

    report, looks, (warning,) = asked_before(small, "third", "decision.max_time_ratio=3")
    assert (("first", False) in looks, "other questions" in warning) == (True, True)
    assert standings(report) == {"confirmatory"}
    monkeypatch.setenv("ACTBENCH_STATE", str(small.root / "someone else"))
    assert small.report("third") == report


def test_a_moved_folder_and_another_test_split_are_not_mentioned(small):
    asked_before(small, "first")
    (small.root / "first").rename(small.root / "moved")
    assert asked_before(small, "moved", "decision.margin=0.1")[1] == set()
    small.write_data(y_test=arrays()["y_test"][::-1])
    assert asked_before(small, "other")[1] == set()


def test_a_damaged_or_unwritable_state_folder_stops_nothing(small, monkeypatch):
    class Noting(Progress):
        def warn(self, message):
            messages.append(message)

    asked_before(small, "first")
    (entry,) = Path(os.environ["ACTBENCH_STATE"]).rglob("*.json")
    entry.write_text("{")
    assert asked_before(small, "first", "decision.margin=0.1")[0]["test_looks"] == 2

    messages = []
    monkeypatch.setenv("ACTBENCH_STATE", str(small.config / "below a file"))
    results = actbench.run(small.config, small.out, True, overrides=[UNTUNED], progress=Noting())
    assert set(results.decisions.standing) == {"confirmatory"}
    assert any("ACTBENCH_STATE" in message for message in messages)


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_STATE_HOME is Linux's")
def test_the_default_is_the_users_state_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("ACTBENCH_STATE")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert state_folder() == tmp_path / "actbench"

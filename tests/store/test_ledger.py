"""A ledger that has lost lines shows, and a lost study.json strands nothing."""

import json
import shutil
from pathlib import Path

import pytest

import actbench
from actbench import InputError, api
from actbench.report.commands.summaries import status
from actbench.report.publishing import publish
from actbench.store import StudyFolder
from scripts.support.synthetic import make_study
from tests.report.studies import NEAR, RELU, WINNER
from tests.small import ONE_ARM
from tests.store.ledgers import as_released, conduct, keep_lines, report_of, standings

RELEASED = Path(__file__).parent / "released" / "2af94a9"
FIRST = make_study(RELU, WINNER)
LAX = make_study(RELU, WINNER, decision={"max_time_ratio": 3})
SECOND = {"other runs": make_study(RELU, NEAR), "another margin": make_study(RELU, WINNER, decision={"margin": 0.01})}
LOSSES = {
    "deleted": lambda out: (out / "looks.jsonl").unlink(),
    "emptied": lambda out: keep_lines(out, slice(0)),
    "without its first line": lambda out: keep_lines(out, slice(1, None)),
    "without its last line": lambda out: keep_lines(out, slice(-1)),
    "cut within a line": lambda out: cut(out / "looks.jsonl", -100),
}


def cut(file, end):
    file.write_bytes(file.read_bytes()[:end])


def warns_of_a_gap(report):
    return any("missing from the ledger" in warning for warning in report["warnings"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("also", [None, "questions", "study.json"])
@pytest.mark.parametrize("second", SECOND)
@pytest.mark.parametrize("loss", LOSSES)
def test_lost_looks_show_and_testing_again_does_not_hide_them(out, loss, second, also):
    for study in (FIRST, SECOND[second]):
        conduct(study, out, test=True)
    LOSSES[loss](out)
    if also:
        (shutil.rmtree if also == "questions" else Path.unlink)(out / also)
    report = conduct(SECOND[second], out)
    assert (report["test_looks"], warns_of_a_gap(report)) == (2, True)
    for study in (SECOND[second], FIRST):
        report = conduct(study, out, test=True)
        assert (standings(report), warns_of_a_gap(report)) == ({"exploratory"}, True)


@pytest.mark.parametrize("loss", ["deleted", "emptied", "without its last line"])
def test_the_test_scores_alone_show_that_a_released_ledger_has_lost_looks(out, loss):
    for study in (FIRST, SECOND["other runs"]):
        conduct(study, out, test=True)
    as_released(out)
    LOSSES[loss](out)
    assert warns_of_a_gap(report_of(out))
    assert "Missing from the ledger: 1" in status(StudyFolder(out).read())
    report = conduct(FIRST, out, test=True)
    assert (standings(report), report["test_looks"]) == ({"exploratory"}, 2)
    assert "1 look" not in report["decisions"][0]["scope"]


def test_restoring_the_ledger_closes_the_gap_and_publishing_does_not(out, tmp_path):
    before, content = conduct(FIRST, out, test=True), (out / "looks.jsonl").read_bytes()
    LOSSES["deleted"](out)
    publish(out, tmp_path / "copy")
    assert standings(report_of(tmp_path / "copy")) == standings(conduct(FIRST, out, test=True)) == {"exploratory"}
    (out / "looks.jsonl").write_bytes(content)
    assert report_of(out) == before
    assert standings(before) == {"confirmatory"}


def test_a_released_look_freezes_the_stored_config_and_its_line_is_never_rewritten(out, tmp_path):
    conduct(FIRST, out, test=True)
    as_released(out)
    line = (out / "looks.jsonl").read_bytes()
    for _ in range(2):
        assert conduct(LAX, out)["decisions"][0]["changes"] == ["decision.max_time_ratio changed from 1.25 to 3"]
    publish(out, tmp_path / "copy")
    assert report_of(tmp_path / "copy")["decisions"] == report_of(out)["decisions"]
    (out / "study.json").unlink()
    assert standings(conduct(FIRST, out, test=True)) == {"confirmatory"}
    assert (out / "looks.jsonl").read_bytes() == line
    assert conduct(LAX, out, test=True)["test_looks"] == 2
    assert (out / "looks.jsonl").read_bytes().startswith(line)


@pytest.mark.parametrize("lost", ["study.json", "questions"])
def test_a_released_look_whose_config_is_lost_confirms_nothing(out, lost):
    conduct(FIRST, out, test=True)
    as_released(out)
    if lost == "questions":
        conduct(LAX, out)
    (shutil.rmtree if lost == "questions" else Path.unlink)(out / lost)
    for _ in range(2):
        report = conduct(LAX, out, test=True)
        assert (standings(report), report["test_looks"]) == ({"exploratory"}, 1)
        assert "was lost" in report["decisions"][0]["reasons"][-1]


def test_the_released_folder_names_a_rule_that_changes(tmp_path):
    cases = shutil.copytree(RELEASED, tmp_path / "cases")
    overrides = [*json.loads((cases / "cases.json").read_text())["finished"], "decision.max_time_ratio=3"]
    assert set(actbench.load(cases / "finished").decisions.standing) == {"confirmatory"}
    decisions = actbench.run(cases / "study.py", cases / "finished", overrides=overrides).decisions
    assert set(decisions.changes) == {"decision.max_time_ratio changed from 1.25 to 3"}


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compilation")
def test_running_the_config_rebuilds_study_json_and_keeps_the_runs_and_the_ledger(small):
    def kept():
        return {file: state for file, state in small.snapshot().items() if {"runs", "looks.jsonl"} & set(file.parts)}

    small.run("tune.learning_rates=", test=True)
    file, before = small.out / "study.json", (small.report(), kept())
    half = file.read_bytes()[:1000]
    for content in (None, b"", b'{"format": 2}', half):
        file.unlink() if content is None else file.write_bytes(content)
        for command in (actbench.load, api.look):
            with pytest.raises(InputError, match=r"actbench run CONFIG --out .* keeps the runs and the ledger"):
                command(small.out)
        assert api.plan(small.config, small.out, ONE_ARM)[1].runs == 0
        if content in (None, half):
            small.run("tune.learning_rates=", test=True)
            assert (small.report(), kept()) == before
    assert (small.out / "study.json.damaged").read_bytes() == half
    assert standings(small.report()) == {"confirmatory"}


def test_another_programs_runs_do_not_make_a_study_folder(tmp_path):
    (tmp_path / "runs" / "Jan05_12-00-00").mkdir(parents=True)
    with pytest.raises(InputError, match="not a study folder"):
        StudyFolder(tmp_path).check_usable()

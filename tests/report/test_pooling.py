"""`pool` refuses copies, and says which inputs are exploratory."""

import json
import shutil
from dataclasses import replace

import pytest

from actbench import InputError
from actbench.report.publishing import publish
from actbench.report.several import pool
from scripts.support.synthetic import MODEL, make_study, save
from tests.report.studies import NEAR, RELU, WINNER

STUDY = make_study(RELU, WINNER, tested=True)
LONGER = [replace(fake, scores=(*fake.scores, 0.7)) for fake in (RELU, WINNER, NEAR)]
COPIES = {
    "copied": shutil.copytree,
    "published": publish,
    "untested": lambda source, out: save(make_study(WINNER, RELU), out),
    "with more seeds and arms": lambda source, out: save(make_study(*LONGER, tested=True), out),
    "with other rules": lambda source, out: save(make_study(RELU, WINNER, decision={"metric": "loss"}), out),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_refused(tmp_path, how):
    COPIES[how](save(STUDY, tmp_path / "study"), tmp_path / "copy")
    with pytest.raises(InputError, match=r"copy: .* is a copy of .*study: "):
        pool([tmp_path / "study", tmp_path / "copy"])("text", 80)


def test_the_same_runs_with_other_scores_are_named(tmp_path):
    again = [replace(fake, scores=tuple(score + 0.001 for score in fake.scores)) for fake in (RELU, WINNER)]
    folders = [save(STUDY, tmp_path / "a"), save(make_study(*again, tested=True), tmp_path / "b")]
    assert json.loads(pool(folders)("json", 80))["repeated"] == [f"{folders[1]}: {MODEL}"]
    assert "Not independent" in pool(folders)("md", 80)


def test_exploratory_inputs_are_named(tmp_path):
    fakes = [replace(fake, model="cnn") for fake in (RELU, WINNER)]
    changed = make_study(*fakes, earlier=make_study(*fakes, tested=True), decision={"max_time_ratio": 3})
    folders = [save(STUDY, tmp_path / "a"), save(changed, tmp_path / "b")]
    found = json.loads(pool(folders)("json", 80))
    assert (found["exploratory"], found["repeated"]) == ([f"{folders[1]}: cnn"], [])
    assert all("Exploratory" in pool(folders)(format, 80) for format in ("text", "md", "latex"))

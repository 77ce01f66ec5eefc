"""Runs that a fault of an earlier release made wrong keep their scores, and support no conclusion."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import actbench
from actbench import InputError
from actbench.analysis.results import Analysis
from actbench.report import render
from actbench.report.commands.summaries import status
from actbench.report.frames import Frames
from actbench.report.several import diff, pool
from scripts.support.synthetic import MODEL, STRONG, make_study, save
from tests.analysis.test_settling import studied
from tests.report.studies import RELU, WINNER

FAULT = "scored batch normalisation with running statistics that lag behind the weights"
CAUSE = f"An earlier version of actbench {FAULT}."


def with_fault(study, is_affected):
    arms = [arm.model_copy(update={"fault": FAULT}) if is_affected(arm) else arm for arm in study.manifest.arms]
    return replace(study, manifest=study.manifest.model_copy(update={"arms": tuple(arms)}))


def in_models(*models):
    return make_study(*(replace(fake, model=model) for model in models for fake in (RELU, WINNER)), tested=True)


def report_of(study):
    return json.loads(render(study, "json"))


SOUND = make_study(RELU, WINNER, tested=True)
FAULTY = with_fault(SOUND, lambda arm: arm.baseline)


def test_a_faulty_arm_keeps_its_scores_and_its_group_gets_no_decision():
    found, sound = report_of(FAULTY), report_of(SOUND)
    assert [row["finding"] for row in sound["decisions"]] == ["wins"]
    assert (found["decisions"], found["comparisons"], found["runs"]) == ([], [], sound["runs"])
    assert [row.pop("fault", None) for row in found["arms"]] == [FAULT, None] * 2
    assert found["arms"] == sound["arms"]
    assert found["warnings"][0].startswith(CAUSE)
    assert Frames(FAULTY).curves.equals(Frames(SOUND).curves)
    assert Frames(FAULTY).scores.empty


@pytest.mark.parametrize("format", ["text", "md", "latex", "html"])
def test_the_cause_stands_where_the_findings_would(format):
    text = " ".join(render(FAULTY, format).split())
    assert text.index(CAUSE) < text.index("Scope:")
    assert all(words in text for words in ("trains them again", "0.809"))
    claims = ("strong: wins", "higher by", "Holm p", "A candidate won", "Bold marks", "no candidate")
    assert [words for words in claims if words in text] == []


def test_other_models_keep_their_findings_and_are_pooled_alone():
    study = in_models("a", "b", "cnn")
    found = report_of(with_fault(study, lambda arm: arm.model == "cnn"))
    assert found["decisions"] == report_of(study)["decisions"][:2]
    assert found["across_models"]["ranked_tasks"] == ["a", "b"]
    assert {row["cells"]["cnn"]["gap"] for row in found["across_models"]["table"]} == {"faulty"}


@pytest.mark.parametrize("ablation", [None, "he"])
def test_an_ablation_has_no_effect_if_either_side_is_faulty(ablation):
    study = make_study(RELU, WINNER, replace(RELU, ablation="he"), replace(WINNER, ablation="he"), tested=True)
    found = report_of(with_fault(study, lambda arm: arm.ablation == ablation))
    assert report_of(study)["ablation_effects"]
    assert (found["ablation_effects"], found["ablation_verdicts"]) == ([], [])
    assert [row["ablation"] for row in found["decisions"]] == [None if ablation else "he"]


def test_a_sequential_study_keeps_the_seeds_that_it_reached():
    sound = studied([20, 0], margin=1.2)
    faulty = Analysis(with_fault(sound.study, lambda arm: True))
    assert [len(cell.runs) for cell in faulty.written[0].cells] == [len(cell.runs) for cell in sound.written[0].cells]
    assert (faulty.decisions, len(sound.written[0].baselines[0].runs) > 5) == ((), True)


def test_a_faulty_rung_gives_no_speed_up_and_is_not_on_the_curve():
    study = actbench.load(Path(__file__).parents[2] / "results/ladder").study
    first, *others = study.manifest.settings.ladder
    found = report_of(with_fault(study, lambda arm: arm.rung == first and arm.baseline))
    assert {row["rung"] for row in (*found["speedups"], *found["decisions"])} == set(others)
    assert [fit["rungs"] for fit in found["fits"]] == [others] * 2
    whole = with_fault(study, lambda arm: True)
    assert not any(report_of(whole)[key] for key in ("speedups", "trends", "fits", "decisions"))
    assert all(words in render(whole, "md") for words in (CAUSE, "bits per byte by rung"))
    assert "compute speed-up" not in render(whole, "md")


def test_pool_refuses_a_faulty_task(tmp_path):
    folders = [save(FAULTY, tmp_path / "old"), save(in_models("a", "b"), tmp_path / "new")]
    with pytest.raises(InputError, match=f"old: .* cannot be pooled. {CAUSE}"):
        pool(folders)("text", 80)


def test_a_faulty_row_never_agrees_on_either_side_of_a_diff(tmp_path):
    old, new = save(FAULTY, tmp_path / "old"), save(SOUND, tmp_path / "new")
    for folders in ((old, new), (new, old)):
        text, agrees = diff(*folders, None, "json", 80)
        rows = {(row["activation"], row["agrees"], row.get("fault")) for row in json.loads(text)["rows"]}
        assert (agrees, rows) == (False, {("relu", False, FAULT), ("strong", True, None)})
    assert FAULT in diff(old, new, None, "md", 80)[0]
    (tmp_path / "paper.csv").write_text(f'model,activation,value\n"{MODEL}",strong,{sum(STRONG) / 5}\n')
    assert diff(old, tmp_path / "paper.csv", None, "text", 80)[1]


def test_status_names_the_fault():
    assert CAUSE in " ".join(status(FAULTY).split())
    assert "earlier version" not in status(SOUND)

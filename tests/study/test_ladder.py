"""A ladder of sizes, really trained."""

import json
import sys

import pytest

import actbench
from actbench import api
from actbench.errors import InputError
from actbench.executors import cluster as driver
from actbench.executors.local import ThisMachine
from actbench.report.commands.plan import plan_json, plan_text
from tests.executors.conftest import Inline

RUNGS = {"S": {"train.steps": 4}, "M": {"train.steps": 12}, "L": {"seeds": [5, 6]}}
DESIGN = ("seeds=5,6,7", "decision.metric=loss", "decision.margin=1%", "tune.learning_rates=2e-3,5e-3")


def ladder(*names, **changes):
    return f"ladder={json.dumps({name: RUNGS[name] for name in names} | changes)}"


def numbers_of(report):
    slopes = [trend["slope"] for trend in report["trends"]]
    return [slopes, *(report[key] for key in ("speedups", "fits", "arms", "comparisons", "runs"))]


@pytest.mark.slow
def test_a_stopped_ladder_continues_to_the_same_report_and_one_more_rung_trains_only_itself(small, monkeypatch):
    trained, train = [], ThisMachine.train

    def watched(machine, due):
        if len(trained) == 3 and not small.out.with_name("stopped").exists():
            small.out.with_name("stopped").touch()
            sys.exit()
        trained.append({run.arm.rung for run in due})
        return train(machine, due)

    monkeypatch.setattr(ThisMachine, "train", watched)
    with pytest.raises(SystemExit):
        small.run(*DESIGN, ladder("S", "M"), test=True)
    partial = small.report()
    assert not partial["complete"]
    assert all(row["compute"] is None and row["reason"] for row in partial["speedups"])
    small.run(*DESIGN, ladder("S", "M"), test=True)
    assert trained == [{"S"}, {"S"}, {"M"}, {"M"}]
    two = small.report()
    assert (two["test_looks"], [row["rung"] for row in two["decisions"]]) == (1, ["S", "M"])
    assert all("needs 3 rungs" in row["reason"] for row in two["speedups"])

    results = small.run(*DESIGN, ladder(*RUNGS), test=True)
    assert trained[4:] == [{"L"}, {"L"}]
    assert results.study.look_count == 2
    assert list(results.decisions.standing) == ["confirmatory", "confirmatory", "exploratory"]
    assert (list(results.decisions.seeds), results.decisions.changes[2]) == ([3, 3, 2], "the rung L was added")
    assert results.speedups.compute.notna().any()
    assert (results.speedups.compute.notna() != results.speedups.reason.notna()).all()
    assert "exploratory" in results.trends.sentence[0]
    run_id = results.runs.query("rung == 'S' and stage == 'tuned'").id.iloc[0]
    assert results.model(run_id)(results.predictions(run_id).outputs[:2, :1].repeat(6, axis=1)).shape == (2, 3)

    monkeypatch.setattr(driver, "find_engine", lambda *_: Inline())
    actbench.run(small.config, small.root / "whole", True, executor="ray", overrides=[*DESIGN, ladder(*RUNGS)])
    assert numbers_of(small.report("whole")) == numbers_of(small.report())
    assert small.report("whole")["test_looks"] == 1
    judged = actbench.judge(results.scores, ["relu"], "1%", higher_is_better=False)
    assert list(judged.speedups.compute_high) == pytest.approx(list(results.speedups.compute_high), nan_ok=True)


def test_plan_shows_each_rungs_sizes_and_a_time_and_extrapolates_one_that_is_too_large(small):
    rungs = ladder(S={"models.width": 24}, XL={"models.width": 4000, "train.batch_size": 4000, "train.steps": 10**6})
    outlook = api.outlook(small.config, small.out, ["activations=relu", rungs])
    found = json.loads(plan_json(outlook))
    first, last = found["rungs"]
    assert first["params"] == 7 * 24 + 25 * 24 + 25 * 3
    assert (first["measured"], last["measured"], first["runs_most"]) == (True, False, 6)
    assert found["estimate"]["least_seconds"] == pytest.approx(last["seconds_least"], rel=0.01)
    assert found["estimate_details"]["untimed"] == ["mlp(width=24, depth=2) [XL]"]
    assert "Too large to time here" in plan_text(outlook, 100)
    assert not small.out.exists()


def test_ablations_and_settling_apply_on_every_rung(small):
    rungs = ladder("S", M={"models.width": 32, "seeds": 4}, L={"models.width": 48, "decision.settle_at": [3]})
    overrides = ("activations=relu", "seeds=range(5, 13)", "decision.settle_at=2,4", 'ablations={"he": {"init": "he"}}')
    manifest = small.plan(rungs, *overrides).manifest
    found = [(arm.ablation, arm.rung, arm.width, arm.init, manifest.seed_counts(arm)) for arm in manifest.arms]
    assert found == [
        (ablation, rung, width, init, counts)
        for ablation, init in ((None, "matched"), ("he", "he"))
        for rung, width, counts in (("S", 24, (2, 4, 8)), ("M", 32, (2, 4)), ("L", 48, (3, 8)))
    ]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"train.steps": 4}, "rungs must rise in compute"),
        ({"train.steps": 8, "models.width": 4}, "rungs must rise in compute"),
        ({"data.source": "digits"}, r"ladder\['M'\]: data.source cannot vary"),
        ({"data": {"split_seed": 1}}, "data.split_seed cannot vary"),
        ({"activations": ["gelu"]}, "activations cannot vary"),
        ({"seeds": [6]}, "the first few of the study's"),
        ({"seeds": 3}, "the first few of the study's"),
        ({"decision.settle_at": [9]}, "past the 2"),
        ({"models.widht": 32}, "width"),
    ],
)
def test_plan_refuses_a_rung_that_does_not_belong(small, second, words):
    with pytest.raises(InputError, match=words):
        small.plan("activations=relu", ladder("S", M=second))

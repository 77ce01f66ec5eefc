"""A finding's sentences give both scores and a direction in words, and never look like more than they show."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import actbench
from actbench.analysis.cautions import cautions
from actbench.analysis.results import Analysis
from actbench.report import render
from actbench.report.document import Document
from scripts.support.synthetic import BASE, CLOSE, STRONG, Fake, make_study, with_data
from tests.report.studies import NEAR, RELU, WINNER

NO_LIMITS = {"max_time_ratio": None, "max_memory_ratio": None}
WOBBLE = np.array([1, -1, 0, 1, -1])


def study_of(*fakes, decision=None, tested=True, **settings):
    return make_study(*fakes, tested=tested, decision=NO_LIMITS | (decision or {}), **settings)


def said(study):
    return {row["activation"]: row["sentence"] for row in Document(study).data("decisions")}


def judged(means, margin="1%", times=None, sd=0.003, unit=1):
    """The first arm is the baseline, and lower is better. Each arm's noise has a mean of 0."""
    rows = [
        {"activation": name, "seed": seed, "score": unit * (mean + sd * np.roll(WOBBLE, index)[seed])}
        | ({"step_seconds": times[index] * (1 + seed / 1000)} if times else {})
        for index, (name, mean) in enumerate(means.items())
        for seed in range(5)
    ]
    found = actbench.judge(pd.DataFrame(rows), [next(iter(means))], margin, higher_is_better=False).decisions
    return dict(zip(found.activation, found.sentence, strict=True))


def test_a_win_gives_both_scores_the_direction_and_the_cost():
    """The accuracies differ by 0.1098, with a standard error of 0.00215, and t is 2.776. The loss is 1 - accuracy."""
    dearer = replace(WINNER, step_seconds=1.08e-3, peak_bytes=round(1.11 * 2**20))
    cost = "A step takes 1.08 times as long as relu's, and 1.11 times the memory."
    assert said(study_of(RELU, dearer))["strong"] == (
        f"strong: wins. Its test accuracy is 0.809 against relu's 0.699: higher by 0.110 (0.104 to 0.116). {cost}"
    )
    assert said(study_of(RELU, dearer, decision={"metric": "loss"}))["strong"] == (
        f"strong: wins. Its test loss is 0.191 against relu's 0.301: lower by 0.110 (0.104 to 0.116). {cost}"
    )


@pytest.mark.parametrize("format", ["text", "md", "latex"])
def test_a_limit_is_mentioned_only_if_it_is_set(format):
    slow = replace(WINNER, step_seconds=2e-3)
    free = " ".join(render(study_of(RELU, slow), format).split())
    assert "2.00 times as long" in free
    assert not re.search(r"too costly|(the|its) limit", free)
    limited = " ".join(render(study_of(RELU, slow, decision={"max_time_ratio": 1.5}), format).split())
    assert "as long as relu's, over the limit of 1.5, and 1.00 times the memory." in limited


def test_the_cost_is_given_against_the_baseline_whose_limit_it_breaks():
    lean = Fake("lean", tuple(np.subtract(BASE, 0.1)), baseline=True, peak_bytes=2**19)
    text = said(study_of(RELU, lean, WINNER, decision={"max_memory_ratio": 1.5}))["strong"]
    assert text.startswith("strong: too costly.")
    assert "as long as lean's, and 2.00 times the memory, over the limit of 1.5." in text


def test_a_tie_says_that_it_is_faster_only_if_its_whole_interval_is():
    found = judged({"gelu": 2.43, "fast": 2.43, "alike": 2.43}, times=[1, 0.7, 0.97])
    assert all(": ties." in text and "within the margin of 0.024 (1%)" in text for text in found.values())
    assert "It is as good as gelu and faster: a step takes 0.700 (" in found["fast"]
    assert "faster" not in found["alike"]


@pytest.mark.parametrize(("unit", "scores"), [(1e-9, "2.390e-09 against gelu's 2.430e-09"), (1e4, "23900 against")])
def test_the_scores_are_told_apart_in_any_unit(unit, scores):
    assert f"mine: wins. Its score is {scores}" in judged({"gelu": 2.43, "mine": 2.39}, unit=unit)["mine"]


def test_no_better_says_what_is_shown_and_what_is_not():
    text = judged({"gelu": 2.43, "mine": 2.46}, sd=0.02)["mine"]
    assert text.startswith("mine: no better. Its score is 2.46 against gelu's 2.43: higher by 0.03 (from 0.0")
    assert text.endswith("Any lead over gelu is under the margin of 0.024 (1%). It may be as good as gelu, or worse.")


def test_less_stable_opens_with_the_counts_and_a_single_divergence_is_left_to_chance():
    high = (0.98, 0.99) * 10
    arms = Fake("shaky", (None,) * 9 + high[9:]), Fake("once", (None, *high[1:]))
    found = said(study_of(replace(RELU, scores=BASE * 4), *arms))
    assert found["shaky"].startswith(
        "shaky: less stable. It diverged on 9 of 20 seeds, against relu on 0 of 20, a gap too large for chance. Its"
    )
    assert "1 of 20 seeds, against relu on 0 of 20, a gap that chance could explain" in found["once"]


def test_a_win_names_the_arms_that_did_better_still():
    best = Fake("best", tuple(np.add(STRONG, 0.05)))
    found = said(study_of(RELU, WINNER, best))
    assert "Another arm did better still, by the mean alone: best at 0.859." in found["strong"]
    assert "better still" not in found["best"]
    wider = replace(RELU, scores=tuple(np.add(STRONG, 0.1)), model="wide")
    assert "relu in wide at 0.909." in said(study_of(RELU, WINNER, wider))["strong"]


LEVEL = Fake("gelu", STRONG[::-1], baseline=True)
ENDINGS = {
    "but luck in tuning could explain that": lambda: study_of(RELU, NEAR, tested=False),
    "but a win needs the test split": lambda: study_of(RELU, WINNER, tested=False),
    "but a win needs a lead over gelu too": lambda: study_of(RELU, LEVEL, WINNER),
    "but nothing was tuned, so the arms are compared at one learning rate": lambda: study_of(RELU, WINNER, tuned=False),
    "but the best learning rate of relu is on the grid's edge, the highest tried": lambda: study_of(
        replace(RELU, tuning=(0.5, 0.6, 0.7)), WINNER
    ),
    "but after the correction for 8 comparisons, chance could explain that": lambda: study_of(
        RELU, NEAR, *(Fake(f"other{arm}", tuple(BASE + 0.05 * WOBBLE)) for arm in range(7))
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_interval_that_leaves_out_0_is_followed_by_why_it_is_unsettled(ending):
    text = next(iter(said(ENDINGS[ending]()).values()))
    assert ": unsettled" in text
    assert re.search(rf"higher by [\d.]+ \([\d.]+ to [\d.]+\), {ending}\.", text)


def test_an_unsettled_finding_says_whether_it_reached_the_cap():
    noisy = Fake("noisy", tuple(BASE + 0.05 * WOBBLE))
    assert "It reached the cap of 5 seeds" in said(study_of(RELU, noisy))["noisy"]


@pytest.mark.parametrize("seed", range(12))
def test_every_sentence_of_a_random_study_agrees_with_its_numbers(seed):
    rng = np.random.default_rng(seed)
    fakes = [
        Fake(f"arm{index}", tuple(0.7 + rng.normal(0, 0.03) + rng.normal(0, 0.01, 5)), baseline=index <= seed % 3)
        for index in range(6)
    ]
    metric = ("accuracy", "loss")[seed % 2]
    report = json.loads(render(study_of(*fakes, decision={"metric": metric, "margin": 0.02}), "json"))
    mean = {
        fake.activation: np.mean(fake.scores) if metric == "accuracy" else 1 - np.mean(fake.scores) for fake in fakes
    }
    for row in report["decisions"]:
        text, ours = row["sentence"], mean[row["activation"]]
        assert not re.search(r"[ (][+-]\d", text)
        found = re.findall(r"(arm\d)'s ([\d.]+)(?::| it is)? (higher|lower) by ([\d.]+)", text)
        assert sorted(name for name, *_ in found) == [fake.activation for fake in fakes if fake.baseline]
        for name, score, direction, size in found:
            assert float(score) == pytest.approx(mean[name], abs=5e-4)
            assert direction == ("higher" if ours > mean[name] else "lower")
            assert float(size) == pytest.approx(abs(ours - mean[name]), abs=10 ** -len(size.partition(".")[2]))
        if row["finding"] in ("unsettled", "no better"):
            excluding = [one for one in re.split(r"\. ", text) if re.search(r"by [\d.]+ \([\d.]+ to", one)]
            assert all(", but " in one for one in excluding)


def test_the_table_of_differences_says_which_way_they_point_and_what_stopped_a_result():
    study = study_of(RELU, NEAR, tested=False, decision={"metric": "loss"})
    (table,) = Document(study).tables()["Paired differences"]
    tuned = dict(zip(table.header, table.rows[0], strict=True))
    assert (tuned["improvement"], tuned["result"]) == ("+0.010", "inconclusive (luck in tuning)")
    assert table.notes[0].startswith("A positive improvement means a lower loss than the baseline's.")
    row = next(row for row in Document(study).data("comparisons") if row["stage"] == "tuned")
    assert (row["score"], row["baseline_score"]) == pytest.approx((1 - np.mean(CLOSE), 1 - np.mean(BASE)))
    assert (row["verdict"], row["result"], row["stopped_by"]) == ("better", "inconclusive", "luck")


def test_the_scope_and_the_methods_give_the_split_and_a_relative_margin_in_units():
    note, unit = "Rows are split by patient.", "whole groups of test rows"
    document = Document(with_data(study_of(RELU, WINNER, decision={"margin": "1%"}), split=note, test_unit=unit))
    for text in (document.findings[0].scope, document.methods):
        assert note in text
        assert "1% of the baseline's accuracy (0.0070)" in text
    assert f"jackknife over {unit}." in document.methods


@pytest.mark.parametrize(("late", "warns"), [((0.97, 0.97), False), ((1, 0.97), True), ((0.8, 0.8), True)])
def test_a_late_gain_is_a_warning_only_if_it_is_large_or_one_arm_gains_more(late, warns):
    arms = [replace(fake, shape=(0.5, 0.6, 0.7, share, 1)) for fake, share in zip((RELU, NEAR), late, strict=True)]
    assert any("still improving" in text for text in cautions(Analysis(study_of(*arms)))) == warns

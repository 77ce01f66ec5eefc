"""How a ladder's rungs are tuned, and what its report says, on scores that are given and not trained."""

import json
import math
import re

import numpy as np
import pytest

from actbench.report import render
from scripts.support.simulated import Outcome, conduct, design

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
BEST = (1e-2, 3e-3, 3e-4, 3e-4)


def climbed(diverges=lambda rung, arm: False, **tune):
    """The baseline's loss is 2 + 10 C^-0.1, and the candidate's is that of 1.5 times its compute."""
    flat = design(RATES, 4, 0.001, "loss", **tune)
    arms = []
    for rung, arm in ((rung, arm) for rung in range(4) for arm in flat.arms):
        trials = [t.model_copy(update={"key": t.key.replace(".", f".{rung + 1}0")}) for t in arm.trials]
        changes = {"rung": f"r{rung}", "flops": 10 ** (rung + 9), "trials": tuple(trials), "swap": trials[0]}
        arms.append(arm.model_copy(update=changes))
    settings = flat.settings.model_copy(update={"ladder": {f"r{rung}": {} for rung in range(4)}})

    def train(arm, number, seed):
        rung, trial = int(str(number)[0]) - 1, flat.arms[0].trials[int(str(number)[2:])]
        if diverges(rung, arm) and seed == 2:
            return Outcome(9.0, {"loss": np.full(9, 9.0)}, diverged=True)
        loss = 2 + 10 * (10 ** (rung + 9) * (1, 1.5)[arm]) ** -0.1 + math.log10(trial.learning_rate / BEST[rung]) ** 2
        loss += np.random.default_rng([arm, number, seed]).normal(0, 1e-3)
        return Outcome(loss, {"loss": np.full(9, loss)})

    return conduct(flat.model_copy(update={"arms": tuple(arms), "settings": settings}), train)


def test_a_rung_starts_from_the_one_below_and_all_its_arms_get_the_same_trials():
    tried = [
        {tuple(sorted(score.trial.learning_rate for score in cell.selection.ranking)) for cell in group.cells}
        for group in climbed(from_rung_below=True).written
    ]
    assert tried == [{RATES}, {RATES[2:6]}, {RATES[:5]}, {RATES[:3]}]


def test_the_sentence_quotes_the_sizes_the_speed_up_and_the_trend():
    results = climbed()
    report = json.loads(render(results.study, "json"))
    assert [row["compute"]["mean"] for row in report["speedups"]] == pytest.approx([1.5] * 4, rel=0.03)
    assert [row["extrapolated"] for row in report["speedups"]] == [False, False, False, True]
    (trend,) = report["trends"]
    assert trend["sentence"].startswith("From 1.0e9 to 1.0e12 training FLOPs")
    assert (trend["finding"], ", extrapolated" in trend["sentence"]) == ("wins", True)
    assert trend["slope"]["low"] < 0 < trend["slope"]["high"]
    for key in ("decisions", "arms", "comparisons", "runs", "speedups"):
        assert {row["rung"] for row in report[key]} == {"r0", "r1", "r2", "r3"}
    for format in ("text", "md", "latex"):
        text = " ".join(render(results.study, format).split())
        assert text.index("wins on rung r3") < text.index("speed-ups in")


def test_findings_stand_by_rung_and_not_beside_one_baselines_speed_up():
    text = render(climbed(lambda rung, arm: (rung, arm) == (1, 1)).study, "text")
    speedups, _, rest = text.partition("speed-ups in")[2].partition("findings by rung")
    row = next(re.split(" {2,}", line) for line in rest.splitlines() if line.startswith("1 "))
    assert row == ["1", "wins", "unsettled", "wins", "wins"]
    assert "wins" not in speedups


def test_a_rung_that_diverged_gives_no_number():
    rows = json.loads(render(climbed(lambda rung, arm: (rung, arm) == (1, 1)).study, "json"))["speedups"]
    assert [row["compute"] is None for row in rows] == [False, True, False, False]
    assert "diverged" in rows[1]["reason"]

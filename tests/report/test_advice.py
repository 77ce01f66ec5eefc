"""Where `Next:` commands lead, and what a look repairs, on scores that are given and not trained."""

import math
import shlex
from dataclasses import replace

import numpy as np
import pytest

from actbench.analysis.results import Analysis
from actbench.errors import LookRefused
from actbench.report.advice import may_look, next_command
from actbench.study.progress import Progress
from scripts.support.simulated import DefaultDesign, Outcome, Setting, conduct

FIXED = {"seeds": [100, 101, 102], "tune.max_seeds": None, "tune.extend": 0, "decision.margin": 0.5}


def world(number, gain, best=1e-2, sample=0.0):
    """Each arm's loss is a parabola in the log of the rate, less its gain, plus noise with a variance of 1."""
    shifts = sample * np.random.default_rng(number).normal(size=(2, 50))

    def train(arm, setting, seed):
        noise = np.random.default_rng([number, arm, round(100 * math.log(setting.rate)) % 10**6, seed]).normal()
        loss = 100 + 20 * math.log10(setting.rate / best) ** 2 - arm * gain + noise
        return Outcome(loss, {"loss": loss + shifts[arm] - shifts[arm].mean()})

    return train


def offered(results):
    """The one candidate's finding, and the settings of its next command."""
    results = Analysis(replace(results.study, folder="out"))
    (decision,) = results.decisions
    results.table = replace(results.table, is_complete=True)  # The swap stage is not simulated.
    command = next_command(results, decision)
    return decision.finding, command and dict(part.split("=") for part in shlex.split(command) if "=" in part)


def followed(studies, gains):
    """The finding after each command that was offered for a study of three seeds on a grid that cannot extend."""
    for number in range(studies):
        train = world(number, gains[number % len(gains)], best=(1e-2, 0.2)[number % 2])
        finding, changes = offered(DefaultDesign("loss", FIXED).run(train))
        assert finding == "unsettled" or changes is None
        if changes:
            yield DefaultDesign("loss", FIXED | changes).run(train).decisions[0].finding


def test_following_a_command_after_the_look_settles_the_question():
    findings = list(followed(18, gains=(-2, -1, 1.5)))
    assert len(findings) >= 12
    assert findings.count("unsettled") <= 1


@pytest.mark.parametrize(
    ("gain", "sample", "given", "expected"),
    [
        (-20, 0, {}, "loses"),
        (2, 40, {}, "unsettled"),  # The test split is too small.
        (0, 0, {"decision.margin": 0.001}, "unsettled"),  # No number of seeds that is worth asking for would do.
    ],
)
def test_no_command_is_offered_that_cannot_settle_anything(gain, sample, given, expected):
    assert offered(DefaultDesign("loss", given).run(world(1, gain, sample=sample))) == (expected, None)


def test_a_look_first_adds_the_tuning_seeds_that_a_finding_needs_unless_the_user_set_their_limit():
    reached = {}
    for name, given in {"free": {}, "limited": {"tune.max_seeds": 8}}.items():
        design = DefaultDesign("loss", {"decision.margin": 0.5, **given})
        reached[name] = {design.run(world(0, n / 20)).written[0].cells[0].selection.seeds for n in range(10, 40)}
    assert max(reached["limited"]) == 8 < max(reached["free"]) <= 32


@pytest.mark.parametrize("given", [{}, {"seeds": [100, 101]}, {"tune.extend": 20}, {"tune.revision": 1}])
def test_only_a_design_that_the_defaults_chose_is_refused_its_look(given):
    manifest = DefaultDesign("loss", given).manifest(**{"tune.extend": 20})
    train = world(0, 0, best=1e20)
    rates = [trial.learning_rate for trial in manifest.arms[0].trials]
    study = conduct(manifest, lambda arm, n, seed: train(arm, Setting(rates[n], None), seed)).study
    study = replace(study, looks=(), tests={})
    if given:
        assert may_look(Progress(), study)
    else:
        with pytest.raises(LookRefused, match=r"is the highest one tried, even with tune.extend=20.*learning_rates"):
            may_look(Progress(), study)

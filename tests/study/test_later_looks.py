"""What is added to a study after its look must not cost the tested findings their standing."""

import shlex
from dataclasses import replace

import pytest

import actbench
from actbench.analysis.blocks import repairs
from actbench.analysis.results import Analysis
from actbench.errors import LookRefused
from actbench.report.advice import may_look
from scripts.support.synthetic import BASE, STRONG, Fake, look_at, make_study
from tests.study.test_settling import Listener

TESTED = Fake("relu", BASE, baseline=True), Fake("gelu", STRONG)
ON_THE_EDGE = tuple(replace(fake, ablation="he", tuning=(0.6, 0.65, 0.7)) for fake in TESTED)


def left_alone(study):
    """The study under today's rules of tuning, with no key that the user set."""
    settings = study.manifest.settings
    settings = settings.model_copy(update={"tune": settings.tune.model_copy(update={"revision": 2})})
    return replace(study, manifest=study.manifest.model_copy(update={"settings": settings, "given": ()}))


def test_no_limit_is_raised_while_a_tested_model_would_become_exploratory_by_it():
    larger, first = left_alone(make_study(*TESTED, *ON_THE_EDGE)), look_at(left_alone(make_study(*TESTED)))
    assert repairs(Analysis(larger)) == {"tune.extend": 12}
    later, listener = replace(larger, looks=first.looks), Listener(True)
    assert repairs(Analysis(later)) == {}
    assert may_look(listener, later)
    assert "the best learning rate of" in listener.said[0]
    # With another question, all findings are exploratory anyway.
    other = look_at(left_alone(make_study(*TESTED, decision={"margin": 0.01})))
    assert repairs(Analysis(replace(larger, looks=other.looks))) == {"tune.extend": 12}


@pytest.mark.slow
def test_an_ablation_that_moves_a_default_takes_no_look_until_the_user_chooses(small):
    untuned = ("tune.learning_rates=", "seeds=5", "train.optimizer=sgd")
    rate = small.run(*untuned, test=True).study.manifest.settings.train.learning_rate
    larger, before = (*untuned, 'ablations={"adam": {"train.optimizer": "adam"}}'), small.snapshot()
    with pytest.raises(LookRefused, match=f"train.learning_rate from {rate} to 0.01") as refusal:
        small.run(*larger, test=True)
    assert small.snapshot() == before
    keeping = shlex.split(str(refusal.value).partition("by adding ")[2].partition(". To look")[0])[1::2]
    small.run(*larger, *keeping, test=True)
    decisions = Analysis(actbench.load(small.out).study).decisions
    assert {found.cell.arm.ablation: found.standing for found in decisions} == {
        None: "confirmatory",
        "adam": "exploratory",
    }

import pytest

from actbench.config import load_config
from actbench.records.runs import SiteView
from actbench.study.probing import diagnose, probe_config

pytestmark = pytest.mark.usefixtures("quick_compilation")
HEALTHY = {"dead": 0, "saturated": 0.5, "sparse": 0.5, "mean": 0, "variance": 1, "second_moment": 1, "grad_norm": 0.1}


def probe(small, *overrides):
    return probe_config(load_config(small.config, overrides))[0]


def test_a_wide_network_has_the_predicted_moments(small):
    wide = "models=mlp(width=1536, depth=3)", "budget.match=none", "init=critical"
    (arm,) = probe(small, *wide, "activations=gelu")
    measured = [site.second_moment for site in arm.sites]
    assert measured == pytest.approx([site.predicted_second_moment for site in arm.sites], rel=0.1)
    assert arm.problems == ()
    assert sum(arm.sites[0].histogram.shares) == pytest.approx(0.999, abs=1e-3)
    assert not small.out.exists()


@pytest.mark.slow
def test_a_fading_signal_is_put_in_words(small):
    (fading,) = probe(small, "models=mlp(width=64, depth=6)", "activations=silu", "init=lecun")
    fold = float(f"{fading.sites[0].second_moment / fading.sites[-1].second_moment:.2g}")
    assert fading.problems[0] == f"The second moment falls {fold:,.0f}-fold over 6 layers; try init=critical."


def test_nothing_is_predicted_where_the_theory_does_not_apply(small):
    (arm,) = probe(small, "models=mlp(width=8, depth=2, skip=True)", "activations=relu")
    assert "skips" in arm.no_theory
    assert [site.predicted_second_moment for site in arm.sites] == [None, None]


@pytest.mark.parametrize(
    ("first", "last", "words"),
    [
        ({}, {"second_moment": 2500}, "grows 2,500-fold over 2 layers; try normalisation"),
        ({}, {"second_moment": 0}, "falls to 0"),
        ({}, {"second_moment": None}, "overflows or is not a number from b on"),
        ({"predicted_second_moment": 1}, {"second_moment": 1e-3, "predicted_second_moment": 1}, "try wider layers"),
        ({"median_second_moment": 1}, {"median_second_moment": 1e-4}, "median example's second moment falls 10,000"),
        ({"grad_norm": 1e-5}, {}, "The gradient falls 10,000-fold"),
        ({"grad_norm": None}, {}, "The gradient is not finite"),
        ({}, {"dead": 0.4}, "40% of the units of b are dead"),
        ({"saturated": 0.9, "sparse": 0}, {}, "90% of the inputs of a meet a tiny slope"),
        ({"dead": 1}, {"dead": 1}, "no gradient passes"),
    ],
)
def test_each_problem_has_its_sentence(first, last, words):
    (problem,) = diagnose([SiteView(site="a", **HEALTHY | first), SiteView(site="b", **HEALTHY | last)], False)
    assert words in problem

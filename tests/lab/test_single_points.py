"""`check` finds a derivative that is wrong at one input, or on a sliver around it."""

import jax.numpy as jnp
import pytest

import actbench
from actbench.activations import ACTIVATIONS
from actbench.lab import check, vet
from actbench.resolve import resolve

pytestmark = pytest.mark.usefixtures("quick_compilation")


def guarded(x, right=0.5):
    return jnp.where(x > 0, 0.8 * x * x + right * x, 0.8 * (jnp.expm1(jnp.minimum(x, -1e-6)) - x) + 0.5 * x)


@pytest.fixture
def resolved(monkeypatch):
    monkeypatch.setattr(ACTIVATIONS, "own", {})

    def register(function):
        @actbench.activation
        def mine(z):
            return function(z)

        return resolve("mine")

    return register


def test_a_clamp_just_short_of_0_is_a_fault(resolved):
    """At 0 the clamp stops the exponential's gradient, which leaves 0.5 - 0.8."""
    (fault,) = [finding for finding in check(resolved(guarded)).findings if finding.level == "fault"]
    assert (fault.z, fault.what) == (0, "the derivative at z = 0 is -0.3, and 0.5 on both sides")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda z: guarded(z - 1.5), "at z = 1.5 is -0.3, and 0.5 on both sides"),
        (lambda z: guarded(z, right=1), "is -0.3, and 0.5 on the left and 1 on the right"),
        (lambda z: z - jnp.clip(z, -1e-6, 1e-6), "at z = 0 is 0, and 1 on both sides"),
    ],
    ids=["elsewhere", "at a corner", "a dead sliver"],
)
def test_planning_warns_of_the_same_kind(resolved, function, words):
    assert words in " ".join(vet(resolved(function)))


def advised(x):
    return jnp.where(x > 0, 0.8 * x * x + 0.5 * x, 0.8 * (jnp.expm1(jnp.where(x > 0, 0, x)) - x) + 0.5 * x)


@pytest.mark.parametrize("function", [advised, lambda z: z + jnp.tanh(1e6 * z) / 1e6], ids=["advised", "narrow"])
def test_the_advice_works_and_a_narrow_smooth_feature_is_no_fault(resolved, function):
    assert vet(resolved(function)) == []

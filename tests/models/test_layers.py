"""Normalisation, dropout and sites."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special

from actbench.errors import InputError
from actbench.models.layers import Norm, Site
from actbench.resolve import resolve
from tests.models.building import built, model_config, normal, outputs


@pytest.mark.parametrize(("kind", "axes"), [("batch", (0, 1)), ("layer", 2), ("rms", 2)])
def test_norms_agree_with_numpy(kind, axes):
    x, norm = 3 * normal(6, 5, 4) + 2, Norm(kind, 4, bias=True)
    norm.scale[...] = jnp.arange(4.0)
    centred = x if kind == "rms" else x - x.mean(axes, keepdims=True)
    expected = centred / np.sqrt((centred**2).mean(axes, keepdims=True) + 1e-5) * np.arange(4)
    np.testing.assert_allclose(nnx.jit(Norm.__call__)(norm, x), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_norms_gradient_agrees_with_finite_differences(kind):
    x, upstream, norm = 3 * normal(3, 5) + 2, np.sin(np.arange(15.0)).reshape(3, 5), Norm(kind, 5, bias=False)
    x[0] *= 1e-3  # Here the epsilon matters.

    def loss(x):
        centred = x if kind == "rms" else x - x.mean(1, keepdims=True)
        return (centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) * upstream).sum()

    expected = [(loss(x + nudge) - loss(x - nudge)) / 2e-7 for nudge in 1e-7 * np.eye(15).reshape(15, 3, 5)]
    found = jax.jit(jax.grad(lambda x: (norm(x) * upstream).sum()))(x)
    np.testing.assert_allclose(found.ravel(), expected, rtol=1e-4, atol=1e-6)


def test_batch_norm_evaluates_with_its_running_averages():
    x, norm = 3 * normal(6, 5, 4) + 2, Norm("batch", 4, bias=True)
    nnx.jit(Norm.__call__)(norm, x)
    norm.eval()
    mean, variance = 0.1 * x.mean((0, 1)), 0.9 + 0.1 * x.var((0, 1))
    expected = (x[:1, :2] - mean) / np.sqrt(variance + 1e-5)
    np.testing.assert_allclose(nnx.jit(Norm.__call__)(norm, x[:1, :2]), expected, atol=1e-5)


@pytest.mark.parametrize(("activation", "variance"), [("selu", 1), ("relu", 1 / 0.8)])
def test_dropout_suits_the_activation(activation, variance):
    """Alpha dropout keeps the variance, and plain dropout does not."""
    network, weights, _ = built(model_config("mlp(width=2, depth=1, dropout=0.2)", activation))
    x = normal(400_000)

    @jax.jit
    def dropped(x):
        return [network.module(weights, train).dropouts[0](x) for train in (True, False)]

    y, evaluated = jax.device_get(dropped(x))
    assert (y.mean(), y.var()) == pytest.approx((0, variance), abs=0.01)
    assert np.unique(y, return_counts=True)[1].max() / len(y) == pytest.approx(0.2, abs=0.005)
    np.testing.assert_array_equal(evaluated, x)


def test_learned_knobs_start_where_they_were_set_and_stay_in_range():
    network, weights, named = built(model_config("mlp(width=4, depth=1)", "smooth_leaky(a=0.1, tau=1.0, learn=True)"))
    raw = [named[f"hidden/0/site/knobs/{name}"] for name in ("a", "tau")]
    assert raw == pytest.approx([special.logit(0.1), np.log(np.e - 1)], abs=1e-3)
    knobs = jax.jit(network.learned_knobs)
    assert knobs(weights) == pytest.approx({"hidden/0/a": 0.1, "hidden/0/tau": 1.0}, rel=1e-5)
    for far in (-1e4, 1e4):
        pushed = knobs(weights._replace(params=network.map_params(lambda leaf, far=far: np.full(leaf.shape, far))))
        assert 0 < pushed["hidden/0/a"] < 1
        assert pushed["hidden/0/tau"] > 0


def test_a_gated_unit_agrees_with_numpy():
    network, weights, p = built(model_config("mlp(width=5, depth=1)", "geglu", init="uniform"))
    x = normal(3, 40)
    gate, value = (x @ p[f"hidden/0/{part}/kernel"] + p[f"hidden/0/{part}/bias"] for part in ("gate", "value"))
    expected = gate * special.ndtr(gate) * value @ p["head/kernel"] + p["head/bias"]
    np.testing.assert_allclose(outputs(network, weights, x)[0], expected, atol=1e-5)


def test_a_site_that_depends_on_its_width_refuses_another():
    with pytest.raises(InputError, match=r"act\(8\) got an input of shape \(2, 5\)"):
        Site(resolve("softmax"), {}, 8)(normal(2, 5))

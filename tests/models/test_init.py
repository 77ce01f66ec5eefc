"""Initialisation rules, and the draws that arms share."""

import math

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

from actbench.errors import InputError
from actbench.models import choose_rule
from actbench.resolve import resolve
from tests.models.building import built, model_config, normal, outputs, small_model_config

WIDE = "mlp(width=300, depth=2)"


def gain_of(function):
    return integrate.quad(lambda z: function(z) ** 2 * stats.norm.pdf(z), -12, 12, points=[0])[0] ** -0.5


def gains(named, *names):
    """Each kernel's standard deviation times the root of its fan-in."""
    return [named[name].std() * math.prod(named[name].shape[:-1]) ** 0.5 for name in names]


@pytest.mark.parametrize(
    ("activation", "init", "first", "later"),
    [
        ("sigmoid", "matched", 1, gain_of(special.expit)),  # Its variance would give 4.8.
        ("swiglu", "matched", 1, gain_of(lambda z: z * special.expit(z))),
        ("tanh", "he", 2**0.5, 2**0.5),
        ("selu", "he", 1, 1),
        ("tanh", "uniform", 3**-0.5, 3**-0.5),
    ],
)
def test_each_rule_scales_the_weights_that_consume_an_activation(activation, init, first, later):
    _, _, named = built(model_config(WIDE, activation, out_dim=100, init=init))
    found = gains(named, "hidden/0/gate/kernel", "hidden/1/gate/kernel", "head/kernel")
    assert found == pytest.approx([first, later, later], rel=0.02)
    assert named["head/bias"].any() == (init == "uniform")


def test_xavier_counts_a_convolutions_window_on_both_sides():
    _, _, named = built(model_config("cnn(width=(20, 60), pool=mean)", "relu", (6, 6, 3), 100, init="xavier"))
    found = [named[f"{layer}/kernel"].std() for layer in ("hidden/1/gate", "head")]
    assert found == pytest.approx([(2 / (9 * 20 + 9 * 60)) ** 0.5, (2 / (60 + 100)) ** 0.5], rel=0.03)


def test_critical_weights_and_biases_sit_on_the_edge_of_chaos():
    _, _, named = built(model_config("mlp(width=40, depth=1)", "gelu", out_dim=8000, init="critical"))
    # GELU has no stable point without biases, so gradients keep their size and the second moment stays at 1.
    gain = gain_of(lambda z: special.ndtr(z) + z * stats.norm.pdf(z))
    assert gains(named, "head/kernel") == pytest.approx([gain], rel=0.01)
    assert named["head/bias"].var() == pytest.approx(1 - (gain / gain_of(lambda z: z * special.ndtr(z))) ** 2, rel=0.05)


def test_siren_weights_fill_the_papers_ranges():
    plan = model_config(WIDE, "sine(omega=30)", (2,), 3)
    network, weights, named = built(plan)
    assert plan.init == "siren"
    for name, bound in (("hidden/0/gate/kernel", 1 / 2), ("hidden/1/gate/kernel", (6 / 300) ** 0.5 / 30)):
        assert 0.98 * bound < np.abs(named[name]).max() <= bound
    y = x = np.random.default_rng(0).uniform(-1, 1, (5, 2)).astype(np.float32)
    for layer in ("hidden/0/gate", "hidden/1/gate"):
        y = np.sin(30 * (y @ named[f"{layer}/kernel"] + named[f"{layer}/bias"]))
    np.testing.assert_allclose(
        outputs(network, weights, x)[0], y @ named["head/kernel"] + named["head/bias"], atol=1e-5
    )


def test_gpt2_shrinks_the_outputs_of_residual_branches():
    _, _, named = built(model_config("transformer(width=64, depth=2)", in_shape=(64,), out_dim=65, init="gpt2"))
    for name, array in named.items():
        if array.ndim == 2:
            is_output = name.endswith(("out/kernel", "down/kernel"))
            assert array.std() == pytest.approx(0.02 / 2 if is_output else 0.02, rel=0.04), name


def test_only_a_blocks_last_projection_consumes_an_activation():
    _, _, named = built(model_config("resmlp(width=100, depth=2)", "relu", out_dim=100))
    block = "trunk/blocks/1/feed_forward"
    found = gains(named, f"{block}/up/gate/kernel", f"{block}/down/kernel", "head/kernel")
    assert found == pytest.approx([1, 2**0.5 / 2**0.5, 1], rel=0.02)  # ReLU's gain, over the root of two branches


@pytest.mark.parametrize(("model", "width"), [("mlp(width=8, depth=1)", 8), ("cnn(width=200, depth=1)", 200)])
def test_a_vector_activations_gain_follows_the_width_of_its_site(model, width):
    _, _, named = built(model_config(model, "softmax", (4,), 4000))
    moment = np.mean(special.softmax(normal(2_000_000 // width, width, seed=1), axis=1) ** 2)
    assert gains(named, "head/kernel") == pytest.approx([moment**-0.5], rel=0.02)


def test_an_arm_that_departs_from_the_rule_says_so():
    assert choose_rule("he", resolve("relu")) == ("he", None)
    assert choose_rule("he", resolve("selu")) == ("lecun", "own recipe: lecun weights")
    assert choose_rule("critical", resolve("softmax")) == ("matched", "no critical point: matched weights")
    with pytest.raises(InputError, match="Did you mean 'matched'"):
        choose_rule("matchd", resolve("relu"))


@pytest.mark.parametrize("family", ["cnn", pytest.param("transformer", marks=pytest.mark.slow)])
def test_arms_share_their_draws_and_neither_a_gate_nor_a_knob_shifts_any(family):
    plain, gated = (
        built(small_model_config(family, "dropout=0.1", activation, init="he"), seed=3)[2]
        for activation in ("relu", "gated(prelu)")
    )
    jax.tree.map(np.testing.assert_array_equal, plain, {name: gated[name] for name in plain})
    values = [name for name in gated if name.endswith("value/kernel")]
    assert values
    assert not any(np.isin(gated[name], gated[name.replace("value", "gate")]).any() for name in values)


def test_pointwise_arms_differ_by_the_gain_alone_and_seeds_by_everything():
    relu, reseeded = (built(small_model_config("mlp"), seed)[2] for seed in (0, 1))
    tanh = built(small_model_config("mlp", activation="tanh"))[2]
    np.testing.assert_array_equal(relu["hidden/0/gate/kernel"], tanh["hidden/0/gate/kernel"])
    np.testing.assert_allclose(tanh["head/kernel"] / relu["head/kernel"], gain_of(np.tanh) / 2**0.5, rtol=1e-5)
    assert not np.isin(relu["head/kernel"], reseeded["head/kernel"]).any()

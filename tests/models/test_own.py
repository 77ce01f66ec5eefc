"""Users' models, in NNX and in Linen."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from actbench.errors import InputError
from actbench.models import MODELS, Network
from actbench.models.budget import count
from actbench.models.families import llama
from actbench.models.layers import observing
from actbench.plugins import load_plugins
from tests.models.building import built, matched, model_config, normal, outputs

pytestmark = pytest.mark.usefixtures("plugin")
STATEFUL = ["sequential", "flagged", "compact", "with_setup"]


@pytest.mark.parametrize("model", STATEFUL)
def test_the_mode_reaches_dropout_and_batch_statistics(model):
    network, weights, before = built(model_config(model, in_shape=(6,)))
    x = normal(32, 6) + 3
    first, state = outputs(network, weights, x, train=True)
    second, _ = outputs(network, weights._replace(state=state), x, train=True)
    assert np.abs(first - second).max() > 0.1, "the next step needs other dropout masks"
    after = network.named(weights._replace(state=state))
    (mean,) = (name for name in before if name.endswith("mean"))
    assert not before[mean].any()
    assert np.abs(after[mean]).max() > 1e-3

    together, unchanged = outputs(network, weights._replace(state=state), x)
    jax.tree.map(np.testing.assert_array_equal, unchanged, state)
    module = network.module(weights._replace(state=state))
    np.testing.assert_allclose(jax.jit(lambda x: network.call(module, x))(x[:2]), together[:2], atol=1e-5)


def test_a_linen_model_agrees_with_numpy():
    network, weights, named = built(model_config("compact", "swiglu", (6,)))
    x, p = normal(32, 6), {name.removeprefix("stored/params/"): array for name, array in named.items()}
    gate = x @ p["ActLayer_0/gate.kernel"]
    hidden = gate / (1 + np.exp(-gate)) * (x @ p["ActLayer_0/value.kernel"])
    expected = hidden / np.sqrt(1 + 1e-5) @ p["Dense_0/kernel"]
    np.testing.assert_allclose(outputs(network, weights, x)[0], expected, atol=1e-5)
    after = network.named(weights._replace(state=outputs(network, weights, x, train=True)[1]))
    np.testing.assert_allclose(after["stored/batch_stats/BatchNorm_0/mean"], hidden.mean(0) / 2, atol=1e-5)


def test_a_linen_model_can_use_batch_statistics_without_dropout():
    network, weights, _ = built(model_config("with_setup", in_shape=(6,)))

    @jax.jit
    def probe(x):
        module = network.module(weights)
        module.set_attributes(use_running_average=False)
        return module(x), module(x), module(x + 5)

    first, again, shifted = probe(normal(32, 6))
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose(shifted, first, atol=1e-4)


@pytest.mark.parametrize("model", ["linen_scanned", "scanned"])
def test_a_fixed_knob_is_an_argument_even_inside_a_scan(model):
    plan = model_config(model, "leaky_relu(alpha=0.1)", (6,), init="he")
    network, x = Network(plan), normal(5, 6)
    run = jax.jit(lambda hyperparameters, x: network.apply(network.init(jax.random.key(0), hyperparameters), x)[0])
    straight = plan.hyperparameters(plan.activation.with_knobs({"alpha": 1.0}))
    np.testing.assert_allclose(run(straight, -x), -run(straight, x), atol=1e-4)
    assert np.abs(run(plan.hyperparameters(), -x) + run(plan.hyperparameters(), x)).max() > 0.1


def decayed_size(network):
    return sum(leaf.size for leaf in network.leaves if leaf.trained and leaf.decays)


def test_learned_knobs_in_linen_are_counted_named_and_never_decayed():
    network, weights, _ = built(model_config("linen_sequential", "prelu(per_channel=True)", (6,)))
    matrices = 6 * 24 + 24 * 24 + 24 * 10
    assert (decayed_size(network), network.size) == (matrices, matrices + (24 + 24 + 10) + 2 * 24)
    assert network.learned_knobs(weights) == pytest.approx({"layers_1/alpha": 0.25, "layers_2/alpha": 0.25})


@pytest.mark.parametrize("model", ["scanned", "scanned(give_rngs=True)", "linen_scanned"])
def test_scanned_layers_draw_apart_at_the_rules_scale(model):
    network, _, named = built(model_config(model, "tanh", (6,), init="he"))
    (kernels,) = (array for array in named.values() if array.shape == (3, 32, 32))
    assert np.abs(np.corrcoef(kernels.reshape(3, -1)) - np.eye(3)).max() < 0.15
    assert kernels.std() == pytest.approx((2 / 32) ** 0.5, rel=0.05)
    assert decayed_size(network) == 6 * 32 + 3 * 32 * 32 + 32 * 10, "a stack of biases is no matrix"
    for keys in (array for name, array in named.items() if name.startswith("blocks") and name.endswith("key")):
        assert len(np.unique(keys, axis=0)) == 3


def test_a_scanned_model_counts_every_trip():
    counts = count(Network(model_config("scanned(depth=8)", in_shape=(6,))), 4)
    assert counts.params == 7 * 32 + 8 * 33 * 32 + 33 * 10
    # A product costs the same again for each gradient, and the input needs none.
    assert counts.flops == 2 * (2 * 4 * 6 * 32) + 3 * 65_536 + 3 * (2 * 4 * 32 * 10)


@pytest.mark.parametrize("model", ["convolutional", "linen_convolutional"])
def test_own_convolutions_are_counted_and_matched(model):
    match = matched(model_config(f"{model}(width=40)", "swiglu", (8, 8, 1)))
    # 40 + 46 w + 10 is 1,890 at 40. Gated it is 40 + 82 w + 10: 1,854 at 22, and 1,936 at 23.
    assert (match.model_config.model.width, match.counts.params) == (22, 1854)
    assert match.counts.flops == 2 * 4 * (2 * 64 * 9 * 4 + 3 * 2 * 9 * 36 * 22 + 3 * 22 * 10)


def test_matching_passes_over_widths_that_the_model_refuses():
    # 17 * 256 + 10 parameters. A gated unit has 24, so 181.3 would match, between 176 and 184.
    assert matched(model_config("in_eights", "swiglu", (6,))).model_config.model.arguments["units"] == 184


def test_an_observer_sees_a_linen_models_sites():
    network, seen = Network(model_config("linen_sequential", "tanh", (6,))), []
    with observing(lambda site, z, u: seen.append(site.function(z).shape) or site.apply(z, u)):
        jax.eval_shape(network.apply, network.abstract_weights(), normal(5, 6))
    assert seen == [(5, 24), (5, 24)]


@pytest.mark.parametrize("model", ["sequential", "compact"])
def test_flaxs_batch_norm_does_not_promote_bfloat16(model):
    counts = count(Network(model_config(model, in_shape=(6,), dtype="bfloat16")), 4)
    assert counts.float32_flops == 0 < counts.flops


def test_a_model_without_a_width_compares_pointwise_arms(small, plugin):
    arms = small.plan(f"plugins={plugin}", "models=bare", "activations=relu,prelu,selu").manifest.arms
    assert [(arm.width, arm.params) for arm in arms] == [(None, 163), (None, 164), (None, 163)]
    assert {arm.notes for arm in arms} == {("the model initialises its own weights",)}
    with pytest.raises(InputError, match=r"bare site.*act\.dense"):
        small.plan(f"plugins={plugin}", "models=bare", "activations=swiglu")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("hard_coded", "no site was found"),
        ("mistaken(never_calls)", "no site was found"),
        ("mistaken(discards)", "no site was found"),
        ("mistaken(late)", "when it is built"),
        ("mistaken(fixed_batch)", r"plugin\.py, line \d+: TypeError: cannot reshape"),
        ("mistaken(pair)", "one array, not tuple"),
        ("mistaken(narrow)", r"shape \(16, 1\), not \(16, 3\)"),
        ("enclosed", "not an attribute of a module"),
        ("always_drops", "needs PRNG"),
        ("no_module", "NNX or a Linen module"),
        ("in_eights(units=12)", "eight heads"),
        ("convolutional", r"an example has shape \(6,\)"),
    ],
)
def test_a_mistaken_model_is_refused_while_planning(small, plugin, model, message):
    with pytest.raises(InputError, match=message):
        small.plan(f"plugins={plugin}", f"models={model}")


def test_a_language_model_that_reads_ahead_is_refused(small, plugin):
    (small.root / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    overrides = f"plugins={plugin}", "data.source=text.txt", "data.split=random", "activations=relu"
    assert small.plan(*overrides, "models=next_token").manifest.arms[0].in_shape == (8,)
    with pytest.raises(InputError, match="can see the future"):
        small.plan(*overrides, "models=next_token(padding=SAME)")


@pytest.mark.parametrize("model", ["with_setup", "linen_scanned"])
def test_the_initialisers_of_a_linen_model_are_not_taken_for_dropout(small, plugin, model):
    assert small.plan(f"plugins={plugin}", f"models={model}", "activations=relu").manifest.warnings == ()


COPIED_ARGUMENTS = (
    "width=8, depth=2, heads=2, kv_heads=2, hidden=32, context=6, qk_norm=False, tied=True, head_width=None, "
    "rope_base=10000.0, rope_frequencies=(), norm='rms', norm_epsilon=1e-5, dropout=0.0, bias=False, "
    "experts=None, active=None, balance=None,"
)


@pytest.mark.parametrize("decorator", ['actbench.model(adjusts="hidden")', 'builtin("Copy", adjusts="hidden")'])
def test_a_copy_of_the_llama_family_is_a_users_model(tmp_path, monkeypatch, decorator):
    """The manual gives these steps, so the names that the file imports are public. Some copies keep its decorator."""
    monkeypatch.setattr(MODELS, "builtin", dict(MODELS.builtin))
    source = Path(llama.__file__).read_text().replace("class Llama(", "class Copy(")
    source = re.sub(r"@builtin\(.*?\n\)", f"@{decorator}", source, count=1, flags=re.DOTALL)
    source = re.sub(r"width: Count,.*\[NonNegative\],", COPIED_ARGUMENTS, source, count=1, flags=re.DOTALL)
    (tmp_path / "copy.py").write_text(f"import actbench\n{source}")
    load_plugins([tmp_path / "copy.py"])
    models = "llama(width=8, depth=2, heads=2, context=6)", "Copy"
    ours, theirs = (built(model_config(model, "swiglu", (6,)))[:2] for model in models)
    tokens = np.arange(12).reshape(2, 6) % 10
    np.testing.assert_array_equal(outputs(*ours, tokens)[0], outputs(*theirs, tokens)[0])

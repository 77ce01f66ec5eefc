"""The layer of experts against a loop over tokens, and what budgets, Muon and probes make of it."""

import dataclasses
import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from actbench.errors import InputError
from actbench.models import MODELS, Network
from actbench.models.budget import count
from actbench.models.experts import route
from actbench.models.family import Family
from actbench.models.flops import flops
from actbench.models.kernels import Kernels, using
from actbench.models.layers import observing
from actbench.models.tiles import Tiles
from actbench.torch_export.llama import Llama
from actbench.torch_export.modules import trained_sites
from actbench.training.optimizers import Optimizer
from tests.models.building import built, matched, model_config, normal, outputs
from tests.models.test_muon import RATE, TRAIN
from tests.small import ONE_ARM
from tests.training.stopping import trained
from tests.training.test_loop import assert_identical, pack_of

D, H, E, TOKENS, BALANCE = 6, 5, 4, 9, 0.5
LLAMA = "llama(width=16, depth=2, heads=2, context=7, hidden=24"


@pytest.fixture(autouse=True)
def _models(monkeypatch):
    monkeypatch.setattr(MODELS, "builtin", dict(MODELS.builtin))
    for build in (layer, in_linen, scanned):
        MODELS.builtin[build.__name__] = Family(build.__name__, build)


def layer(act, in_shape, out_dim, rngs, active: int = 2):
    return act.experts(D, H, E, active, BALANCE, bias=True)


def in_linen(act, in_shape, out_dim, rngs):
    return linen.Sequential([act.experts(D, H, E, 2, bias=True), linen.Dense(out_dim)])


def scanned(act, in_shape, out_dim, rngs):
    class Model(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda _: act.experts(D, H, E, 2, bias=True))(jnp.arange(3))

        def __call__(self, x):
            return nnx.scan(lambda x, each: x + each(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)

    return Model()


def shaken(arm, active=2, kernels=Kernels(), **rest):  # noqa: B008
    """The layer, with biases and knobs that differ from expert to expert."""
    network = Network(model_config(f"layer(active={active})", arm, (D,), D, **rest), kernels)
    weights = network.abstract_weights()
    leaves, structure = jax.tree.flatten(weights.params)
    params = structure.unflatten([0.6 * normal(*leaf.shape, 1, seed=i)[..., 0] for i, leaf in enumerate(leaves)])
    return network, weights._replace(params=params)


def softmax(logits):
    return jnp.exp(logits) / jnp.exp(logits).sum()


def by_tokens(params, x, active, unit, score, logits):
    """The outputs and the balance loss, one token and one expert at a time. `logits` are concrete, to sort by."""
    rows, counts, shares = [], np.zeros(E), []
    for token, known in zip(x, logits, strict=True):
        scores = score(token @ params["router"]["kernel"])
        with jax.ensure_compile_time_eval():
            chosen = np.lexsort((-known, -np.asarray(score(known))))[:active]
        total = jnp.abs(scores[chosen] if active > 1 else scores).sum()
        row = 0
        for expert in chosen:
            own = jax.tree.map(lambda array, expert=expert: array[expert], (params["up"], params["down"]))
            hidden = unit(own[0], lambda part, token=token: token @ part["kernel"] + part["bias"])
            row += (hidden @ own[1]["kernel"] + own[1]["bias"]) * scores[expert] / jnp.where(total > 0, total, 1)
        rows.append(row)
        counts[chosen] += 1
        shares.append(scores / jnp.where(total > 0, jnp.abs(scores).sum(), 1))
    loads, shares = counts / counts.sum(), sum(shares) / len(x)
    # The second term is 0 for positive scores, which leaves the Switch Transformer's loss.
    return jnp.stack(rows), BALANCE * (E * loads @ shares + (1 - shares.sum()))


def swiglu(up, project):
    return project(up["gate"]) / (1 + jnp.exp(-project(up["gate"]))) * project(up["value"])


def relu2(up, project):
    return jnp.maximum(project(up["gate"]), 0) ** 2


def prelu(up, project):
    (slope,), z = up["site"]["knobs"].values(), project(up["gate"])
    return jnp.where(z > 0, z, slope * z)


GPU = Kernels(compute_capability=9.0, recompute=True, rows_per_copy=256)
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("arm", "active", "unit", "score", "kernels"),
    [
        ("swiglu", 2, swiglu, softmax, Kernels()),
        pytest.param("sites(hidden=relu2, router=sigmoid)", 1, relu2, jax.nn.sigmoid, GPU, marks=SLOW),
        pytest.param("sites(hidden=prelu(per_channel=True), router=relu)", 2, prelu, jax.nn.relu, GPU, marks=SLOW),
        pytest.param("sites(hidden=prelu, router=tanh)", E, prelu, jnp.tanh, Kernels(), marks=SLOW),
    ],
)
def test_outputs_gradients_and_balance_agree_with_a_loop_over_tokens(arm, active, unit, score, kernels):
    network, weights = shaken(arm, active, kernels)
    router, x, upstream = weights.params["router"]["kernel"], normal(TOKENS, D, seed=20), normal(TOKENS, D, seed=21)
    x[0] = -np.linalg.pinv(router.T) @ np.arange(1, E + 1)  # No logit of this token is positive.

    def ours(params, x):
        found = network.forward(weights._replace(params=params), x, train=True)
        return found.outputs, found.penalties["balance"]

    def with_gradients(function):
        def both(params, x):
            results, backward = jax.vjp(function, params, x)
            return results, backward((upstream, 1.0))

        return jax.tree.leaves(jax.jit(both)(weights.params, x))

    found = with_gradients(ours)
    expected = with_gradients(lambda params, tokens: by_tokens(params, tokens, active, unit, score, x @ router))
    for first, second in zip(found, expected, strict=True):
        assert np.abs(second).max() > 1e-3
        assert np.abs(first - second).max() < 1e-5 * np.abs(second).max()


@pytest.mark.parametrize("arm", ["swiglu", pytest.param("sites(hidden=gelu, router=sigmoid)", marks=SLOW)])
def test_one_expert_that_is_always_active_is_the_dense_model(arm):
    model, x = f"{LLAMA}, bias=True", np.arange(21).reshape(3, 7) % 10
    mixture, weights, named = built(model_config(f"{model}, experts=1)", arm, (7,)))
    dense = Network(model_config(f"{model})", "swiglu" if arm == "swiglu" else "gelu", (7,)))
    same = dense.from_named({leaf.path: named[leaf.path].reshape(leaf.shape) for leaf in dense.leaves})
    np.testing.assert_allclose(outputs(mixture, weights, x)[0], outputs(dense, same, x)[0], atol=1e-6)


@pytest.mark.parametrize(("tokens", "experts", "active"), [(1, 8, 2), (50, 8, 1), (300, 5, 3), (7, 3, 3)])
def test_no_routing_drops_a_token(tokens, experts, active):
    """One routing gives all tokens to the same experts, and another leaves most experts one row for a whole tile."""
    crowded = np.broadcast_to(np.arange(active), (tokens, active))
    scattered = (crowded + np.arange(tokens)[:, None] * (np.arange(tokens)[:, None] < experts)) % experts
    rows, matrices = normal(tokens, active, 3), normal(experts, 3, 2)

    @jax.jit
    def product(chosen, rows, matrices):
        tiles = Tiles.of(chosen, experts)
        return tiles.unpack(tiles.times(tiles.pack(rows), matrices))

    for chosen in (crowded, scattered):
        expected = np.einsum("tki,tkio->tko", rows, matrices[chosen])
        np.testing.assert_allclose(product(chosen, rows, matrices), expected, atol=1e-5)


def test_equal_scores_go_to_the_larger_logit_and_a_score_that_is_no_number_shows():
    logits = np.array([[-3, -1, 2, -2], [0, 0, 0, 0], [1, 2, 3, 4]], np.float32)
    scores = np.array([[0, 0, 2, 0], [0, 0, 0, 0], [1, np.nan, 3, 4]], np.float32)
    routing, weights = jax.jit(lambda *keys: route(*keys, 2))(logits, scores)
    assert routing.chosen.tolist() == [[2, 1], [0, 1], [1, 3]]
    np.testing.assert_array_equal(weights, [[1, 0], [0, 0], [np.nan, np.nan]])


@SLOW
def test_a_tokens_output_ignores_the_others_even_if_they_are_not_finite():
    network, weights = shaken("swiglu")
    x, others = normal(40, D), normal(40, D, seed=1)
    others[:5], others[20:] = x[:5], np.nan
    np.testing.assert_allclose(outputs(network, weights, others)[0][:5], outputs(network, weights, x)[0][:5], atol=1e-6)


@SLOW
def test_the_filling_of_tiles_harms_no_gradient_and_forward_mode_works():
    network, weights = shaken("formula('z / abs(z)**0.5')")
    weights.params["up"]["gate"]["bias"] *= 0
    x = normal(TOKENS, D)

    def loss(params):
        return jnp.square(network.apply(weights._replace(params=params), x)[0]).sum()

    gradient = jax.jit(jax.grad(loss))(weights.params)
    along = jax.jit(lambda params: jax.jvp(loss, (params,), (gradient,))[1])(weights.params)
    assert along == pytest.approx(sum(np.square(each).sum() for each in jax.tree.leaves(gradient)), rel=1e-4)


def test_counts_are_those_of_the_active_experts_on_any_device():
    config = model_config(f"{LLAMA}, experts=8, active=2)", "swiglu", (7,))
    dense = count(Network(model_config(f"{LLAMA[:-2]}48)", "swiglu", (7,))), 64)
    routers, expert = 2 * 16 * 8, 3 * 16 * 24
    for kernels in (Kernels(), GPU):
        counts = count(Network(config, kernels), 64)
        assert counts.params == dense.params + routers + 2 * 6 * expert
        assert counts.active_params == dense.params + routers
        assert counts.flops == dense.flops + 6 * 64 * 7 * routers
        assert counts.feed_forward_flops == dense.feed_forward_flops + 6 * 64 * 7 * routers
        assert not counts.uncounted


def test_the_products_that_run_are_little_more_than_those_that_count(monkeypatch):
    def product(chosen, rows, matrices):
        tiles = Tiles.of(chosen, 16)
        return tiles.times(tiles.pack(rows), matrices)

    monkeypatch.setattr("actbench.models.tiles.counting", lambda *_: jax.named_scope("all"))
    shapes = ((2**15, 2), "int32"), ((2**15, 2, 8), "float32"), ((16, 8, 8), "float32")
    arrays = [jax.ShapeDtypeStruct(*each) for each in shapes]
    with using(GPU):
        assert 1 < flops(jax.make_jaxpr(product)(*arrays).jaxpr) / (2**16 * 2 * 8 * 8) < 4 / 3


@SLOW
def test_budgets_match_total_and_active_parameters():
    model = "llama(width=16, depth=1, heads=2, context=7, hidden=24, experts=8, active=2)"
    plain, gated = (matched(model_config(model, arm, (7,))) for arm in ("relu", "swiglu"))
    assert gated.model_config.model.width == 16
    assert (gated.counts.params, gated.counts.active_params) == (plain.counts.params, plain.counts.active_params)
    with_gate = model_config(model, "sites(hidden=relu, gate=sigmoid)", (7,))
    with pytest.raises(InputError, match=r"its active ones differ by \+1\d.*budget.match='flops'"):
        matched(with_gate)
    assert matched(with_gate, match="flops").counts.active_params == plain.counts.active_params


@pytest.mark.parametrize(("model", "layers", "others"), [("in_linen", 1, D * D + D), ("scanned", 3, 0)])
def test_a_users_model_has_its_active_parameters_and_its_balance_loss(model, layers, others):
    network = Network(model_config(model, "prelu(per_channel=True)", (D,), D))
    expert = 2 * D * H + H + D + H
    assert (network.size, network.active_size) == tuple(others + layers * (D * E + n * expert) for n in (E, 2))
    assert network.model_config.penalties == ("balance",)
    assert [role[:3] for role in network.roles.values() if role.is_routed] == [("hidden", (-2,), (-1,))] * 2


@SLOW
def test_each_expert_is_drawn_as_a_dense_layer_is_and_muon_updates_it_alone():
    config = model_config("llama(width=32, depth=1, heads=1, context=7, hidden=128, experts=3)", "relu", (7,))
    network, weights, named = built(config)
    up, down = (named[f"blocks/0/feed_forward/{name}/kernel"] for name in ("up/gate", "down"))
    # ReLU's gain is sqrt(2), and the branch's last weights are divided by sqrt(2 * depth).
    np.testing.assert_allclose([up.std(axis=(1, 2)) * 32**0.5, down.std(axis=(1, 2)) * 128**0.5], 1, rtol=0.05)
    assert abs(np.corrcoef(up.reshape(3, -1))[0, 1:]).max() < 0.1

    gradients = jax.tree.map(lambda array: normal(*array.shape), weights.params)
    gradients["blocks"]["0"]["feed_forward"]["down"]["kernel"] *= np.array([1e-3, 1, 1e3], "f4")[:, None, None]
    optimizer = Optimizer.of(network, TRAIN.model_copy(update={"weight_decay": 0.0, "clip": None}), None).at(RATE)
    updates = jax.jit(lambda g, p: optimizer.update(g, optimizer.init(p), p)[0])(gradients, weights.params)
    values = np.linalg.svd(updates["blocks"]["0"]["feed_forward"]["down"]["kernel"], compute_uv=False)
    np.testing.assert_allclose(values / (RATE * 0.2 * math.sqrt(128)), 0.95, atol=0.3)


def test_an_observer_sees_every_choice_once_and_changes_nothing():
    network, weights = shaken("prelu(per_channel=True)")
    x, params = normal(TOKENS, D), weights.params

    @jax.jit
    def observed(x):
        seen = []

        def observer(site, z, u):
            seen.append((z, site.routing.loads, site.routing.by_expert(z)))
            return site.apply(z, u)

        with observing(observer):
            return network.apply(weights, x)[0], *seen[0]

    y, z, loads, sums = observed(x)
    chosen, up = np.argsort(-x @ params["router"]["kernel"])[:, :2], params["up"]["gate"]
    expected = np.einsum("ti,tkio->tko", x, up["kernel"][chosen]) + up["bias"][chosen]
    np.testing.assert_allclose(z, expected, atol=1e-5)
    np.testing.assert_allclose(loads, np.bincount(chosen.ravel(), minlength=E) / chosen.size, atol=1e-6)
    np.testing.assert_allclose(sums.reshape(E, H), [expected[chosen == e].sum(axis=0) for e in range(E)], atol=1e-5)
    np.testing.assert_allclose(y, outputs(network, weights, x)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("experts=2, active=3", "active=3 must be from 1 to experts=2.*hidden and router"),
        ("active=2", "Give experts=8"),
        ("experts=0", "experts should be greater than or equal to 1"),
        ("experts=4, balance=-1", "balance should be greater than or equal to 0"),
    ],
)
def test_a_mixture_that_cannot_be_is_refused(small, text, arguments, cause):
    with pytest.raises(InputError, match=cause):
        small.plan(*text, f"models={LLAMA}, {arguments})")


@SLOW
def test_tokens_per_param_counts_the_active_parameters(small, text):
    overrides = (*ONE_ARM, *text, f"models={LLAMA}, experts=8)", "train.steps=None", "train.tokens_per_param=2")
    (arm,) = small.plan(*overrides).manifest.arms
    assert arm.active_params == 1100 * 16 + 2 * (4 * 16 * 16 + 16 * 8 + 2 * 2 * 16 * 24 + 2 * 16) + 16
    assert arm.steps == math.ceil(2 * arm.active_params / (10 * 7))


@SLOW
def test_bfloat16_routes_as_float32_does_on_the_same_numbers():
    network, weights = shaken("gated(swish(learn=True))", kernels=GPU, dtype="bfloat16")
    exact = Network(dataclasses.replace(network.model_config, dtype="float32"))
    weights, x = jax.tree.map(lambda a: a.astype(jnp.bfloat16).astype("f4"), (weights, normal(200, D)))

    def gradient(network):
        def loss(params):
            return jnp.square(network.apply(weights._replace(params=params), x)[0]).sum()

        return jax.tree.leaves(jax.jit(jax.grad(loss))(weights.params))

    for ours, theirs in zip(gradient(network), gradient(exact), strict=True):
        assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)


@SLOW
def test_a_stopped_stack_continues_bit_identically(small, tmp_path):
    pack = pack_of(small, 2, [0.01, 0.003], "models=in_linen", "activations=prelu", "budget.match=none")
    assert trained(pack, tmp_path / "cut", stop_at=20)[0] is None
    for pair in zip(trained(pack, tmp_path / "whole")[0], trained(pack, tmp_path / "cut")[0], strict=True):
        assert pair[0].record.status == "done"
        assert_identical(*pair)


@SLOW
def test_each_experts_activation_is_exported_and_the_whole_model_is_refused():
    network = Network(model_config("llama(width=8, depth=1, heads=1, context=7, experts=2)", "prelu", (7,)))
    weights = jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), network.abstract_weights())
    assert [*trained_sites(network, weights)] == [f"blocks/0/feed_forward/up[{expert}]" for expert in (0, 1)]
    with pytest.raises(InputError, match="mixture of experts"):
        Llama(network, weights)


@SLOW
def test_every_layout_gives_the_run_of_one_device(small, text):
    overrides = (*ONE_ARM, *text, "models=llama(width=16, depth=1, heads=2, context=7, hidden=24, experts=4)")
    how = "activations=sites(hidden=gated(swish(learn=True)), router=sigmoid)", "train.optimizer=muon"
    forced = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "tests.models.on_devices", small.config, *overrides, *how, "train.batch_size=8"]
    command += ["train.remat=true", "train.accumulate=2"]
    process = subprocess.run(command, env=forced, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

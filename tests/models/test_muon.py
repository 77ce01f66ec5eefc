"""Muon updates each projection of a fused matrix, and each expert of a stack, as Optax does separate matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util

import actbench
from actbench.config import TrainSettings
from actbench.models import MODELS, Network
from actbench.models.kernels import Kernels
from actbench.training.optimizers import Optimizer
from tests.models.building import SMALL, model_config, normal, small_model_config
from tests.training.stopping import trained
from tests.training.test_loop import assert_identical, pack_of

RATE, D = 0.01, 4
TRAIN = TrainSettings.model_validate({"optimizer": "muon", "schedule": "constant", "warmup_steps": 0})


def gate(g, u):
    return jax.nn.silu(g) * u


def experts(x, stack):
    return jax.lax.ragged_dot(x, stack, jnp.bincount(x[:, :2].argmax(1), length=2))


def turned(y):
    first, second = jnp.split(y, 2, -1)
    return y * 0.6 + jnp.concatenate([-second, first], -1) * 0.8


def unequal(y):
    return y[:, :D] * jnp.tile(y[:, D : D + 2] * y[:, D + 2 :], 2)


def interleaved(y):
    return gate(*jnp.split(y.reshape(len(y), 2, D), 2, -1)).reshape(len(y), D)


def scanned(x, stack):
    return jax.lax.scan(lambda x, w: (gate(*jnp.split(x @ w, 2, -1)), None), x, stack)[0]


HALVES = (np.s_[:, :D], np.s_[:, D:])
OF_EACH = tuple((index, *half) for index in (0, 1) for half in HALVES)
WHOLE = (np.s_[:],)
LAYERS = {
    # The weight's shape, the layer, and the index of each matrix that it holds.
    "split": ((D, 2 * D), lambda x, w: gate(*jnp.split(x @ w + 1, 2, -1)), HALVES),
    "unequal": ((D, 2 * D), lambda x, w: unequal(x @ w), (np.s_[:, :D], np.s_[:, D : D + 2], np.s_[:, D + 2 :])),
    "interleaved": ((D, 2 * D), lambda x, w: interleaved(x @ w), (np.s_[:, [0, 1, 4, 5]], np.s_[:, [2, 3, 6, 7]])),
    "strided": ((D, 2 * D), lambda x, w: gate((y := x @ w)[:, ::2], y[:, 1::2]), (np.s_[:, ::2], np.s_[:, 1::2])),
    "transposed": ((2 * D, D), lambda x, w: gate(*jnp.split(x @ w.T, 2, -1)), (np.s_[:D], np.s_[D:])),
    "cut_first": ((D, 2 * D), lambda x, w: gate(x @ w[:, :D], x @ w[:, D:]), HALVES),
    "leading": ((2, D, D), lambda x, w: gate(*jnp.einsum("bi,sio->sbo", x, w)), (0, 1)),
    "indexed": (
        (D, 2, D),
        lambda x, w: gate((y := jnp.tensordot(x, w, 1))[:, 0], y[:, 1]),
        (np.s_[:, 0], np.s_[:, 1]),
    ),
    "scanned": ((2, D, 2 * D), scanned, OF_EACH),
    "ragged": ((2, D, D), experts, (0, 1)),
    "ragged_gate": ((2, D, 2 * D), lambda x, w: gate(*jnp.split(experts(x, w), 2, -1)), OF_EACH),
    "picked": ((2, D, D), lambda x, w: jnp.einsum("bi,bio->bo", x, w[x[:, :2].argmax(1)]), (0, 1)),
    "picked_gate": (
        (2, D, 2 * D),
        lambda x, w: gate(*jnp.split(jnp.einsum("bi,bio->bo", x, w[x[:, :2].argmax(1)]), 2, -1)),
        OF_EACH,
    ),
    "rotary": ((D, D), lambda x, w: turned(x @ w), WHOLE),
    "also_whole": ((D, D), lambda x, w: jnp.exp(y := x @ w) * jnp.tile(gate(*jnp.split(y, 2, -1)), 2), WHOLE),
}


class Layer(nnx.Module):
    def __init__(self, name):
        self.name, self.weight = name, nnx.Param(jnp.ones(LAYERS[name][0]))

    def __call__(self, x):
        return LAYERS[self.name][1](x, self.weight[...])


@pytest.fixture(autouse=True)
def models(monkeypatch):
    monkeypatch.setattr(MODELS, "own", {})

    @actbench.model
    def holding(act, in_shape, out_dim, rngs, layer="split"):
        return nnx.Sequential(act.dense(in_shape[0], D), Layer(layer), act.linear(D, out_dim))


def assert_as_separate(config, path, matrices, kernels=Kernels()):  # noqa: B008
    """Compare two steps with those of Optax on the separate matrices, whose gradients differ a hundredfold."""
    network = Network(config, kernels)
    params = network.map_params(lambda leaf: np.zeros(leaf.shape, np.float32))
    shape = traverse_util.flatten_dict(params, sep="/")[path].shape
    gradients = [normal(*shape, seed=step) for step in (0, 1)]
    for gradient in gradients:
        gradient[matrices[0]] *= 0.01

    @jax.jit
    def last_updates():
        ours, theirs = Optimizer.of(network, TRAIN, None).at(RATE), optax.contrib.muon(RATE, consistent_rms=0.2)
        apart = [np.zeros(shape, np.float32)[index] for index in matrices]
        state, their_state = ours.init(params), theirs.init(apart)
        for gradient in gradients:
            whole = network.map_params(lambda leaf: gradient if leaf.path == path else jnp.ones(leaf.shape))  # noqa: B023
            found, state = ours.update(whole, state, params)
            expected, their_state = theirs.update([gradient[index] for index in matrices], their_state, apart)
        return traverse_util.flatten_dict(found, sep="/")[path], expected

    found, expected = jax.device_get(last_updates())
    for index, update in zip(matrices, expected, strict=True):
        np.testing.assert_allclose(found[index], update, atol=1e-3 * RATE)


@pytest.mark.parametrize("family", ["transformer", pytest.param("vit", marks=pytest.mark.slow)])
def test_q_k_and_v_are_three_matrices(family):
    thirds = [np.s_[:, start : start + 8] for start in (0, 8, 16)]
    assert_as_separate(small_model_config(family, init="gpt2"), "trunk/blocks/0/attention/qkv/kernel", thirds)


QUICK = ("interleaved", "ragged_gate")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in LAYERS]
)
def test_a_users_matrices_are_told_apart_by_their_use(name):
    assert_as_separate(model_config(f"holding(layer={name})", in_shape=(6,)), "layers/1/weight", LAYERS[name][2])


@pytest.mark.parametrize("name", ["unequal", "transposed", "ragged_gate"])
@pytest.mark.slow
def test_on_a_gpu_matrices_are_stacked_and_get_the_same_updates(name):
    config = model_config(f"holding(layer={name})", in_shape=(6,))
    assert_as_separate(config, "layers/1/weight", LAYERS[name][2], Kernels(fewest_passes=True))


@pytest.mark.parametrize("family", SMALL)
def test_no_other_matrix_of_a_family_is_cut(family):
    """The small llama has one head of keys, whose rotary halves lie side by side as two projections would."""
    fused = small_model_config(family, activation="swiglu").fused
    assert list(fused) == ["trunk/blocks/0/attention/qkv/kernel"] * (family in ("transformer", "vit"))


@pytest.mark.slow
def test_only_runs_that_muon_now_treats_otherwise_get_a_signature(small):
    def treatments(*overrides):
        return small.plan("activations=relu", "tune.learning_rates=", *overrides).arms[0].workload.treatments

    assert treatments("train.optimizer=muon") == treatments("models=holding") == ()
    assert treatments("train.optimizer=muon", "models=holding") == ("separate projections",)
    assert treatments("train.optimizer=muon", "models=holding(layer=ragged)") == ("routed matrices",)


@pytest.mark.slow
def test_a_stack_of_runs_with_a_fused_matrix_continues_bit_identically(small, tmp_path):
    pack = pack_of(small, 2, [0.01, 0.003], "train.optimizer=muon", "models=holding(layer=interleaved)")
    whole, _ = trained(pack, tmp_path / "whole")
    trained(pack, tmp_path / "cut", stop_at=20)
    continued, steps = trained(pack, tmp_path / "cut")
    assert steps == [30, 40]
    for pair in zip(whole, continued, strict=True):
        assert_identical(*pair)

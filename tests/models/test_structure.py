"""What models declare: sites, blocks, the head, parameter roles and penalties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import actbench
from actbench.models import MODELS, Network
from actbench.models.rewriting import recomputed
from tests.models.building import SMALL, model_config, small_model_config
from tests.models.test_large_runs import Step, assert_close, first_job
from tests.small import ONE_ARM

MATRIX = ((0,), (1,))


def hidden_matrices(network):
    """The axes of each hidden matrix's inputs and outputs, counted from the first."""
    ranks = {leaf.path: len(leaf.shape) for leaf in network.leaves}
    return {
        path: tuple(tuple(ranks[path] + axis for axis in axes) for axes in (role.inputs, role.outputs))
        for path, role in network.roles.items()
        if role.kind == "hidden"
    }


@pytest.mark.parametrize("arguments", ["", "tied=False"])
def test_a_transformer_keeps_its_embeddings_head_and_norms_out(arguments):
    found = hidden_matrices(Network(small_model_config("transformer", arguments, "gated(prelu(per_channel=True))")))
    layers = ("attention/qkv", "attention/out", "feed_forward/up/gate", "feed_forward/up/value", "feed_forward/down")
    assert found == {f"trunk/blocks/0/{layer}/kernel": MATRIX for layer in layers}


def test_a_convolution_is_a_matrix_of_its_window_and_channels():
    found = hidden_matrices(Network(small_model_config("cnn", dtype="bfloat16")))
    assert found == {f"hidden/{layer}/gate/kernel": ((0, 1, 2), (3,)) for layer in (0, 1)}
    assert hidden_matrices(Network(small_model_config("linear"))) == {}


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize("model", ["scanned", "linen_scanned"])
def test_scanned_layers_are_separate_matrices(model):
    network = Network(model_config(model, "tanh", (6,)))
    shapes = {leaf.path: leaf.shape for leaf in network.leaves}
    found = {shapes[path]: axes for path, axes in hidden_matrices(network).items()}
    assert found == {(6, 32): MATRIX, (3, 32, 32): ((1,), (2,))}


def test_roles_follow_from_the_computation_whatever_the_names(monkeypatch):
    class Net(nnx.Module):
        def __init__(self, act, out_dim, rngs):
            self.a, self.positions = nnx.Embed(out_dim, 8, rngs=rngs), nnx.Param(jnp.zeros((6, 8)))
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
            self.head, self.site = nnx.Param(jnp.ones((12, 8))), act(12)
            self.hidden = nnx.Linear(12, out_dim, rngs=rngs)

        def __call__(self, tokens):
            x = self.attention(self.a(tokens) + self.positions[...][None])
            return self.hidden(self.site(x @ self.head[...].T))

    monkeypatch.setattr(MODELS, "own", {})

    @actbench.model
    def misnamed(act, in_shape, out_dim, rngs, context=6):
        return Net(act, out_dim, rngs)

    projections = {f"attention/{name}/kernel": ((0,), (1, 2)) for name in ("query", "key", "value")}
    found = hidden_matrices(Network(model_config("misnamed", in_shape=(6,))))
    assert found == projections | {"attention/out/kernel": ((0, 1), (2,)), "head": ((1,), (0,))}


@pytest.mark.parametrize("family", SMALL)
def test_a_built_in_familys_roles_need_no_trace_and_agree_with_one(family, monkeypatch):
    network = Network(small_model_config(family, activation="swiglu"))
    with monkeypatch.context() as patch:
        patch.setattr(network, "forward", lambda *_, **__: pytest.fail("the model was traced"))
        declared = hidden_matrices(network), network.vectors
    network.structure.has_head = False
    undeclared = Network(network.model_config)
    assert declared == (hidden_matrices(undeclared), undeclared.vectors)


def test_a_model_declares_its_sites_blocks_and_head():
    structure = Network(model_config("llama(width=8, depth=2, heads=2, hidden=12, context=6)", in_shape=(6,))).structure
    block = [("norm", 8), ("gate", 8), ("norm", 8), ("hidden", 12)]
    sites = [*((*site, number) for number in (0, 1) for site in block), ("norm", 8, None)]
    assert [site[:3] for site in structure.sites] == sites
    assert (structure.blocks, structure.has_head, structure.roles["tokens/table"].kind) == (2, True, "embedding")
    sites = Network(model_config("mlp(width=(5, 7))")).structure.sites
    assert [site[:3] for site in sites] == [("hidden", 5, None), ("hidden", 7, None)]


@pytest.mark.usefixtures("plugin")
def test_beside_declared_layers_only_a_bare_array_is_traced():
    layers = {f"blocks/{block}/layers/{layer}/gate/kernel": MATRIX for block in (0, 1) for layer in (0, 1)}
    found = hidden_matrices(Network(model_config("declared", in_shape=(6,))))
    assert found == layers | {"embed/kernel": ((0,), (1, 2)), "bare": ((1,), (0,))}


@pytest.mark.usefixtures("plugin")
def test_a_linen_models_layers_declare_their_roles(monkeypatch):
    network = Network(model_config("linen_declared", in_shape=(7,)))
    monkeypatch.setattr(network, "forward", lambda *_, **__: pytest.fail("the model was traced"))
    blocks = {f"stored/params/block{index}/gate.kernel": MATRIX for index in (0, 1)}
    assert hidden_matrices(network) == blocks | {"stored/params/mix/kernel": ((0, 1), (2,))}


def test_remat_recomputes_a_declared_block_whole(small, plugin):
    """Each of the two blocks has two sites, so a cut after every site would make four pieces."""
    step = Step(*first_job(small, f"plugins={plugin}", "models=declared"))
    x = step.batch[0]
    traced = jax.make_jaxpr(lambda x: step.network.apply(step.weights, x)[0])(x)
    equations = jax.make_jaxpr(recomputed(traced))(x).eqns
    assert sum("prevent_cse" in equation.params for equation in equations) == 2
    assert_close(step(remat=True), step())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "train"), [("", {}), ("", {"remat": True, "accumulate": 2}), ("mirrored", {"remat": True})]
)
def test_a_penalty_adds_its_gradient_once_and_leaves_the_reported_loss(small, plugin, loss, train):
    overrides = f"plugins={plugin}", f"train.loss={loss}"
    plain, penalized = (Step(*first_job(small, *overrides, f"models=declared(penalty={p})")) for p in (0, 3))

    def penalty(params):
        module = plain.network.module(plain.weights._replace(params=params))
        x = plain.batch[0]
        return 3 * jnp.square(module.blocks(module.embed(x).reshape(len(x), -1) @ module.bare[...].T)).mean()

    size, of_size = jax.jit(jax.value_and_grad(penalty))(plain.weights.params)
    (loss, plain_aux), of_loss = plain()
    (total, aux), gradient = penalized(**train)
    assert (size > 0.01, plain_aux.unpenalized) == (True, None)
    assert_close((total, aux.unpenalized, gradient), (loss + size, loss, jax.tree.map(np.add, of_loss, of_size)))


@pytest.mark.slow
@pytest.mark.parametrize("of_logits", [False, True])
def test_a_penalty_survives_the_loss_in_pieces(small, text, plugin, monkeypatch, of_logits):
    model = f"models=linen_declared(penalty=3, of_logits={of_logits})"
    step = Step(*first_job(small, *text, f"plugins={plugin}", model))
    (total, aux), _ = in_pieces = step(remat=True)
    monkeypatch.setattr("actbench.training.step._LARGE_VOCABULARY", np.inf)
    assert total > aux.unpenalized
    assert_close(in_pieces, step())


@pytest.mark.slow
def test_a_penalty_changes_training_and_no_reported_loss(small, plugin):
    models = "models=declared(penalty=0),declared(penalty=100)"
    one_batch = ("train.batch_size=96", "train.steps=2", "train.eval_every=1", "train.select=last")
    study = small.run(*ONE_ARM, f"plugins={plugin}", models, "seeds=1", *one_batch).study
    plain, penalized = (study.runs[arm.swap.run_id(1)] for arm in study.manifest.arms)
    assert (penalized.initial_loss, penalized.initial_val) == (plain.initial_loss, plain.initial_val)
    assert penalized.curves.train_loss[0] == pytest.approx(plain.curves.train_loss[0], rel=1e-5)
    assert penalized.curves.train_loss[0] == pytest.approx(penalized.initial_loss, rel=1e-5)
    assert penalized.curves.train_loss[1] != pytest.approx(plain.curves.train_loss[1], rel=1e-4)


def test_a_penalty_far_above_the_loss_is_no_divergence_and_one_that_overflows_is(small, plugin):
    models = "models=declared(penalty=1e6),declared(penalty=1e39)"
    study = small.run(*ONE_ARM, f"plugins={plugin}", models, "seeds=1", "train.steps=10").study
    large, overflowing = (study.runs[arm.swap.run_id(1)] for arm in study.manifest.arms)
    assert (large.status, large.spikes, overflowing.status, overflowing.diverged_step) == ("done", 0, "diverged", 0)
    assert max(large.final_loss, *large.curves.train_loss) < 2 * np.log(3)

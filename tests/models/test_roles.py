"""Which arrays Muon gets, in built-in families and in users' models."""

import jax.numpy as jnp
import pytest
from flax import nnx

import actbench
from actbench.models import MODELS, Network
from actbench.models.roles import hidden_matrices
from tests.models.building import model_config, small_model_config

MATRIX = ((0,), (1,))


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

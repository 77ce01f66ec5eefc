"""The `convnext` family beside the ConvNeXt of `transformers`."""

import jax
import numpy as np
import pytest
import torch
import transformers

from actbench.models import Network
from actbench.training.cpu import TO_PATCHES
from tests.models.building import model_config, normal

BLOCK = {"dwconv": "depthwise", "layernorm": "norm", "pwconv1": "feed_forward/up/gate", "pwconv2": "feed_forward/down"}


@pytest.mark.usefixtures("quick_compilation")
def test_the_same_weights_give_the_same_logits():
    """Every array is random and large, the layer scales too, so that a mistake in any of them shows."""
    depths, rng = (1, 2, 1), np.random.default_rng(0)
    network = Network(model_config("convnext(width=6, depth=4, stages=(1, 2, 1), patch=4)", "gelu", (32, 48, 3), 5))
    params = network.map_params(lambda leaf: np.float32(rng.normal(len(leaf.shape) == 1, 0.3, leaf.shape)))
    weights = jax.jit(network.init)(jax.random.key(0), network.model_config.hyperparameters())._replace(params=params)
    arrays = network.named(weights)

    layers = {"embeddings.patch_embeddings": "stages/0/first", "embeddings.layernorm": "stages/0/second"}
    tensors = {}
    for stage, depth in enumerate(depths):
        for index, ours in enumerate(("first", "second") if stage else ()):
            layers[f"encoder.stages.{stage}.downsampling_layer.{index}"] = f"stages/{stage}/{ours}"
        for block in range(depth):
            theirs, ours = f"encoder.stages.{stage}.layers.{block}", f"stages/{stage}/blocks/{block}"
            layers |= {f"{theirs}.{name}": f"{ours}/{path}" for name, path in BLOCK.items()}
            tensors[f"convnext.{theirs}.layer_scale_parameter"] = arrays.pop(f"{ours}/scale")
    layers = {f"convnext.{name}": path for name, path in layers.items()}
    for name, path in (layers | {"convnext.layernorm": "norm", "classifier": "head"}).items():
        weight = arrays.pop(f"{path}/kernel" if f"{path}/kernel" in arrays else f"{path}/scale")
        tensors[f"{name}.weight"] = weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T
        tensors[f"{name}.bias"] = arrays.pop(f"{path}/bias")
    assert not arrays

    config = transformers.ConvNextConfig(
        num_stages=3, hidden_sizes=[6, 12, 24], depths=list(depths), num_labels=5, layer_norm_eps=1e-6
    )
    model, x = transformers.ConvNextForImageClassification(config).eval(), normal(2, 32, 48, 3)
    model.load_state_dict({name: torch.tensor(array.copy()) for name, array in tensors.items()})
    expected = model(torch.tensor(x).permute(0, 3, 1, 2)).logits.detach().numpy()
    for apply in (network.apply, lambda *args: TO_PATCHES.call(network.apply, *args)):
        np.testing.assert_allclose(jax.jit(apply)(weights, x)[0], expected, atol=2e-5 * np.abs(expected).max())

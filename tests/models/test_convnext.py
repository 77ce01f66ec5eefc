"""ConvNeXt's layout. tests/extras/pytorch compares its outputs with those of `transformers`."""

import jax
import numpy as np
import pytest

from actbench.models import Network
from tests.models.building import built, matched, model_config, normal, outputs


def test_the_papers_smallest_model_has_its_known_size():
    tiny = model_config("convnext(width=96, depth=18, stages=(3, 3, 9, 3))", "gelu", (224, 224, 3), 1000)
    assert Network(tiny).size == 28_589_128
    assert tiny.abstract_model[1].blocks == 18


@pytest.mark.parametrize(
    ("in_shape", "stem"), [((8, 8, 1), (1, 1)), ((27, 33, 3), (2, 2)), ((40,), (2,)), ((99, 2), (4,))]
)
def test_the_stem_suits_the_input(in_shape, stem):
    network = Network(plan := model_config("convnext(depth=2)", in_shape=in_shape))
    assert network.abstract_weights().params["stages"]["0"]["first"]["kernel"].shape[:-2] == stem
    assert jax.eval_shape(network.apply, network.abstract_weights(), plan.inputs(3))[0].shape == (3, 10)


def test_a_gated_arm_has_two_thirds_of_the_bottleneck():
    match = matched(model_config("convnext(width=12, depth=2, bias=False)", "swiglu", (8, 8, 1)))
    assert (match.model_config.model.width, match.params_mismatch) == (32, 0)


@pytest.mark.slow
def test_a_dropped_path_skips_a_whole_block_for_an_example():
    network, weights, _ = built(model_config("convnext(width=4, depth=2, drop_path=0.25, layer_scale=1)"))
    found = outputs(network, weights, np.repeat(normal(1, 40), 400, axis=0), train=True)[0]
    _, counts = np.unique(found[:, 0].round(4), return_counts=True)
    assert sorted(counts) == pytest.approx([100, 300], abs=30)

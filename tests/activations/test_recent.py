"""The activations of recent language models: what they learn, and their gradients in a model."""

import jax
import numpy as np
import pytest

from actbench.activations import Knob
from actbench.resolve import resolve
from tests.training.test_probes import Subject

LEARNED = {
    "xielu": {"p": Knob(0.8, 0), "n": Knob(0.8, 0.5)},
    "xiprelu": {"p": Knob(0.8, 0), "n": Knob(0.8, 0)},
    **{name: dict.fromkeys(("w0", "w1", "w2"), Knob(1 / 3)) | {"b": Knob(0)} for name in ("polyrelu", "polynorm")},
}
RECENT = [*LEARNED, "leaky_relu2", "clamped_swiglu", "situ_glu", "drelu"]


@pytest.mark.parametrize("name", RECENT)
def test_it_learns_what_its_source_learns(name):
    activation = resolve(name)
    assert {key: activation.definition.knobs[key] for key in activation.learned} == LEARNED.get(name, {})


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("text", ["xielu", "polynorm(per_channel=True)", "clamped_swiglu"])
def test_every_weight_and_learned_knob_gets_a_gradient_in_bfloat16(small, text):
    subject = Subject(small, f"activations={text}", "train.dtype=bfloat16", "budget.match=none")
    weights = subject.network.from_named(subject.draw())

    def loss(params):
        return (subject.network.apply(weights._replace(params=params), subject.data.x)[0] ** 2).mean()

    gradients = jax.tree.leaves(jax.jit(jax.grad(loss))(weights.params))
    assert len(subject.network.knob_paths) == 2 * len(resolve(text).learned)
    assert all(np.isfinite(gradient).all() and gradient.any() for gradient in gradients)

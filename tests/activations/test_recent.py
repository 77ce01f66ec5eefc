"""The activations of recent language models in a model, and their names in configs that are older than they are."""

import jax
import numpy as np
import pytest

from actbench import get_activation
from actbench.activations import ACTIVATIONS, Knob
from actbench.config import load_config
from actbench.errors import InputError
from actbench.plugins import load_plugins
from actbench.resolve import resolve
from actbench.study.sweep import resolve_candidates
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


def test_a_config_may_go_on_using_such_a_name_as_a_label(small):
    def candidates(*overrides):
        return resolve_candidates(load_config(small.config, overrides).settings)

    assert {name for name, found in ACTIVATIONS.builtin.items() if not found.reserved} == set(RECENT)
    relu, own = candidates('activations=relu, elu(name="xielu")', "baselines=xielu")
    assert (relu.baseline, own.baseline, own.activation.identity["name"]) == (False, True, "elu")
    with pytest.raises(InputError, match="is taken"):
        candidates('activations=xielu, elu(name="xielu")')


def test_a_plugin_or_a_knob_may_go_on_having_such_a_name(tmp_path, request):
    assert get_activation('formula("leaky_relu2 * z + xielu", leaky_relu2=3, xielu=1)')(2.0) == 7
    assert get_activation('formula("leaky_relu2(z, 0.25)")')(-2.0) == 0.25
    with pytest.raises(InputError, match=r"xielu learns its knobs\. Write out"):
        resolve('formula("xielu(z)")')
    request.addfinalizer(lambda: load_plugins([]))
    (file := tmp_path / "own.py").write_text("import actbench\n@actbench.activation\ndef drelu(z):\n    return 2 * z")
    load_plugins([file])
    assert get_activation("drelu")(-1.0) == -2

"""A user's name hides a built-in one, and only a name that could mean two arms is refused."""

import pytest

from actbench import get_activation
from actbench.config import load_config
from actbench.errors import InputError
from actbench.plugins import load_plugins
from actbench.resolve import resolve
from actbench.study.sweep import resolve_candidates


@pytest.fixture
def candidates(small):
    return lambda *overrides: resolve_candidates(load_config(small.config, overrides).settings)


@pytest.mark.parametrize("name", ["gelu", "xielu"])
def test_a_label_hides_a_built_in_among_the_baselines(candidates, name):
    relu, own = candidates(f'activations=relu, elu(name="{name}")', f"baselines={name}")
    assert (relu.baseline, own.baseline, own.activation.identity["name"]) == (False, True, "elu")


def test_a_label_comes_before_an_arm_that_computes_the_built_in_of_that_name(candidates):
    arms = 'activations=swish(name="plain"), formula("z * tanh(beta * z)", beta=1, name="swish")'
    plain, own = candidates(arms, "baselines=swish", 'tune.knobs={"swish": {"beta": [0.5, 4]}}')
    assert (plain.baseline, dict(plain.ranges)) == (False, {})
    assert (own.baseline, dict(own.ranges)) == (True, {"beta": (0.5, 4)})


@pytest.mark.parametrize(
    "arms",
    [
        'xielu, elu(name="xielu")',
        'formula("z^2", name="gelu"), gelu',
        'formula("z^2", name="a"), formula("z^3", name="a")',
        'gated(mish), gated(relu(name="mish"))',
    ],
)
def test_two_arms_cannot_have_one_label(candidates, arms):
    with pytest.raises(InputError, match="is taken by another arm"):
        candidates(f"activations={arms}")


def test_a_knob_may_have_the_name_of_a_built_in():
    assert get_activation('formula("leaky_relu2 * z + xielu", leaky_relu2=3, xielu=1)')(2.0) == 7
    assert get_activation('formula("leaky_relu2(z, 0.25)")')(-2.0) == 0.25
    with pytest.raises(InputError, match=r"xielu learns its knobs\. Write out"):
        resolve('formula("xielu(z)")')


@pytest.mark.parametrize("name", ["relu", "drelu"])
def test_a_plugin_hides_a_built_in_until_it_is_unloaded(tmp_path, request, name):
    request.addfinalizer(lambda: load_plugins([]))
    (file := tmp_path / "own.py").write_text(f"import actbench\n@actbench.activation\ndef {name}(z):\n    return 2 * z")
    load_plugins([file])
    assert get_activation(name)(-1.0) == -2
    load_plugins([])
    assert resolve(name)(-1.0) == 0

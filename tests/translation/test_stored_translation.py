"""A stored translation is validated and evaluated without PyTorch."""

import sys

import jax
import numpy as np
import pydantic
import pytest

import actbench
from actbench.records.translation import Translation
from actbench.report.privacy import Redactor
from actbench.resolve import resolve
from actbench.specs import parse_spec
from actbench.translation import Imports

SPELLING = "torch('mine.py:Step', slope=2)"
STEP = {
    "name": "Step",
    "spelling": SPELLING,
    "inputs": ["z"],
    # a * sign(z), whose backward pass gives z the gradient a * cos(z)
    "nodes": [
        *(["input", "z"], ["knob", "a"], ["sign", 0], ["mul", 1, 2], ["input", "cotangent"]),
        *(["cos", 0], ["mul", 1, 5], ["mul", 4, 6], ["mul", 4, 2]),
    ],
    "value": 3,
    "gradients": {"z": 7, "a": 8},
    "parameters": {"a": {"start": 2.0, "per_channel": True}},
}


@pytest.fixture(autouse=True)
def no_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


def stored(text=SPELLING, **changes):
    return resolve(text, Imports(None, [Translation.model_validate(STEP | changes)]))


def test_the_stored_backward_pass_is_the_derivative():
    activation, z = stored('torch( "mine.py:Step",slope=2 )'), np.array([-1.0, 0.5], np.float32)
    assert activation(z).tolist() == [-2, 2]
    assert activation.knob_shape("a", 2) == (2,)
    np.testing.assert_allclose(jax.vmap(jax.grad(activation))(z), 2 * np.cos(z), rtol=1e-6)
    np.testing.assert_allclose(jax.vmap(jax.grad(jax.grad(activation)))(z), -2 * np.sin(z), rtol=1e-6)
    assert jax.grad(lambda a: activation(z, a=a).sum())(np.ones(2)).tolist() == [-1, 1]
    assert activation(z.astype(jax.numpy.bfloat16)).dtype == jax.numpy.bfloat16


def test_the_identity_is_the_graph_and_the_starts_alone():
    identity = stored().identity
    assert stored("other", spelling="other", name="Other", files={"a.py": "0"}).identity == identity
    assert stored(gradients={"z": 4, "a": 8}).identity != identity
    assert stored(parameters={"a": {"start": 1.0, "per_channel": True}}).identity != identity
    assert stored(parameters={"a": {"start": 2.0}}).identity != identity


@pytest.mark.parametrize(
    "node",
    [["sign", 2], ["sign", -1], ["sign", 0.5], ["sign", "z"], ["input", "g"], ["knob", "b"], ["const"], [], ["a b", 0]],
)
def test_a_malformed_node_is_refused_on_reading(node):
    with pytest.raises(pydantic.ValidationError):
        Translation.model_validate(STEP | {"nodes": [*STEP["nodes"][:2], node, *STEP["nodes"][3:]]})


@pytest.mark.parametrize("node", [["eval", 0], ["sign", 0, 1]])
def test_only_known_operators_are_evaluated(node):
    with pytest.raises(actbench.InputError, match="an operator that this version lacks"):
        stored(nodes=[*STEP["nodes"][:2], node, *STEP["nodes"][3:]])


def test_a_reader_runs_no_file_that_a_folder_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.py").write_text("open('ran', 'w').close()")
    with pytest.raises(actbench.InputError, match="the study folder lacks its translation"):
        stored('torch("other.py:Step")')
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_names_the_command_that_installs_it():
    for attempt in (lambda: resolve(SPELLING), lambda: actbench.from_torch(abs)):
        with pytest.raises(actbench.InputError, match=r"pip install 'PATH\[torch\]'"):
            attempt()


@pytest.mark.parametrize("text", ["torch", "torch(3)", 'torch("mine.py")', 'torch(":QELU")', "torch(mine.py:QELU)"])
def test_a_misspelled_import_shows_the_form(text):
    with pytest.raises(actbench.InputError, match=r'torch\("mine.py:QELU", alpha=0.5\)'):
        resolve(text)


def test_a_published_spelling_has_no_path():
    spelling = Redactor().spelling
    assert spelling('gated(torch("/home/me/mine.py:QELU", a=1))') == "gated(torch('<plugin 1>:QELU', a=1))"
    assert spelling('torch("lab.acts:QELU")') == "torch('<plugin 2>:QELU')"
    assert spelling('torch("torch.nn:Mish")') == 'torch("torch.nn:Mish")'


def test_the_text_of_a_spec_reads_back_as_that_spec():
    spec = parse_spec("""torch("a'b.py:F", (1,), z=none, y={"k": [1e999, -2]}, x=f(true))""")
    assert parse_spec(spec.text) == spec

"""Any spelling of an activation, a model, an optimiser or a tokenizer gives a result or an InputError."""

import json
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from actbench import InputError, hub
from actbench.activations.catalogue import ACTIVATIONS
from actbench.config.settings import TrainSettings
from actbench.data.tokenizers import find_tokenizer
from actbench.models import MODELS, resolve_model
from actbench.plugins import FunctionRegistry
from actbench.resolve import resolve
from actbench.specs import Spec, parse_spec, split_list
from actbench.training import optimizers
from tests.fuzz.values import LITERALS, NUMBERS, WORDS, damaged, examples, filled, joined

VALUES = st.one_of(NUMBERS, NUMBERS, LITERALS)
ROOT = Path(__file__).parent


@pytest.fixture(autouse=True)
def empty_hub(monkeypatch):
    monkeypatch.setattr(hub, "_download", lambda *_: None)


def calls(name, keys, *others):
    keywords = [filled([f"{key}={{}}" for key in keys], VALUES)] * 3 if keys else []
    return joined(st.one_of(*keywords, *others, VALUES), f"{name}({{}})", most=2)


FLAGS = st.sampled_from(["learn=True", "per_channel=True", "learn=[a]"]) | filled(["learn={}", "name={}"], VALUES)
RANGES = filled(["ranges=dict(a=({}, {}))", "ranges={{'a': {}}}", "ranges={}"], VALUES, VALUES)
PLAIN = st.sampled_from(sorted(ACTIVATIONS.builtin)).flatmap(
    lambda name: calls(name, [*ACTIVATIONS.builtin[name].knobs, *ACTIVATIONS.builtin[name].options], FLAGS)
) | filled(["formula('z * a', a={}, {})", "formula('silu(g) * u * a', a={}, {})"], NUMBERS, RANGES | FLAGS)


@examples(150)
@given(damaged(PLAIN | filled(["gated({})", "gated({!r})", "gated({}, {})"], PLAIN, FLAGS)))
def test_an_activation_is_refused_or_has_an_identity_that_spaces_do_not_change(text):
    try:
        identity = resolve(text).identity
    except InputError:
        return
    assert json.dumps(identity, allow_nan=False) == json.dumps(resolve(f" {text} ").identity)


def model_calls(name):
    return calls(name, [*MODELS.builtin[name].parameters, "init"]) | filled(["llama(pretrained={})"], WORDS)


@examples(150)
@given(damaged(st.sampled_from(sorted(MODELS.builtin)).flatmap(model_calls)))
def test_a_model_is_refused_or_is_the_same_with_every_argument_written_out(text):
    try:
        model = resolve_model(text, root=ROOT)
    except InputError:
        return
    derived = model.family.derived  # A size that is derived from the largest width may be beyond what can be written.
    assume(all(model.arguments[name] < 2**31 for name in derived if type(model.arguments[name]) is int))
    written = ", ".join(f"{name}={value!r}" for name, value in model.arguments.items())
    assert resolve_model(f"{model.family.name}({written})").identity == model.identity
    assert model.init is None or isinstance(model.init, str)


def lion(learning_rate, b1=0.9, weight_decay=0.0):
    """Stands for a user's optimiser."""


@examples(60)
@given(damaged(st.sampled_from(["lion", "sgd"]).flatmap(lambda name: calls(name, ["b1", "weight_decay", "other"]))))
def test_an_optimiser_is_refused_or_gets_only_arguments_that_it_has(text):
    registry = FunctionRegistry("optimizer", "learning_rate")
    registry.register(lion)
    train = TrainSettings.model_validate({}).model_copy(update={"optimizer": text})
    with mock.patch.object(optimizers, "OWN_OPTIMIZERS", registry):
        try:
            bound = optimizers.resolve_optimizer(train)
        except InputError:
            return
    assert bound.arguments.keys() <= {"b1", "weight_decay"} if bound else text == "sgd"


NAMES = st.sampled_from(["bytes", "bpe", "a/b", "a.json", "", ".", "~nobody-here/a", "a" * 300, "a/" * 3000])


@examples(60)
@given(damaged(NAMES | calls("bpe", ["vocab", "size"])))
def test_a_tokenizer_is_refused_or_has_room_for_every_byte(text):
    try:
        tokenizer = find_tokenizer(text, ROOT)
    except InputError:
        return
    assert 256 <= tokenizer.size <= 2**21


ARGUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3).map(tuple),
    max_leaves=5,
)


@examples(60)
@given(st.lists(st.tuples(ARGUMENTS, ARGUMENTS), min_size=1, max_size=3))
def test_spellings_that_python_prints_are_split_and_read_as_they_were(pairs):
    text = ", ".join(f"f({first!r}, key={second!r})" for first, second in pairs)
    assert list(map(parse_spec, split_list(text))) == [Spec("f", (first,), {"key": second}) for first, second in pairs]

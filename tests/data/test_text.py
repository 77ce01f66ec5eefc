import unicodedata
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest

from actbench.errors import InputError
from actbench.tasks.metrics import example_count, summarise

TEXT = "".join(np.random.default_rng(0).choice(list("abcdé \n"), 200))


def decode(dataset, tokens):
    return "".join(dataset.classes[token] for token in np.ravel(tokens) if token >= 0)


@pytest.mark.parametrize("context", [1, 7, 40, 64])
def test_held_out_passages_are_scored_once_whatever_the_context(load_file, context):
    whole = load_file("a.txt", TEXT)
    dataset = whole.for_context(context)
    data = dataset.training
    assert (decode(dataset, data.val.y), decode(dataset, dataset.test.y)) == (TEXT[120:160], TEXT[160:])
    assert decode(dataset, data.val.x)[:40] == TEXT[119:159]
    assert (data.in_shape, data.task.out_dim, data.sample.x.shape) == ((context,), 7, (119 // context, context))
    assert TEXT[1:].startswith(decode(dataset, data.sample.y))
    assert (data.fingerprint, dataset.test_fingerprint) == (whole.training.fingerprint, whole.test_fingerprint)

    columns, counts = data.task.scores(data.task.constant_outputs(data.val.y), data.val.y), Counter(TEXT[:120])
    expected = np.mean([-np.log(counts[character] / 120) for character in TEXT[120:160]])
    assert (summarise(columns, ["loss"])["loss"], example_count(columns)) == (pytest.approx(expected), 40)


def test_training_windows_start_anywhere_and_end_before_validation(load_file):
    dataset = load_file("a.txt", TEXT).for_context(8)
    data = dataset.training
    x, y = data.gather(jnp.asarray(data.train.x), jnp.asarray(data.train.y), jnp.array([3, data.n_train - 1]))
    assert decode(dataset, data.inputs(x)) == TEXT[3:11] + TEXT[111:119]
    assert decode(dataset, y) == TEXT[4:12] + TEXT[112:120]


def test_the_vocabulary_is_the_training_texts(load_file):
    plain, marked = load_file("a.txt", TEXT), load_file("a.txt", TEXT[:190] + "!!" + TEXT[192:])
    assert (marked.classes, marked.training.fingerprint) == (plain.classes, plain.training.fingerprint)
    assert decode(marked, marked.test.y) == TEXT[160:190] + TEXT[192:]
    assert marked.test.x.min() >= 0
    assert "2 of the 40 test characters, such as '!'" in marked.warnings[0]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("\ufeff" + TEXT.replace("\n", "\r\n"), "utf-8"),
        (unicodedata.normalize("NFD", TEXT), "utf-8"),
        (TEXT, "utf-16"),
        (TEXT, "cp1252"),
    ],
    ids=["windows", "decomposed", "utf-16", "cp1252"],
)
def test_other_ways_to_save_the_text(load_file, content, encoding):
    saved = load_file("b.txt", content.encode(encoding), encoding=encoding)
    assert saved.training.fingerprint == load_file("a.txt", TEXT).training.fingerprint


@pytest.mark.parametrize(
    ("content", "context", "message"),
    [
        (TEXT.encode("cp1252"), 8, "set data.encoding"),
        ("abc".encode("utf-16-le"), 8, "set data.encoding"),
        ("", 8, "has 0 characters"),
        (TEXT, None, "needs a language model"),
        (TEXT, 120, "allows 1 to 119"),
    ],
    ids=["cp1252", "utf-16", "empty", "no context", "long context"],
)
def test_bad_text(load_file, content, context, message):
    with pytest.raises(InputError, match=message):
        load_file("a.txt", content).for_context(context)

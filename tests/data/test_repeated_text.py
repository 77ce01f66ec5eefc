"""Held-out text that repeats an earlier split is not scored."""

from pydoc_data.topics import topics

import numpy as np
import pytest

from actbench.data import cache, repeated_text
from actbench.data.tokens import dataset as token_data
from actbench.errors import InputError
from tests.data.test_tokenising import bytes_of, lines, texts_of
from tests.data.test_tokens import bare, tokens_of

JOINED = "\n".join(topics.values())
EACH_LINE_ONCE = "\n".join(dict.fromkeys(JOINED.splitlines()))


def is_new(own, earlier, length):
    """By brute force, whether each item of `own` lies in no passage that one of the `earlier` sequences has."""
    wanted = {own[start : start + length] for start in range(len(own) - length + 1)}
    known = wanted.intersection(each[start : start + length] for each in earlier for start in range(len(each)))
    new = np.ones(len(own), bool)
    for start in range(len(own)):
        if own[start : start + length] in known:
            new[start : start + length] = False
    return new


def scored(split):
    targets = np.asarray(split.y)
    return targets[targets >= 0].tolist()


def prose(rng, size):
    return "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz "), size))


@pytest.mark.parametrize("text", [JOINED, EACH_LINE_ONCE], ids=["joined", "each line once"])
def test_pythons_reference_is_scored_without_its_repeats(load_file, text):
    settings = {"split": "auto", "val_fraction": 0.05, "test_fraction": 0.05}
    characters = load_file("a.txt", text, **settings).for_context(32)
    tokens = load_file("a.txt", text, tokenizer="bytes", **settings).for_context(32)
    size = -(-len(text) // 20)
    parts = [text[: -2 * size], text[-2 * size : -size], text[-size:]]
    encoded, alphabet = [b"\xff" + part.encode() for part in parts], set(parts[0])
    for index, name in ((1, "val"), (2, "test")):
        new = is_new(parts[index], parts[:index], 32)
        assert 0.02 < 1 - new.mean() < 0.8
        expected = [each for each, keep in zip(parts[index], new, strict=True) if keep and each in alphabet]
        assert [characters.classes[token] for token in scored(characters.splits[name])] == expected
        assert f"{1 - new.mean():.1%} of the {'validation' if name == 'val' else name} text" in characters.split_note
        new = is_new(encoded[index], encoded[:index], 32)
        assert scored(tokens.splits[name]) == np.frombuffer(encoded[index], np.uint8)[1:][new[1:]].tolist()
        assert bytes_of(tokens, name) == pytest.approx(new[1:].sum())
    assert not any("repeat" in warning for warning in (*characters.warnings, *tokens.warnings))


@pytest.mark.parametrize("length", [1, 5, 16, 48])
def test_repeats_are_found_at_any_alignment_however_the_work_is_divided(rng, monkeypatch, length):
    for name, value in (("_READ", 97), ("_BLOCK", 23), ("_MOST_INDEXED", 500)):
        monkeypatch.setattr(repeated_text, name, value)
    splits = {name: rng.integers(3000 // length + 2, size=700) for name in ("train", "val", "test")}
    for target, source in (("val", "train"), ("test", "train"), ("test", "val"), ("test", "test")) * 2:
        size = length + rng.integers(-1, 3)
        to, start = rng.integers(700 - size, size=2)
        splits[target][to : to + size] = splits[source][start : start + size]
    splits["test"][-length:] = splits["train"][:length]
    found, tuples = repeated_text.find_repeats(splits, length), [tuple(each.tolist()) for each in splits.values()]
    for index, name in ((1, "val"), (2, "test")):
        expected = is_new(tuples[index], tuples[:index], length)
        assert np.array_equal(~repeated_text.is_within(found[name], np.arange(700)), expected)


def test_a_sequence_and_its_mirror_image_are_told_apart():
    """Thue and Morse's sequence collides with its complement under the usual polynomial hash."""
    sequence = np.bitwise_count(np.arange(1024)) % 2
    assert not len(repeated_text.find_repeats({"train": sequence, "val": 1 - sequence}, 1024)["val"])


@pytest.mark.parametrize("context", [1, 7, 64])
def test_windows_of_supplied_shards_skip_repeats_and_keep_their_inputs(tmp_path, load, rng, context):
    train, val, test = rng.integers(300, size=(3, 2000))
    val[:100], val[503:519], val[900:915], val[-300:] = train[950:1050], train[:16], train[20:35], train[1200:1500]
    test[77:400] = val[1000:1323]
    for name, tokens in (("train_1", train[:1000]), ("train_2", train[1000:]), ("val", val), ("test", test)):
        (tmp_path / f"{name}.bin").write_bytes(bare(tokens))
    dataset = load("*.bin", vocab_size=300, split="auto").for_context(context)
    for name, tokens, new in (("val", val, np.r_[100:503, 519:1700]), ("test", test, np.r_[1:77, 400:2000])):
        x, y = np.asarray(dataset.splits[name].x), np.asarray(dataset.splits[name].y)
        assert (x[y >= 0].tolist(), y[y >= 0].tolist()) == (tokens[new - 1].tolist(), tokens[new].tolist())
        assert (y >= 0).any(axis=1).all()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.bin"])
def test_only_repeats_change_a_fingerprint(load_file, rng, name):
    def fingerprints(texts):
        content = {"a.txt": "".join(texts), "a.jsonl": lines(texts), "a.bin": bare(list("".join(texts).encode()))}[name]
        found = [load_file(name, content, split=split) for split in ("auto", "random")]
        return [{each.training.fingerprint for each in found}, {each.test_fingerprint for each in found}]

    texts = [prose(rng, 200) for _ in range(20)]
    assert list(map(len, fingerprints(texts))) == [1, 1]
    assert list(map(len, fingerprints([text + texts[0][:40] for text in texts]))) == [2, 2]


def test_a_phrase_needs_as_many_letters_in_any_script(tmp_path, load, rng):
    cyrillic = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абвгдежзийклмнопрстуфхцчшщ")
    train, val = prose(rng, 5000).translate(cyrillic), prose(rng, 1000).translate(cyrillic)
    (tmp_path / "train.txt").write_text(train, "utf-8")
    (tmp_path / "val.txt").write_text(val + train[:24], "utf-8")
    assert "no held-out text repeats" in load("*.txt", split="auto", test_fraction=0).split_note.lower()


def test_equal_documents_stay_in_one_split_however_short(tmp_path, load_file, load):
    names = [f"n{number}" for number in range(50)]
    dataset = load_file("a.jsonl", lines(names * 3), split="auto")
    train, val, test = (texts_of(dataset, split) for split in ("train", "val", "test"))
    assert (len(train), len(val), len(test)) == (90, 10, 10)
    assert sorted([*set(train), *val, *test]) == sorted(names)
    for split, own in (("train", names[:20]), ("val", names[15:30]), ("test", names[25:40])):
        (tmp_path / f"{split}.ndjson").write_text(lines(own))
    supplied = load("*.ndjson", split="auto")
    assert (texts_of(supplied, "val"), texts_of(supplied, "test")) == (names[20:30], names[30:40])
    assert "copies of another document are left out (10 in all)" in supplied.split_note


@pytest.mark.parametrize("tokenizer", [None, "bytes"])
def test_a_text_that_only_repeats_itself_is_refused_and_the_way_out_works(load_file, rng, tokenizer):
    text = prose(rng, 1000) * 5
    with pytest.raises(InputError, match=r'1,000 of the 1,000 validation \w+ repeat .* data.split="random"'):
        load_file("a.txt", text, split="auto", tokenizer=tokenizer)
    assert "100% of the validation text repeats" in load_file("a.txt", text, tokenizer=tokenizer).warnings[0]


def test_a_copy_of_the_training_file_is_refused(tmp_path, load):
    for split in ("train", "val"):
        (tmp_path / f"{split}.jsonl").write_text(lines(["one", "two", "three"]))
    with pytest.raises(InputError, match="3 of the 3 validation documents repeat"):
        load("*.jsonl", split="auto", test_fraction=0)


def test_large_files_are_searched_once(load_file, load, rng, monkeypatch):
    monkeypatch.setattr(cache, "_SMALL_BYTES", 0)
    tokens = rng.integers(300, size=1000)
    tokens[700:750] = tokens[:50]
    first = load_file("a.bin", bare(tokens), split="auto")
    monkeypatch.delattr(token_data, "find_repeats")
    again = load("a.bin", split="auto")
    assert scored(again.training.val) == [*tokens_of(first, "val")[1:100], *tokens[750:800]]

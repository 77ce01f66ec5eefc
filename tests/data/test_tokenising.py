"""Text that is split by document and tokenised."""

import gzip
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from actbench import hub
from actbench.data.dataset import describe
from actbench.data.tokens import corpus
from actbench.errors import InputError
from actbench.report.commands.data import data_text
from tests.data.test_tokens import bare, tokens_of

WORDS = ["The", "naïve", "café", "日本語", "🙂", "sat", "on", "a", "mat,", "12", "it.", "Über\n\tall"]


def documents(count=20, words=60):
    rng = np.random.default_rng(0)
    return [f"Number {n}: " + " ".join(rng.choice(WORDS, words)) for n in range(count)]


def lines(texts, field="text"):
    return "".join(json.dumps({"id": n, field: text}) + "\n" for n, text in enumerate(texts))


def texts_of(dataset, split):
    """The documents of a split of bytes."""
    return [part.decode() for part in tokens_of(dataset, split).astype(np.uint8).tobytes().split(b"\xff")[1:]]


def bytes_of(dataset, split, context=16):
    windows = dataset.for_context(context).splits[split]
    return windows.bytes[:] @ (windows.y[:] >= 0).sum(axis=1)


def test_every_format_gives_the_same_documents_each_in_one_split(tmp_path, load):
    texts = documents()
    (tmp_path / "plain").mkdir()
    for n, text in enumerate(texts):
        (tmp_path / "plain" / f"{n}.txt").write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "a.jsonl").write_text(lines([*texts, None, " "]) + "\n")
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(lines(texts).encode()))
    (tmp_path / "marked.txt").write_text("".join(f"{text}<|endoftext|>" for text in texts) + "\n", "utf-8")
    pq.write_table(pa.table({"id": range(20), "text": texts}), tmp_path / "a.parquet", row_group_size=3)
    names = ("plain", "plain/*.txt", "a.jsonl", "a.json.gz", "marked.txt", "a.parquet")
    datasets = [load(name, tokenizer="bytes") for name in names]
    assert len({(each.training.fingerprint, each.test_fingerprint, each.warnings) for each in datasets}) == 1
    found = {split: texts_of(datasets[0], split) for split in ("train", "val", "test")}
    assert [len(own) for own in found.values()] == [12, 4, 4]
    assert sorted(text for own in found.values() for text in own) == sorted(texts)
    assert found["test"] != texts[-4:]
    assert texts_of(load("a.jsonl", split_seed=1), "test") != found["test"]
    assert texts_of(load("a.jsonl", val_fraction=0.1), "test") == found["test"]
    assert "4 documents, drawn with seed 0" in data_text(describe(datasets[0], "plain"), 100)


def test_files_of_another_type_among_the_texts_are_named(tmp_path, load):
    (tmp_path / "texts (1)").mkdir()
    for name in ("a.txt", "b.md", "c.md"):
        (tmp_path / "texts (1)" / name).write_text(documents(1)[0] + name)
    assert load("texts (1)").warnings[0] == "These files are not read, because of their type: b.md, c.md."
    assert "of b.md, c.md" in load("texts (1)/*.md").origins["train"]


def test_a_tilde_that_begins_a_matched_name_is_no_home_folder(tmp_path, load):
    (tmp_path / "~draft.jsonl").write_text(lines(documents()))
    assert texts_of(load("*.jsonl", val_fraction=0, test_fraction=0), "train") == documents()


def test_one_long_document_is_cut_into_passages_and_tokenised_as_if_whole(load_file, monkeypatch):
    monkeypatch.setattr("actbench.data.request._CHUNK_CHARACTERS", 25_000)
    (text,) = documents(1, 20_000)
    as_bytes = load_file("book.txt", text, tokenizer="bytes")
    passages = [passage for split in ("train", "val", "test") for passage in texts_of(as_bytes, split)]
    assert "".join(passages) == text
    assert len(passages[1]) == len(passages[2]) == -(-len(text) // 5)
    dataset = load_file("book.txt", text, tokenizer="bpe(vocab=300)")
    oracle = tokenizers.Tokenizer.from_file(dataset.tokenizer.partition("kept as ")[2])
    assert tokens_of(dataset, "train").tolist() == [0, *oracle.encode(passages[0]).ids]


def test_a_bpe_sees_the_training_split_alone_and_is_trained_once(tmp_path, load, monkeypatch):
    (tmp_path / "train.jsonl").write_text(lines(documents()))
    (tmp_path / "val.jsonl").write_text(lines(["zqzq " * 5000]))
    first = load("*.jsonl", tokenizer="bpe(vocab=300)", test_fraction=0)
    assert first.training.task.out_dim == len(first.vocabulary) == 300
    assert "Ġcaf" in " ".join(first.vocabulary)
    assert not any("zq" in token for token in first.vocabulary)
    with monkeypatch.context() as patch:
        patch.setenv("ACTBENCH_CACHE", str(tmp_path / "another machine"))
        assert load("*.jsonl", tokenizer="bpe(300)", test_fraction=0).training.fingerprint == first.training.fingerprint
    first.parts["val"].tokens.shards[0].path.write_bytes(b"damaged")
    assert load("*.jsonl", tokenizer="bpe(300)", test_fraction=0).training.fingerprint == first.training.fingerprint
    monkeypatch.delattr(corpus, "_Corpus")
    padded = load("*.jsonl", tokenizer="bpe(vocab=300)", test_fraction=0, vocab_size=320)
    assert padded.training.task.out_dim == 320


def saved(tmp_path, kind):
    """A tokenizer.json that asks for truncation and padding, as many on the hub do."""
    models, pre = tokenizers.models, tokenizers.pre_tokenizers
    if kind == "byte-level":
        tokenizer = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
        tokenizer.train_from_iterator(documents(), 280, special_tokens=["<|endoftext|>"], show_progress=False)
    elif kind == "sentencepiece":
        tokenizer = tokenizers.SentencePieceBPETokenizer()
        tokenizer.train_from_iterator(documents(), 80, special_tokens=["<unk>", "</s>"], show_progress=False)
    else:
        tokenizer = tokenizers.Tokenizer(models.WordLevel({"[UNK]": 0, "[SEP]": 1, "the": 2, "cafe": 3}, "[UNK]"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = tokenizers.normalizers.BertNormalizer(), pre.Whitespace()
    tokenizer.save(str(tmp_path / "plain.json"))
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=999)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tokenizers.Tokenizer.from_file(str(tmp_path / "plain.json"))


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", "lossy"])
def test_held_out_targets_stand_for_the_real_bytes_with_any_tokenizer(tmp_path, load, kind):
    oracle, texts = saved(tmp_path, kind), [f"  {text}\n" for text in documents()]
    (tmp_path / "train.jsonl").write_text(lines(texts[:15]))
    (tmp_path / "val.jsonl").write_text(lines(texts[15:]))
    dataset = load("*.jsonl", tokenizer=".", test_fraction=0)
    start = 0 if kind == "byte-level" else 1
    assert tokens_of(dataset, "val").tolist() == [token for t in texts[15:] for token in (start, *oracle.encode(t).ids)]
    assert bytes_of(dataset, "val") == pytest.approx(len("".join(texts[15:]).encode()), rel=1e-12)
    if kind != "sentencepiece":
        assert any("does not give the text back" in warning for warning in dataset.warnings) == (kind == "lossy")


def test_token_files_know_their_bytes_from_a_byte_level_tokenizer(tmp_path, load):
    oracle, texts = saved(tmp_path, "byte-level"), documents()
    for name, own in (("train", texts[:15]), ("val", texts[15:])):
        (tmp_path / f"{name}.bin").write_bytes(bare([token for t in own for token in (0, *oracle.encode(t).ids)]))
    dataset = load("*.bin", tokenizer="tokenizer.json", test_fraction=0)
    assert bytes_of(dataset, "val") == pytest.approx(len("".join(texts[15:]).encode()), rel=1e-12)
    assert "bits_per_byte" in dataset.training.task.metrics
    assert "bits_per_byte" not in load("*.bin").training.task.metrics
    saved(tmp_path, "lossy")
    with pytest.raises(InputError, match=r"train\.bin has the token .* of 4 that the tokenizer tokenizer\.json gives"):
        load("*.bin", tokenizer="tokenizer.json")


def test_characters_know_their_bytes_too(load_file):
    text = "aé日🙂" * 50
    assert bytes_of(load_file("a.txt", text), "val") == pytest.approx(len(text[120:160].encode()))


def test_a_validation_document_that_stands_in_training_draws_a_warning(tmp_path, load):
    (tmp_path / "train.jsonl").write_text(lines([*documents(), "Short."]))
    (tmp_path / "val.jsonl").write_text(lines(["Short.", "Another one."]))
    assert load("*.jsonl", test_fraction=0).warnings[0].startswith("1 of the 2 val documents repeat one of an earlier")


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b', {}, "a.jsonl, line 2 is not JSON"),
        ("a.jsonl", '{"body": "a"}', {}, "a.jsonl, line 1 has no field 'text'; it has 'body'. Set data.text_field"),
        ("a.jsonl", '{"text": ["a"]}', {}, "line 1: 'text' is list"),
        ("a.jsonl", '[{"text": "a"}]', {}, "line 1 is not an object"),
        ("a.jsonl", '{"text": "\\ud83d"}', {}, "half of a surrogate pair"),
        ("a.jsonl", b'{"text": "caf\xe9"}', {}, "a.jsonl is not in the utf-8 encoding"),
        ("a.jsonl", "\n", {}, "has no train text"),
        ("a.jsonl.gz", gzip.compress(lines(documents()).encode(), mtime=0)[:-30], {}, "a.jsonl.gz is damaged"),
        ("a.parquet", "PAR1", {"task": "language"}, "a.parquet is not a readable Parquet"),
        ("a.txt", "ab", {"tokenizer": "bytes"}, "fewer than two tokens"),
        ("a.txt", "abc", {"tokenizer": "bpe(vocab=100)"}, r"write bpe\(vocab=N\), with N from 257"),
        ("a.txt", "abc", {"tokenizer": "bpe(size=300)"}, r"write bpe\(vocab=N\)"),
        ("a.txt", "abc", {"tokenizer": "unigram(300)"}, "data.tokenizer: cannot read"),
        ("a.txt", "abc", {"tokenizer": "t.json"}, "data.tokenizer: there is no file"),
        ("a.txt", "abc", {"tokenizer": "a.txt"}, "a.txt is not a readable tokenizer.json"),
        ("a.txt", "abc", {"tokenizer": "."}, "no tokenizer.json was found"),
        ("a.txt", "abc" * 9, {"tokenizer": "bytes", "vocab_size": 100}, "token 255 .* that data.vocab_size gives"),
        ("a.bin", bare([1, 2] * 9), {"tokenizer": "bpe"}, "a BPE is trained on text"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_bad_text_and_tokenizers_are_refused(load_file, name, content, settings, message):
    with pytest.raises(InputError, match=message):
        load_file(name, content, **settings)


def test_without_a_network_a_hub_name_gives_one_message(tmp_path):
    script = (
        "import pathlib, actbench.hub, actbench.errors\n"
        "try: actbench.hub.fetch('some/model', 'tokenizer.json', pathlib.Path())\n"
        "except actbench.errors.InputError as error: print(error)"
    )
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        variables = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "no_proxy": "*", "NO_PROXY": "*"}
        done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    assert done.stdout.startswith("some/model is not a folder here, and the Hugging Face Hub did not deliver")
    assert done.stdout.count("\n") == 1


def test_a_folder_goes_before_the_hub(tmp_path):
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2" / "config.json").write_text("{}")
    assert hub.fetch("gpt2", "config.json", tmp_path) == tmp_path / "gpt2" / "config.json"
    assert hub.fetch("gpt2", "tokenizer.json", tmp_path) is None

"""The cap on held-out text, documents that are split by a field, and texts that are very small."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actbench.errors import InputError
from tests.data.test_repeated_text import prose, scored
from tests.data.test_tokenising import bytes_of, lines, texts_of
from tests.data.test_tokens import TOKENS, bare, tokens_of

SPLITS = ("train", "val", "test")


def records(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_running_text_holds_out_its_end_up_to_the_cap(load_file, rng):
    tokens = load_file("a.bin", bare(TOKENS), max_held_out=150, val_fraction=0.1)
    assert [tokens_of(tokens, name).tolist() for name in SPLITS] == [p.tolist() for p in np.split(TOKENS, [750, 850])]
    text = prose(rng, 5000)
    characters = load_file("a.txt", text, max_held_out=300)
    assert "".join(characters.classes[token] for token in scored(characters.training.val)) == text[-600:-300]
    as_bytes = load_file("a.txt", text, tokenizer="bytes", max_held_out=300)
    found = [tokens_of(as_bytes, name).astype(np.uint8).tobytes().replace(b"\xff", b"").decode() for name in SPLITS]
    assert found == [text[:-600], text[-600:-300], text[-300:]]
    with pytest.raises(InputError, match=r"raise data\.max_held_out"):
        as_bytes.for_context(300)


def test_the_cap_counts_the_tokens_of_a_bpe_that_has_not_seen_them(load_file, rng):
    text = prose(rng, 8000) + " 12" * 700
    dataset = load_file("a.txt", text, tokenizer="bpe(vocab=300)", max_held_out=600)
    assert [len(dataset.parts[name].tokens) for name in ("val", "test")] == [600, 600]
    assert not any("12" in token for token in dataset.vocabulary)
    assert bytes_of(dataset, "test") == pytest.approx(599)


def test_short_documents_stay_whole_under_the_cap_and_the_rest_is_trained_on(load_file, rng):
    texts = [prose(rng, size) + "é" for size in rng.integers(50, 150, 500)]
    dataset = load_file("a.jsonl", lines(texts), split="auto", max_held_out=3000)
    found = {name: texts_of(dataset, name) for name in SPLITS}
    assert sorted(text for own in found.values() for text in own) == sorted(texts)
    for name in ("val", "test"):
        assert 3000 - 153 < len(dataset.parts[name].tokens) <= 3000
        assert bytes_of(dataset, name) == pytest.approx(len("".join(found[name]).encode()))
    assert [int(dataset.origins[name].split()[0]) for name in SPLITS] == [len(own) for own in found.values()]


def test_long_documents_each_give_a_passage_and_are_not_trained_on(load_file, rng):
    texts = [prose(rng, size) for size in rng.choice([100, 3000], 150, p=[0.2, 0.8])]
    dataset = load_file("a.jsonl", lines(texts), split="auto", max_held_out=6000)
    train = texts_of(dataset, "train")
    assert len(train) == 150 - 2 * 20
    for name in ("val", "test"):
        sources = {text for passage in texts_of(dataset, name) for text in texts if passage in text}
        assert len(sources) == 20
        assert not sources & set(train)
        assert 6000 - 20 < len(dataset.parts[name].tokens) <= 6000


def test_files_of_held_out_text_are_not_capped(tmp_path, load, rng):
    for name in ("train", "val"):
        (tmp_path / f"{name}.txt").write_text(prose(rng, 4000))
    dataset = load("*.txt", split="auto", max_held_out=100)
    assert [len(dataset.parts[name].tokens) for name in ("val", "test")] == [4001, 100]


@pytest.mark.parametrize("cap", [None, 2000])
def test_a_group_stays_in_one_split_and_is_one_block_of_the_interval(load_file, rng, cap):
    rows = [{"text": chr(65 + n % 25) + prose(rng, 62), "author": n % 25} for n in range(250)]
    dataset = load_file("a.jsonl", records(rows), split="auto", group="author", max_held_out=cap).for_context(16)
    authors = [set(filter(str.isupper, "".join(texts_of(dataset, name)))) for name in SPLITS]
    assert (list(map(len, authors)), len(set.union(*authors))) == ([15, 5, 5], 25)
    in_blocks = (np.asarray(dataset.test.y)[dataset.test_blocks == block] for block in range(5))
    assert [len(set(own[(own >= 65) & (own < 90)])) for own in in_blocks] == [1] * 5


DAYS = [datetime.date(2023, 12, 20) + datetime.timedelta(days) for days in range(20)]


@pytest.mark.parametrize(
    "spell",
    [str, "{:%d/%m/%Y}".format, "{:%m/%d/%Y}".format, lambda day: day.toordinal() - 693594, lambda day: day],
    ids=["iso", "day first", "month first", "serial", "parquet"],
)
def test_the_latest_documents_are_held_out_and_a_day_is_not_divided(tmp_path, load, rng, spell):
    rows = [{"text": f"{day} {prose(rng, 40)}", "when": spell(day)} for day in rng.permutation(DAYS * 3)]
    name = "a.parquet" if isinstance(rows[0]["when"], datetime.date) else "a.jsonl"
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    else:
        (tmp_path / name).write_text(records(rows))
    for cap, ends in ((None, [12, 16]), (2 * 3 * 52, [16, 18])):
        dataset = load(name, split="auto", time="when", max_held_out=cap)
        found = [sorted(text[:10] for text in texts_of(dataset, split)) for split in SPLITS]
        assert found == [sorted(map(str, [*days] * 3)) for days in np.split(DAYS, ends)]


def test_without_a_field_time_is_the_order_of_the_files(load_file, rng):
    texts = [prose(rng, 50) for _ in range(10)]
    dataset = load_file("a.jsonl", lines(texts), split="time")
    assert [texts_of(dataset, name) for name in SPLITS] == [texts[:6], texts[6:8], texts[8:]]


def rows_with(*values):
    return records({"text": f"Text {number}", "key": value} for number, value in enumerate(values))


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"a.txt": "abcd"}, {"group": "key"}, "data.group names a field of JSON Lines or Parquet, and a.txt has no"),
        ({"a.txt": "abcd"}, {"time": "key", "tokenizer": "bytes"}, "data.time names a field .* a.txt has no fields"),
        ({"a.bin": "a\0b\0"}, {"group": "key"}, "a.bin has no fields"),
        ({"a.jsonl": rows_with(1, 2)}, {"split": "group"}, "needs data.group"),
        ({"a.jsonl": rows_with(1, 2)}, {"group": "who"}, "line 1 has no field 'who'; it has 'text', 'key'"),
        ({"a.jsonl": rows_with(1, None)}, {"group": "key"}, "line 2: 'key' is empty"),
        ({"a.jsonl": rows_with(1, 2, 1.0)}, {"group": "key"}, "only 2 different values of 'key'"),
        ({"a.jsonl": rows_with("Zoë A", "zoe\u0308\xa0A ", "B")}, {"group": "key"}, "only 2 different values"),
        ({"a.jsonl": rows_with("2024-01-05", "soon")}, {"time": "key"}, "'soon' is no date"),
        ({"a.jsonl": rows_with("01/02/2024", "03/01/2024")}, {"time": "key"}, "Set data.date_order"),
        ({"train.jsonl": rows_with(1, 2), "val.jsonl": rows_with(2, 3)}, {"group": "key"}, "1 of the 2 documents in"),
        ({"train.jsonl": rows_with(1, 5), "val.jsonl": rows_with(4, 6)}, {"time": "key"}, "are not later than all"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_a_field_that_cannot_split_the_text_is_refused(tmp_path, load, files, settings, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load(name if len(files) == 1 else "*.jsonl", **{"split": "auto"} | settings)


def test_a_small_texts_share_may_be_shorter_than_the_context(load_file, rng):
    text = prose(rng, 600)
    dataset = load_file("a.md", text, split="auto", val_fraction=0.05, test_fraction=0.05).for_context(128)
    assert bytes(scored(dataset.test)).decode() == text[-30:]


def test_a_split_does_not_stop_at_one_tiny_document(load_file, rng):
    texts = [prose(rng, size) for size in [5, 2000] * 5]
    for seed in range(4):
        dataset = load_file("a.jsonl", lines(texts), split="auto", split_seed=seed, val_fraction=0.1, test_fraction=0.1)
        assert min(len(part.tokens) for part in dataset.parts.values()) > 2000

"""What is not text in a file of tokens: padding, parts that were never written, and tokens that wrapped around."""

import io
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from actbench.errors import InputError
from tests.data.test_oracle import saved
from tests.data.test_tokenising import bytes_of, documents, lines
from tests.data.test_tokens import TOKENS, bare, headed, tokens_of

PAD, END, WIDTH = 1, 2, 48
_rng = np.random.default_rng(0)
TEXTS = [[*_rng.integers(5, 300, size=length).tolist(), END] for length in _rng.integers(1, WIDTH, size=60)]
PACKED = [token for text in TEXTS for token in text]


def padded(token, side="right", texts=TEXTS):
    widths = [(0, WIDTH - len(text))[:: 1 if side == "right" else -1] for text in texts]
    return np.array([np.pad(text, own, constant_values=token) for text, own in zip(texts, widths, strict=True)])


def every_token(dataset):
    return np.concatenate([tokens_of(dataset, split) for split in dataset.parts]).tolist()


@pytest.fixture
def load_tokens(tmp_path, load):
    def load_tokens(tokens, flat=False, **keys):
        (tmp_path / "t.bin").write_bytes(bare(tokens)) if flat else np.save(tmp_path / "t.npy", tokens)
        return load("t.bin" if flat else "t.npy", **keys)

    return load_tokens


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("name", "config"), [("<pad>", {}), ("[PAD]", {}), ("<fill>", {"pad_token": "<fill>"})])
def test_padded_rows_are_the_same_data_as_packed_documents(tmp_path, load_tokens, flat, side, name, config):
    saved(tmp_path, special=[name, "</s>"], **config)
    rows = padded(PAD, side)
    dataset, packed = load_tokens(rows, flat, tokenizer="."), load_tokens(np.array(PACKED, ">u2")[None], tokenizer=".")
    assert dataset.training.task == packed.training.task
    assert (dataset.training.fingerprint, dataset.test_fingerprint) == (
        packed.training.fingerprint,
        packed.test_fingerprint,
    )
    assert every_token(dataset) == PACKED
    assert dataset.split_note == f"{(rows == PAD).sum():,} of the {rows.size:,} tokens are padding, and are left out."


@pytest.mark.parametrize("block", [7, 2**20])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("config", [{}, {"pad_token": "</s>", "eos_token": "</s>"}])
def test_an_end_of_text_that_also_pads_stays_once(tmp_path, load_tokens, monkeypatch, block, flat, config):
    monkeypatch.setattr("actbench.data.tokens.padding._BLOCK", block)
    monkeypatch.setenv("ACTBENCH_CACHE", str(tmp_path / "cache"))
    saved(tmp_path, special=["<x>", "</s>"], **config)
    assert every_token(load_tokens(padded(END), flat, tokenizer=".")) == PACKED


def test_files_without_padding_are_read_in_place_and_keep_blank_documents(tmp_path, load_tokens):
    saved(tmp_path, special=["<pad>", "</s>"])
    tokens = [*PACKED[:47], END, END, END, *PACKED[47:]][: 20 * WIDTH]
    dataset = load_tokens(np.reshape(tokens, (-1, WIDTH)), tokenizer=".")
    assert every_token(dataset) == tokens
    assert {shard.path for part in dataset.parts.values() for shard in part.tokens.shards} == {tmp_path / "t.npy"}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("token", [0, 300])
def test_padding_that_no_tokenizer_explains_is_refused_with_two_ways_on(load_tokens, flat, side, token):
    rows = padded(token, side)
    with pytest.raises(InputError, match=rf"rows of {WIDTH} tokens. Set data.padding={token},.*data.padding=\"keep\""):
        load_tokens(rows, flat, vocab_size=301)
    assert every_token(load_tokens(rows, flat, vocab_size=300, padding=str(token))) == PACKED
    assert every_token(load_tokens(rows, flat, vocab_size=301, padding="keep")) == rows.ravel().tolist()


def test_a_pad_that_the_text_has_too_goes_only_from_the_ends_of_rows(tmp_path, load_tokens):
    saved(tmp_path, special=["<x>", "</s>"], pad_token="<unk>", unk_token="<unk>")
    texts = [[7, 0, *text[2:]] if len(text) > 2 else text for text in TEXTS]
    with pytest.raises(InputError, match=r"Set data\.padding=0"):
        load_tokens(padded(0, texts=texts), tokenizer=".")
    assert every_token(load_tokens(padded(0, texts=texts), tokenizer=".", padding=0)) == sum(texts, [])  # noqa: RUF017
    assert every_token(load_tokens(padded(-100), tokenizer=".", padding=-100)) == PACKED


def test_padding_that_documents_spell_out_is_left_out_too(tmp_path, load_file):
    saved(tmp_path, special=["<pad>", "</s>"])
    loaded = []
    for pad in ("", "<pad>"):
        records = [{"text": text + pad * n, "by": n // 2} for n, text in enumerate(documents())]
        content = "".join(json.dumps(record) + "\n" for record in records)
        loaded.append(load_file("a.jsonl", content, tokenizer=".", split="auto", group="by").for_context(8))
    plain, dataset = loaded
    assert every_token(dataset) == every_token(plain)
    assert bytes_of(dataset, "test") == bytes_of(plain, "test")
    assert np.array_equal(dataset.test_blocks, plain.test_blocks)
    assert PAD in every_token(load_file("b.jsonl", lines(["a <pad> b"] * 9), tokenizer=".", padding="keep"))


@pytest.mark.parametrize("tokenizer", [None, "."])
def test_a_part_that_was_never_written_is_refused_with_its_offset(tmp_path, load_file, load_tokens, tokenizer):
    """With this tokenizer, 0 is a special token, as it is in many."""
    saved(tmp_path, special=["<pad>", "</s>"], eos_token="<unk>")
    keys, tail = {"tokenizer": tokenizer}, [*PACKED, *[0] * 300]
    message = rf"t.bin has only zeros from position {len(PACKED):,} \(byte offset {2 * len(PACKED):,}\) to its end, 300"
    with pytest.raises(InputError, match=message):
        load_tokens(tail, flat=True, **keys)
    with pytest.raises(InputError, match=rf"byte offset {1024 + 2 * len(PACKED):,}\) on, 4,096 in all"):
        load_file("t.bin", headed([*PACKED, *[0] * 4096, *PACKED]), **keys)
    with pytest.raises(InputError, match="only zeros from position 960 "):
        load_tokens(np.reshape([*PACKED[:960], *[0] * 96], (-1, WIDTH)), **keys)
    assert every_token(load_tokens(tail, flat=True, padding=0, **keys)) == PACKED + [0] * bool(tokenizer)
    assert every_token(load_tokens(tail, flat=True, padding="keep", **keys)) == tail


def test_runs_that_belong_to_the_text_are_kept(load_tokens, rng):
    code = "".join(" " * 4 * rng.integers(7) + "x = 1" * rng.integers(1, 9) + "\n" for _ in range(2000)).encode()
    sparse = (rng.random(48_000) < 0.05).astype(int)
    for tokens in (np.frombuffer(code[:48_000], np.uint8), sparse):
        for shaped in (tokens, tokens.reshape(-1, WIDTH)):
            assert every_token(load_tokens(shaped, vocab_size=256)) == tokens.tolist()


def test_a_type_that_cannot_hold_the_vocabulary_is_refused(tmp_path, load_tokens, rng):
    Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_000)}, "w0")).save(str(tmp_path / "tokenizer.json"))
    tokens = rng.integers(70_000, size=2000)
    with pytest.raises(InputError, match=r"t.bin holds uint16, which ends at 65,535, and the vocabulary has 70,000"):
        load_tokens(tokens.astype(np.uint16), flat=True, tokenizer=".")
    with pytest.raises(InputError, match="holds uint8, which ends at 255"):
        load_tokens(TOKENS.astype(np.uint8), vocab_size=300)
    assert every_token(load_tokens(tokens.astype(np.uint32), tokenizer=".")) == tokens.tolist()


def made_up(*parts):
    header = "{{'descr': {}, 'fortran_order': {}, 'shape': {}}}\n".format(*parts).encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bare(TOKENS[:8])


@pytest.mark.parametrize(("kind", "shape"), [("()", "(8,)"), ("'<u2'", "(-4, -2)"), ("'<u2'", "(True, 8)")])
def test_a_header_that_numpy_cannot_load_is_refused(load_file, kind, shape):
    with pytest.raises(InputError, match=r"t\.npy is not a readable"):
        load_file("t.npy", made_up(kind, False, shape))


def as_npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


_DESCRIPTIONS = [
    "'<u2'",
    "'>i8'",
    "'<u8'",
    "'|i1'",
    "'<f4'",
    "'|O'",
    "'<U0'",
    "'<m8'",
    "[('a','<i4')]",
    "'2<u2'",
    "3",
    "()",
]
_SHAPES = [
    "(8,)",
    "(4, 2)",
    "(-4, -2)",
    "(0, 3)",
    "(3, 0)",
    "()",
    "(True, 8)",
    f"({10**30},)",
    "(8.0,)",
    "[8]",
    "(" * 300,
]


@st.composite
def damaged_files(draw):
    """A file's name and content: sound tokens, or a made-up .npy header, and then a few edits of the bytes."""
    runs = draw(st.lists(st.tuples(st.sampled_from([0, 1, 2, 7, 255, 299]), st.integers(1, 40)), max_size=20))
    tokens = np.array([*TOKENS[: draw(st.integers(0, 200))], *(token for token, count in runs for _ in range(count))])
    kind = draw(st.sampled_from(["bare", "headed", "npy", "header"]))
    if kind == "header":
        content = made_up(*(draw(st.sampled_from(each)) for each in (_DESCRIPTIONS, [False, True, 0], _SHAPES)))
    elif kind == "npy":
        width, dtype = draw(st.integers(1, 20)), draw(st.sampled_from(["u1", "<i2", ">u4", "<i8", "<u8"]))
        content = as_npy(tokens[: len(tokens) // width * width].reshape(-1, width).astype(dtype))
    else:
        content = bare(tokens) if kind == "bare" else headed(tokens)
    for _ in range(draw(st.integers(0, 2))):
        place, new = draw(st.integers(0, 140) | st.integers(0, len(content))), draw(st.binary(max_size=4))
        content = content[:place] + new + content[place + draw(st.sampled_from([len(new), 0, 10**6])) :]
    return "t.bin" if kind in ("bare", "headed") else "t.npy", content


@settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(damaged_files(), st.sampled_from(["auto", "keep", 0, -1]), st.sampled_from([None, "bytes"]))
def test_any_file_is_refused_or_gives_its_own_tokens_in_order(tmp_path, load_file, file, padding, tokenizer):
    (name, content), size = file, None if tokenizer else 300
    try:
        dataset = load_file(name, content, padding=padding, tokenizer=tokenizer, vocab_size=size)
    except InputError:
        return
    start = 1024 if content.startswith(headed([])[:8]) else 0
    stored = (np.load(tmp_path / name) if name == "t.npy" else np.frombuffer(content[start:], "<u2")).ravel().tolist()
    pads = set() if padding == "keep" else {padding, 255 if tokenizer else None}
    assert [token for token in every_token(dataset) if token not in pads] == [t for t in stored if t not in pads]

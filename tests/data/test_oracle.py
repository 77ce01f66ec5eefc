"""Documents get the tokens that the `tokenizers` library gives each of them as a whole."""

import functools
import json
import unicodedata

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from actbench.errors import InputError
from tests.data.test_tokenising import bytes_of, documents, lines
from tests.data.test_tokens import tokens_of

MARKERS = ["<|im_start|>", "<|im_end|>"]
KINDS = ["byte-level", "prefix space", "digits in threes", "llama 2", "metaspace", "unigram", "wordpiece"]
UNBROKEN = "".join(np.random.default_rng(0).choice([*"日本語のテキスト", "日本", "123", "4", "=", "=="], 900))


@functools.cache
def _trained(kind, special):
    tokenizer, trainer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True)), trainers.BpeTrainer
    options = {"vocab_size": 150}
    if kind in ("byte-level", "prefix space", "digits in threes"):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix space")
        if kind == "digits in threes":
            digits = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.decoder = decoders.ByteLevel()
        options = {"vocab_size": 400, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    elif kind == "llama 2":  # It has no pre-tokenizer, so its tokens may span several words.
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "wordpiece":
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    else:
        if kind == "unigram":
            tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer
            options = {"vocab_size": 90, "unk_token": "<unk>"}
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    learner = trainer(special_tokens=["<unk>", *special], show_progress=False, **options)
    tokenizer.train_from_iterator([*documents(), UNBROKEN, "=" * 64], learner)
    return tokenizer.to_str()


def saved(folder, kind="byte-level", special=("</s>", *MARKERS), template=None, **config):
    """Write a tokenizer.json, and a tokenizer_config.json if it has any keys, and return the library's tokenizer."""
    tokenizer = Tokenizer.from_str(_trained(kind, tuple(special)))
    if template:
        tokens = [(name, tokenizer.token_to_id(name)) for name in special]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


@pytest.fixture
def tokenised(tmp_path, load):
    """Loads the same documents as the training and the validation split."""

    def tokenised(texts, **settings):
        for name in ("train", "val"):
            (tmp_path / f"{name}.jsonl").write_text(lines(texts))
        return load("*.jsonl", **{"tokenizer": "tokenizer.json", "test_fraction": 0} | settings)

    return tokenised


def check(dataset, oracle, texts, start=()):
    expected = [token for text in texts for token in (*map(oracle.token_to_id, start), *oracle.encode(text).ids)]
    assert tokens_of(dataset, "train").tolist() == tokens_of(dataset, "val").tolist() == expected


@pytest.mark.parametrize("kind", ["byte-level", "llama 2"])
def test_the_markers_of_a_chat_are_special_tokens(tmp_path, tokenised, kind):
    oracle, texts = saved(tmp_path, kind), [f"<|im_start|>user\n{text}<|im_end|>\n" for text in documents()]
    dataset = tokenised(texts)
    check(dataset, oracle, texts, ["</s>"])
    assert (tokens_of(dataset, "train") == oracle.token_to_id("<|im_end|>")).sum() == len(texts)
    assert bytes_of(dataset, "val") == pytest.approx(len("".join(texts).encode()), rel=1e-12)


@pytest.mark.parametrize("kind", ["byte-level", "llama 2"])
def test_a_long_document_has_the_tokens_of_the_whole(tmp_path, tokenised, kind):
    oracle, texts = saved(tmp_path, kind, ["<s>"], "<s> $A"), [documents(1, 8000)[0] + UNBROKEN * 30]
    check(tokenised(texts), oracle, texts)


@pytest.mark.parametrize("kind", KINDS)
def test_no_cut_changes_the_tokens_or_their_bytes(tmp_path, tokenised, monkeypatch, kind):
    """Pieces and batches are made short, so that cuts fall into words, runs, markers and unknown characters."""
    monkeypatch.setattr("actbench.data.tokens.documents._PIECE", 301)
    monkeypatch.setattr("actbench.data.tokens.corpus._BATCH_CHARACTERS", 2000)
    rng, accents = np.random.default_rng(1), unicodedata.normalize("NFD", "éÜï") * 90
    parts = [*documents(4), UNBROKEN, "=" * 701, "1234567" * 90, " " * 500, "\n" * 9, "ЖЯ" * 250, accents]
    texts = ["The " + "".join(rng.choice([*parts, "".join(MARKERS) * 3], 12)) + " end" for _ in range(6)]
    oracle, dataset = saved(tmp_path, kind, template="</s> $A"), tokenised(texts, padding="keep")
    check(dataset, oracle, texts)
    assert bytes_of(dataset, "val") == pytest.approx(len("".join(texts).encode()), rel=1e-12)


@pytest.mark.parametrize("template", ["<s> $A </s>", "<s> <x> $A"])
def test_a_document_gets_all_that_its_tokenizer_puts_around_it(tmp_path, tokenised, template):
    oracle = saved(tmp_path, "metaspace", ["<s>", "</s>", "<x>"], template)
    check(tokenised(documents()), oracle, documents())


@pytest.mark.parametrize(
    ("special", "config", "start"),
    [
        (["<EOS>"], {"eos_token": "<EOS>"}, ["<EOS>"]),
        (["<EOS>"], {}, ["<EOS>"]),
        (["[SEP]", "<stop>"], {"eos_token": {"content": "<stop>"}}, ["<stop>"]),
        (["<go>"], {"bos_token": "<go>"}, ["<go>"]),
        (["<|endoftext|>", *MARKERS], {"eos_token": "<|im_end|>"}, ["<|endoftext|>"]),
        (["<pad>"], {}, []),
    ],
)
def test_the_end_of_text_separates_documents(tmp_path, tokenised, special, config, start):
    oracle = saved(tmp_path, special=special, **config)
    check(tokenised(documents()), oracle, documents(), start)


def test_an_end_of_text_that_nothing_names_is_asked_for(tmp_path, tokenised):
    oracle = saved(tmp_path, special=["<pad>", "<stop>"])
    with pytest.raises(InputError, match=r"ends a document: '<stop>'. Write \{\"eos_token\""):
        tokenised(documents())
    for name in ("<stop>", None):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": name}))
        check(tokenised(documents()), oracle, documents(), [name] if name else [])


@pytest.mark.parametrize("content", ["{", "[1]", "3", '{"eos_token": 3}', '{"eos_token": {}}'])
def test_a_damaged_tokenizer_config_is_refused(tmp_path, tokenised, content):
    saved(tmp_path, special=["<stop>"])
    (tmp_path / "tokenizer_config.json").write_text(content)
    with pytest.raises(InputError, match=r"tokenizer_config\.json"):
        tokenised(documents())


@pytest.mark.parametrize("kind", ["byte-level", "digits in threes"])
def test_only_the_tokenizer_composes_accents(tmp_path, tokenised, load_file, kind):
    oracle, texts = saved(tmp_path, kind), [unicodedata.normalize("NFD", text) for text in documents()]
    assert (oracle.encode(texts[0]).ids == oracle.encode(documents()[0]).ids) == (oracle.normalizer is not None)
    dataset = tokenised(texts)
    check(dataset, oracle, texts, ["</s>"])
    plain = load_file("a.txt", "<|endoftext|>".join(texts), tokenizer=".", val_fraction=0, test_fraction=0)
    assert np.array_equal(tokens_of(plain, "train"), tokens_of(dataset, "train"))


def test_a_token_beyond_the_vocabulary_matters_only_if_it_occurs(tmp_path, tokenised):
    oracle = saved(tmp_path)
    size = oracle.get_vocab_size()
    oracle.add_special_tokens(["<late>"])
    oracle.save(str(tmp_path / "tokenizer.json"))
    assert tokenised(documents(), vocab_size=size).training.task.out_dim == size
    with pytest.raises(InputError, match=f"has the token {size} at .* of {size} that data.vocab_size gives"):
        tokenised([*documents(), "too <late>"], vocab_size=size)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published_tokenizers_agree(tmp_path, tokenised, name):
    from actbench import hub

    try:
        oracle = Tokenizer.from_file(str(hub.fetch(name, "tokenizer.json", tmp_path)))
    except InputError as error:
        pytest.skip(str(error))
    texts = [f"<|im_start|>user\n{text}<|im_end|>\n<|endoftext|>." for text in [*documents(), UNBROKEN * 40]]
    check(tokenised(texts, tokenizer=name), oracle, texts, ["<|endoftext|>"])

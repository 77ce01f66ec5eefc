"""A checkpoint means what `transformers` takes it to mean. tests/extras/pytorch compares every accepted key."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.models import BPE

from actbench.errors import InputError
from actbench.models import resolve_model
from scripts.support.llama import logits_of
from tests.models.test_llama import SAVED, rewrite
from tests.small import ONE_ARM

pytestmark = pytest.mark.usefixtures("quick_compilation")
LETTERS = [chr(65 + token) for token in range(39)]


@pytest.fixture
def weights(small):
    """A checkpoint with a tokenizer of its own size, whose last token is `<pad>`."""
    folder = shutil.copytree(SAVED / "grouped", small.root / "weights")
    tokenizer = Tokenizer(BPE({letter: token for token, letter in enumerate(LETTERS)}, []))
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (small.root / "text.txt").write_text("".join(np.random.default_rng(0).choice(LETTERS, 2000)))
    return folder


@pytest.fixture
def plan(small, weights):
    common = *ONE_ARM, "data.source=text.txt", "models=llama(pretrained=weights, context=8)", "activations=swiglu"
    return lambda *overrides: small.plan(*common, *overrides).manifest


def test_the_gate_that_the_weights_were_trained_with_is_the_baseline(weights, plan):
    rewrite(weights, {"hidden_act": "relu"})
    with pytest.raises(InputError, match=r"weights was trained with reglu.* Add 'reglu'.* name `baselines`"):
        plan("activations=swiglu,geglu")
    assert [arm.baseline for arm in plan("activations=swiglu,gated(relu)").arms] == [False, True]
    named = plan("activations=swiglu,geglu", "baselines=geglu")
    assert [arm.baseline for arm in named.arms] == [False, True]
    assert any("trained with reglu, which is no arm" in warning for warning in named.warnings)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("partial_rotary_factor", 0.5),
        ("rope_interleaved", True),
        ("auto_map", {"AutoModelForCausalLM": "own.Llama"}),
        ("architectures", ["LlamaBidirectionalModel"]),
        ("is_causal", None),
        ("original_max_position_embeddings", 8),
        ("scale_emb", 12),
        ("a_key_of_the_future", False),
    ],
)
def test_a_key_that_may_change_the_model_is_refused_until_it_is_deleted(small, weights, key, value):
    rewrite(weights, {key: value})
    with pytest.raises(InputError, match=f"weights/config.json: it has {key}=.* delete {key} from config.json"):
        resolve_model("llama(pretrained=weights)", root=small.root)
    config = json.loads((weights / "config.json").read_text())
    (weights / "config.json").write_text(json.dumps({name: config[name] for name in config if name != key}))
    assert resolve_model("llama(pretrained=weights)", root=small.root).arguments["width"] == 16


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "it has partial_rotary_factor=0.5"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "it has full_attention="),
        ({"rope_scaling": {"type": "linear"}}, "lack the factor"),
        ({"hidden_act": "laplace"}, "its hidden_act is 'laplace'"),
        ({"rope_theta": float("inf")}, "rope_theta: .*finite"),
    ],
)
def test_a_value_that_is_not_followed_is_refused(small, weights, config, message):
    rewrite(weights, config)
    with pytest.raises(InputError, match=message):
        resolve_model("llama(pretrained=weights)", root=small.root)


def test_a_sliding_window_must_hold_the_context(small, weights):
    rewrite(weights, {"sliding_window": 6})
    with pytest.raises(InputError, match=r"sliding_window=6.* Give context=6 or less"):
        resolve_model("llama(pretrained=weights, context=7)", root=small.root)
    assert resolve_model("llama(pretrained=weights, context=6)", root=small.root).context == 6


def test_a_tied_table_may_be_stored_as_the_head(weights):
    table = load_file(weights / "model.safetensors")["model.embed_tokens.weight"]
    rewrite(weights, {"rope_scaling": {}}, lm_head__weight=table, model__embed_tokens__weight=None)
    with np.load(SAVED / "grouped.npz") as theirs:
        np.testing.assert_allclose(logits_of(str(weights), theirs["tokens"]), theirs["logits"], atol=1e-4)


@pytest.mark.parametrize("overrides", [(), ("data.tokenizer=weights",), ("data.tokenizer=./weights/tokenizer.json",)])
def test_a_tokenizer_may_have_an_unused_token_beyond_the_table(weights, plan, overrides):
    tokenizer = Tokenizer.from_file(str(weights / "tokenizer.json"))
    tokenizer.add_special_tokens(["<late>"])
    tokenizer.save(str(weights / "tokenizer.json"))
    assert plan(*overrides).arms[0].out_dim == 40


def test_files_of_tokens_get_the_pad_token_of_the_weights(small, plan):
    rows = np.random.default_rng(0).integers(39, size=(100, 20))
    rows[:, 15:] = 39
    np.save(small.root / "rows.npy", rows)
    assert sum(plan("data.source=rows.npy").data.tokens.values()) == 1500


def test_characters_do_not_pass_for_the_tokens_of_the_weights(small, plan):
    (small.root / "other.txt").write_text("".join(np.random.default_rng(0).choice([*LETTERS, "0"], 2000)))
    with pytest.raises(InputError, match="another tokenizer: token 0 is 'A'"):
        plan("data.source=other.txt", "data.tokenizer=None")


@pytest.mark.parametrize("has_listing", [False, True])
def test_a_sharded_model_in_the_hubs_cache_loads_offline(tmp_path, monkeypatch, has_listing):
    """The cache is laid out as `hf download` leaves it. Newer versions also list the repository's files there."""
    from actbench import hub

    commit, repository = "0" * 40, tmp_path / "cache" / "models--owner--sharded"
    files = shutil.copytree(SAVED / "untied", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", unreachable)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    if has_listing:
        listed = {file.name: {"size": file.stat().st_size, "blob_id": commit} for file in files.iterdir()}
        (repository / "trees").mkdir()
        (repository / "trees" / f"{commit}.json").write_text(json.dumps({"format_version": 1, "files": listed}))
    assert len(resolve_model("llama(pretrained='owner/sharded')", root=tmp_path).pretrained.files) == 2
    if has_listing:
        assert hub.fetch("owner/sharded", "tokenizer.json", tmp_path) is None


def test_a_bucket_is_refused_as_the_hubs_cache(tmp_path, monkeypatch):
    from actbench import hub

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "gs://bucket/hub")
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", unreachable)
    with pytest.raises(InputError, match="HF_HOME or HF_HUB_CACHE: gs://bucket/hub is a URL"):
        hub.fetch("owner/model", "config.json", tmp_path)


def unreachable(*args, **kwargs):
    raise ConnectionError("there is no network")

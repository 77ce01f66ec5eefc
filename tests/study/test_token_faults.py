"""Studies of release 0.2.0 whose tokens or checkpoint it misread are told apart from those that it read correctly."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import actbench
from actbench.config import DataSettings

TEXTS = [f"Number {n}: " + " ".join(f"w{n * k * k % 997}" for k in range(60)) for n in range(1, 21)]
LONG = " ".join(f"w{k * k % 99991}" for k in range(9000))
ROWS = np.arange(2000).reshape(100, 20) ** 2 % 251 + 2
SOURCES = {
    "tokens": (ROWS, "byte-level"),
    "documents": (TEXTS, "byte-level"),
    "a long document": ([LONG], "byte-level"),
    "a long document and a BPE": ([LONG], "bpe(vocab=257)"),
    "short documents for Llama 2": (TEXTS, "llama 2"),
    "padding": (np.where(np.arange(20) < 7, ROWS, 1), "byte-level"),
    "unwritten zeros": (np.append(ROWS, [0] * 300), "byte-level"),
    "special tokens": ([f"{text}</s>." for text in TEXTS], "byte-level"),
    "a long document for Llama 2": ([LONG], "llama 2"),
}
RELEASED = {
    "tokens": "4f55a03406eb9cee 1cee293576fb5f1c",
    "documents": "a52a149919f1276f 9bad35a215905c3b",
    "a long document": "ab0bb5788ac2d33c a051288126a23cb7",
    "a long document and a BPE": "f19cb6badc5ce7c4 8afcfcc57b6cb0b3",
    "short documents for Llama 2": "a0659cdc6cf94445 c7f511585c825d83",
    "padding": "33d11d4ec301a72b cd554ecd6e916468",
    "unwritten zeros": "1da3bccf56c598ae 791f752876d85349",
    "special tokens": "e264127e1271bbd7 74d51e21b22b0737",
    "a long document for Llama 2": "e472c252dfaa107a 18956b1366ef6a1d",
}
"""The fingerprints that release 0.2.0 gave. They must never be computed again."""
SOUND = list(SOURCES)[:5]


def written(folder, name):
    """Write a source and its tokenizer, and return their settings."""
    content, kind = SOURCES[name]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet()) if kind == "byte-level" else sorted({*"▁Number:w0123456789"})
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(["</s>", "<pad>", *letters])}, []))
    tokenizer.add_special_tokens(["</s>", "<pad>"])
    if kind == "byte-level":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.save(str(folder / "tokenizer.json"))
    if isinstance(content, list):
        (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in content))
    else:
        np.save(folder / "a.npy", content)
    source = "a.jsonl" if isinstance(content, list) else "a.npy"
    return DataSettings(source=source, tokenizer=kind if kind.startswith("bpe") else "tokenizer.json")


@pytest.mark.parametrize("name", SOURCES)
def test_only_misread_tokens_lose_their_fingerprints(tmp_path, name):
    from actbench.study.token_faults import misread_tokens

    training, test = RELEASED[name].split()
    data = SimpleNamespace(fingerprint=training, test_fingerprint=test)
    manifest = SimpleNamespace(data=data, settings=SimpleNamespace(data=written(tmp_path, name)))
    assert (misread_tokens(manifest, [tmp_path / "moved", tmp_path]) is None) == (name in SOUND)
    assert misread_tokens(manifest, [tmp_path / "moved"]).startswith("may have misread")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tokens", "padding"])
def test_a_released_study_is_trained_again_only_if_its_tokens_were_wrong(tmp_path, monkeypatch, name):
    released = Path(__file__).with_name("released_tokens")
    out, config = shutil.copytree(released / name, tmp_path / "out"), shutil.copy(released / "study.py", tmp_path)
    written(tmp_path, name)
    monkeypatch.chdir(tmp_path)
    before = actbench.load(out)
    assert ("misread the tokens" in " ".join(before.report("md").split())) == (name not in SOUND)
    assert {arm.fault is None for arm in before.study.manifest.arms} == {name in SOUND}
    after = actbench.run(config, out).study
    assert not any(arm.fault for arm in after.manifest.arms)
    assert len(after.runs) == 4
    assert after.runs.keys() & before.study.runs.keys() == (after.runs.keys() if name in SOUND else set())


def test_a_damaged_baseline_and_an_ignored_key_are_faults(small):
    from actbench.study.token_faults import misread_checkpoint
    from tests.models.test_llama import SAVED, rewrite
    from tests.small import ONE_ARM

    weights = shutil.copytree(SAVED / "grouped", small.root / "weights")
    np.save(small.root / "a.npy", np.random.default_rng(0).integers(40, size=2000))
    overrides = "data.source=a.npy", "models=llama(pretrained=weights, context=8)", "activations=swiglu,geglu"
    manifest = small.plan(*ONE_ARM, *overrides).manifest

    def faults(**settings):
        stored = manifest.model_copy(update={"settings": manifest.settings.model_copy(update=settings)})
        return [misread_checkpoint(stored, arm, [small.root]) for arm in stored.arms]

    assert faults() == [None, None]
    rewrite(weights, {"hidden_act": "relu"})
    assert faults() == ["took a damaged model for the baseline, since the weights were trained with reglu", None]
    assert faults(baselines=("swiglu",)) == [None, None]
    rewrite(weights, {"hidden_act": "silu", "sliding_window": 4})
    assert all(fault.startswith("may have ignored a key") for fault in faults())

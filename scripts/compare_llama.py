"""The float32 logits of `llama(pretrained=...)` beside those of `transformers`. It needs the `bench` and `llm` extras.

    .venv/bin/python scripts/compare_llama.py                                     # tiny random Llamas, no download
    .venv/bin/python scripts/compare_llama.py HuggingFaceTB/SmolLM2-135M-Instruct # a real one, on real text
    .venv/bin/python scripts/compare_llama.py --keep tests/models/llamas [NAME]   # write what the tests compare with

Without a name, it also edits a tiny Llama's config.json in each way that is accepted.
Exits 1 if any logit differs by more than 1e-3.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.llama import logits_of

from actbench.models.llama_config import GATES, PLAIN_VALUES, WITHOUT_EFFECT

TOLERANCE = 1e-3
TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing "
    "whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great "
    "battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for those "
    "who here gave their lives that that nation might live. It is altogether fitting and proper that we should do this."
)
KEPT_LOGITS = 32
"""Of a real model's logits at each position, about so many are kept for the tests."""

_SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 64}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 48}
TINY = {
    "grouped": (
        {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True},
        {"rope_type": "default", "rope_theta": 500.0},
        torch.bfloat16,
        "1GB",
    ),
    "untied": (
        {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 12, "attention_bias": True, "mlp_bias": True},
        {"rope_type": "llama3", "rope_theta": 100.0, **_LLAMA3},
        torch.float32,
        "10KB",
    ),
}
"""Each one's config, rotary positions, stored type and largest file."""

_USUAL = {
    **dict.fromkeys(("dtype", "torch_dtype"), "bfloat16"),
    **dict.fromkeys(("attn_implementation", "_attn_implementation"), "eager"),
    **dict.fromkeys(("_name_or_path", "name_or_path", "_commit_hash", "tokenizer_class"), "x"),
    **dict.fromkeys(("initializer_range", "attention_dropout", "top_p", "typical_p"), 0.5),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "return_dict", "use_cache", "do_sample"), True),
    **dict.fromkeys(("early_stopping", "output_scores", "return_dict_in_generate", "remove_invalid_values"), True),
    **{"model_type": "llama", "transformers_version": "4.31.0", "id2label": {"0": "a"}, "label2id": {"a": 0}},
}
EDITS = {
    **{name: {"hidden_act": name} for name in GATES},
    "keys without effect": {key: _USUAL.get(key, 2) for key in WITHOUT_EFFECT},
    "plain values": {key: values[0] for key, values in PLAIN_VALUES.items()},
    "null": {"sliding_window": None, "rope_scaling": None, "head_dim": None, "anything": None},
    "a window that holds the context": {"sliding_window": 20},
    "a window that is off": {"sliding_window": 4, "use_sliding_window": False},
    "no rotary keys": {"rope_parameters": None},
    "older base": {"rope_parameters": None, "rope_theta": 30.0},
    "two bases": {"rope_theta": 30.0},
    "empty older scaling": {"rope_scaling": {}},
    "older linear scaling": {"rope_theta": 30.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "dynamic scaling": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 20},
    "llama3 over its own context": {
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.01, "high_freq_factor": 2.0}
    },
    "whole rotation": {"rope_parameters": {"rope_theta": 30.0, "partial_rotary_factor": 1.0}},
    "table stored as the head": {},
}
"""Changes to the config.json of `grouped`. Every accepted key occurs in them or in `TINY`."""


def save_tiny(name: str, folder: Path) -> None:
    """Every array is random and large, gains and biases too, so that a mistake in any of them shows."""
    sizes, rope, dtype, file_size = TINY[name]
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**_SIZES, **sizes, rope_parameters=dict(rope), rms_norm_eps=1e-2)
    model = transformers.LlamaForCausalLM(config)
    for array in model.parameters():
        torch.nn.init.normal_(array, float(array.ndim == 1) / 2, 0.4)
    model.to(dtype).save_pretrained(folder, max_shard_size=file_size)
    (folder / "generation_config.json").unlink()


def save_edited(name: str, original: Path, folder: Path) -> None:
    shutil.copytree(original, folder)
    transformers.GenerationConfig().save_pretrained(folder)  # Otherwise the keys of generation must fit together.
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | EDITS[name]))
    if name == "table stored as the head":
        tensors = load_file(original / "model.safetensors")
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def agree(name: str, tokens: np.ndarray, kept: Path | None) -> bool:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_safetensors=True)
    with torch.no_grad():
        theirs = model(torch.from_numpy(tokens)).logits.numpy()
    difference = np.abs(logits_of(name, tokens) - theirs).max()
    print(f"{Path(name).name}: {theirs.size:,} logits, up to {np.abs(theirs).max():.1f}, differ by {difference:.1e}")
    if kept:
        stride = max(1, theirs.shape[-1] // KEPT_LOGITS)
        np.savez_compressed(kept / f"{Path(name).name}.npz", tokens=tokens, logits=theirs[..., ::stride], stride=stride)
    return difference <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", help="a folder, or a repository on the Hugging Face Hub")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.name:
        tokens = transformers.AutoTokenizer.from_pretrained(args.name)([TEXT], return_tensors="np")["input_ids"]
        sys.exit(0 if agree(args.name, tokens, args.keep) else 1)
    tokens, passed = np.random.default_rng(0).integers(_SIZES["vocab_size"], size=(2, 20)), []
    with tempfile.TemporaryDirectory() as temporary:
        for name in TINY:
            save_tiny(name, folder := Path(args.keep or temporary, name))
            passed.append(agree(str(folder), tokens, args.keep))
        for name in EDITS:
            save_edited(name, Path(args.keep or temporary, "grouped"), folder := Path(temporary, "edited", name))
            passed.append(agree(str(folder), tokens, None))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()

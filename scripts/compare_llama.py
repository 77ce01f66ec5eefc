"""The float32 logits of `llama(pretrained=...)` beside those of `transformers`. It needs the `bench` and `llm` extras.

    .venv/bin/python scripts/compare_llama.py                                     # tiny random Llamas, no download
    .venv/bin/python scripts/compare_llama.py HuggingFaceTB/SmolLM2-135M-Instruct # a real one, on real text
    .venv/bin/python scripts/compare_llama.py --keep tests/models/llamas [NAME]   # write what the tests compare with

Exits 1 if any logit differs by more than 1e-3.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from support.llama import logits_of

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
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()

"""Each key of a config.json that `llama(pretrained=...)` accepts means what `transformers` takes it to mean."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from actbench.models.llama_config import GATES, PLAIN_VALUES, WITHOUT_EFFECT
from scripts.support.llama import logits_of
from tests.torch_export.speeches import SAVED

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
"""Changes to the config.json of `grouped`. Every accepted key occurs in them or in a saved Llama's own."""


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("name", EDITS)
def test_an_edited_checkpoint_gives_the_logits_of_transformers(tmp_path, name):
    folder = shutil.copytree(SAVED / "grouped", tmp_path / "edited")
    transformers.GenerationConfig().save_pretrained(folder)  # Otherwise the keys of generation must fit together.
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | EDITS[name]))
    if name == "table stored as the head":
        tensors = load_file(SAVED / "grouped" / "model.safetensors")
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    tokens = np.random.default_rng(0).integers(config["vocab_size"], size=(2, 20))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
    with torch.no_grad():
        theirs = model(torch.from_numpy(tokens)).logits.numpy()
    np.testing.assert_allclose(logits_of(str(folder), tokens), theirs, rtol=0, atol=1e-3)

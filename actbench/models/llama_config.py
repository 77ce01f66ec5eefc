"""Reads the config.json of a Llama, as `transformers` saves it.

Keys are read by an allowed list: each is honoured, or is known to leave the logits alone, or is refused.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from actbench.config.fields import Count, Positive
from actbench.errors import InputError, brief
from actbench.models.kernels import rotary_frequencies

GATES = {
    **dict.fromkeys(("silu", "swish"), "swiglu"),
    **dict.fromkeys(("gelu", "gelu_python"), "geglu"),
    **dict.fromkeys(
        ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gated(gelu_tanh)"
    ),
    "quick_gelu": "gated(gelu_sigmoid)",
    "hardswish": "gated(hard_swish)",
    "relu": "reglu",
    "sigmoid": "glu",
    "linear": "bilinear",
    **{name: f"gated({name})" for name in ("leaky_relu", "mish", "relu2", "tanh")},
}
"""The activation that computes each `hidden_act`, as a config spells it. An export writes the first name."""

WITHOUT_EFFECT = {
    # Where the file came from, and how its weights were stored and run.
    *("model_type", "_name_or_path", "name_or_path", "_commit_hash", "transformers_version", "transformers.js_config"),
    *("is_llama_config", "unsloth_version", "unsloth_fixed", "dtype", "torch_dtype", "pretraining_tp", "use_cache"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "_flash_attn_2_enabled"),
    *("output_attentions", "output_hidden_states", "return_dict", "torchscript", "use_bfloat16", "tokenizer_class"),
    *("chunk_size_feed_forward", "id2label", "label2id", "max_sequence_length", "use_sliding_window"),
    # How the weights were trained. A study has its own recipe.
    *("initializer_range", "attention_dropout", "gradient_checkpointing"),
    # How text is generated.
    *("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id", "max_length", "min_length", "do_sample"),
    *("temperature", "top_k", "top_p", "typical_p", "num_beams", "num_beam_groups", "num_return_sequences"),
    *("early_stopping", "repetition_penalty", "length_penalty", "diversity_penalty", "no_repeat_ngram_size"),
    *("encoder_no_repeat_ngram_size", "output_scores", "return_dict_in_generate", "remove_invalid_values"),
}
"""The keys that leave the logits alone, whatever their value."""
PLAIN_VALUES = {
    "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "auto_map": ({},),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
}
"""The keys that can change the model, each with the values at which it does not."""
_SCALINGS = {
    "default": (),
    "dynamic": ("factor",),  # It differs from the default only beyond the longest context, which is refused.
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
"""The kinds of rotary positions that are followed, each with the keys that it needs."""


class _Rope(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    rope_type: str | None = None
    type: str = "default"
    """The older name of `rope_type`."""
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count | None = None


class LlamaConfigFile(BaseModel):
    """The keys of config.json that decide what the model computes, with the defaults of `transformers`."""

    model_config = ConfigDict(allow_inf_nan=False)

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Count = 2048
    sliding_window: Count | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Positive = 10_000.0
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None

    @classmethod
    def read(cls, path: Path) -> "LlamaConfigFile":
        """Read the file, and refuse one whose model the `llama` family may not compute exactly."""
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"it cannot be read as JSON ({brief(error)})") from None
        kind = content.get("model_type") if isinstance(content, dict) else None
        if kind != "llama":
            raise InputError(
                f"this is another architecture: its model_type is {kind!r}, and only 'llama' can be loaded"
            )
        if content.pop("quantization_config", None):
            raise InputError("its weights are quantised, and cannot be trained. Name the model that they came from.")
        if content.get("use_sliding_window") is False:
            content["sliding_window"] = None
        try:
            config = cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        config._check_honoured()
        _refuse_others({key: content[key] for key in content if key not in {*cls.model_fields, *WITHOUT_EFFECT}})
        return config

    def _check_honoured(self) -> None:
        if self.hidden_act not in GATES:
            raise InputError(f"its hidden_act is {self.hidden_act!r}, and only these are known: {', '.join(GATES)}")
        if self.attention_bias != self.mlp_bias:
            raise InputError("attention_bias and mlp_bias differ, and a llama has biases in both or in neither")
        rope, kind = self._rope, self._scaling
        if kind not in _SCALINGS or (kind == "llama3" and rope.high_freq_factor <= rope.low_freq_factor):
            raise InputError(f"its rotary positions are scaled as {kind!r} in a way that a llama here cannot follow")
        if missing := [key for key in _SCALINGS[kind] if key not in rope.model_fields_set]:
            raise InputError(f"its rotary positions are scaled as {kind!r}, and lack the {missing[0]} for that")
        _refuse_others(rope.model_extra or {})

    @property
    def gate(self) -> str:
        """The activation that the weights were trained with, as a config spells it."""
        return GATES[self.hidden_act]

    def check_context(self, context: int) -> None:
        """Refuse a context that the weights were not made for. Within a sliding window, attention is the usual one."""
        if context > (longest := self.max_position_embeddings):
            raise InputError(f"context={context} is longer than the {longest:,} that the weights were trained for")
        if self.sliding_window and context > self.sliding_window:
            raise InputError(
                f"its config.json has sliding_window={self.sliding_window}, and a llama here attends to its whole "
                f"context of {context}. Give context={self.sliding_window} or less, at which the two agree."
            )

    def arguments(self) -> dict[str, Any]:
        """Return every argument of the `llama` family that the checkpoint decides."""
        base = self._rope.rope_theta or self.rope_theta
        head_width = self.head_dim or self.hidden_size // self.num_attention_heads
        return {
            "width": self.hidden_size,
            "depth": self.num_hidden_layers,
            "heads": self.num_attention_heads,
            "kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "hidden": self.intermediate_size,
            "qk_norm": False,
            "tied": self.tie_word_embeddings,
            "head_width": head_width,
            "rope_base": base,
            "rope_frequencies": self._scaled(rotary_frequencies(head_width, base)),
            "norm": "rms",
            "norm_epsilon": self.rms_norm_eps,
            "bias": self.mlp_bias,
            **dict.fromkeys(("experts", "active", "balance")),
        }

    def scaling(self) -> dict[str, Any]:
        """Return the scaling of rotary positions, in keys that mean the same whatever a config's longest context is."""
        keys = {"rope_type": self._scaling, **{key: getattr(self._rope, key) for key in _SCALINGS[self._scaling]}}
        return keys | (
            {"original_max_position_embeddings": self._original_context} if self._scaling == "llama3" else {}
        )

    @property
    def _original_context(self) -> int:
        return self._rope.original_max_position_embeddings or self.max_position_embeddings

    @property
    def _rope(self) -> _Rope:
        """The rotary positions. As in `transformers`, the older key counts unless it is empty."""
        older = self.rope_scaling
        return older if older and older.model_fields_set else self.rope_parameters or _Rope()

    @property
    def _scaling(self) -> str:
        return self._rope.rope_type or self._rope.type

    def _scaled(self, frequencies: list[float]) -> tuple[float, ...]:
        """Return the scaled rotary frequencies, or none if they are not scaled.

        Llama 3 slows only the pairs that made few turns within its original context.
        """
        rope = self._rope
        if self._scaling == "linear":
            return tuple(frequency / rope.factor for frequency in frequencies)

        def scaled(frequency: float) -> float:
            turns = self._original_context * frequency / (2 * math.pi)
            kept = min(1, max(0, (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)))
            return frequency * (kept + (1 - kept) / rope.factor)

        return tuple(map(scaled, frequencies)) if self._scaling == "llama3" else ()


def _refuse_others(others: Mapping[str, Any]) -> None:
    """Refuse the keys that are not honoured, unless they have their plain value. Null is that of an unknown key."""
    keys = [key for key, value in others.items() if value not in PLAIN_VALUES.get(key, ())]
    if keys := [key for key in keys if others[key] is not None or key == "is_causal"]:
        listed = ", ".join(f"{key}={json.dumps(others[key]):.60}" for key in keys)
        raise InputError(
            f"it has {listed}, which may change what the model computes, and a llama here does not follow that. If "
            f"the model is a plain Llama, delete {', '.join(keys)} from config.json in a copy of its folder, and name "
            "the copy. `hf download NAME --local-dir FOLDER` makes one."
        )

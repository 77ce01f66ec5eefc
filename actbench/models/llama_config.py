"""The config.json that `transformers` saves with a Llama, as arguments of the `llama` family."""

import json
import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from actbench.config.fields import Count, Positive
from actbench.errors import InputError, brief
from actbench.models.rotary import rotary_frequencies


class _Rope(BaseModel):
    rope_type: str | None = None
    type: str = "default"
    """The older name of `rope_type`."""
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count | None = None


class LlamaConfigFile(BaseModel):
    """The keys that decide what the model computes. The defaults are those of `transformers`."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Positive = 10_000.0
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None

    @classmethod
    def read(cls, path: Path) -> "LlamaConfigFile":
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"it cannot be read as JSON ({brief(error)})") from None
        kind = content.get("model_type") if isinstance(content, dict) else None
        if kind != "llama":
            raise InputError(
                f"this is another architecture: its model_type is {kind!r}, and only 'llama' can be loaded"
            )
        if content.get("quantization_config"):
            raise InputError("its weights are quantised, and cannot be trained. Name the model that they came from.")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None

    def arguments(self) -> dict[str, Any]:
        """Every argument of the family that the weights decide."""
        if self.attention_bias != self.mlp_bias:
            raise InputError("attention_bias and mlp_bias differ, and a llama has biases in both or in neither")
        rope = self.rope_scaling or self.rope_parameters or _Rope()
        base = rope.rope_theta or self.rope_theta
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
            "rope_frequencies": self._scaled(rope, rotary_frequencies(head_width, base)),
            "norm": "rms",
            "norm_epsilon": self.rms_norm_eps,
            "bias": self.mlp_bias,
        }

    def _scaled(self, rope: _Rope, frequencies: list[float]) -> tuple[float, ...]:
        """Empty if they are not scaled. Llama 3 slows only the pairs that made few turns in its first context."""
        kind = rope.rope_type or rope.type
        if kind in ("default", "dynamic"):  # The second differs only beyond the longest context, which is refused.
            return ()
        if kind == "linear":
            return tuple(frequency / rope.factor for frequency in frequencies)
        if kind != "llama3" or rope.high_freq_factor <= rope.low_freq_factor:
            raise InputError(f"its rotary positions are scaled as {kind!r} in a way that a llama here cannot follow")
        context = rope.original_max_position_embeddings or self.max_position_embeddings

        def scaled(frequency: float) -> float:
            turns = context * frequency / (2 * math.pi)
            kept = min(1, max(0, (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)))
            return frequency * (kept + (1 - kept) / rope.factor)

        return tuple(map(scaled, frequencies))

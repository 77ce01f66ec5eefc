"""Reads a trained Llama's config.json and safetensors weights, as `transformers` saves them. It reads no pickle."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel, ValidationError

from actbench import hub
from actbench.config.fields import Count, Positive
from actbench.data.cache import file_digest
from actbench.errors import InputError, brief, concerning
from actbench.models.kernels import rotary_frequencies
from actbench.records import digest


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
    """The keys of config.json that decide what the model computes, with the defaults of `transformers`."""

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
        """Return every argument of the `llama` family that the checkpoint decides."""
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
        """Return the scaled rotary frequencies, or none if they are not scaled.

        Llama 3 slows only the pairs that made few turns within its original context.
        """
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


_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16, "F64": jnp.float32}
_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class _Tensor:
    path: str
    """The path of the parameter in the `llama` family."""
    shape: tuple[int, ...]
    """The shape in the checkpoint, where a matrix's outputs come first."""


@dataclass(frozen=True)
class Pretrained:
    """A checkpoint whose headers have been checked. Its weights are read whenever runs start, and are not kept."""

    name: str
    digest: str
    """The digest of the weight files. It goes into run IDs, which therefore do not depend on where the files lie."""
    root: Path = field(compare=False)
    config: LlamaConfigFile = field(compare=False)
    arguments: Mapping[str, Any] = field(compare=False)
    """The arguments of the family that the checkpoint decides."""
    files: tuple[Path, ...] = field(compare=False)
    abstract: Mapping[str, jax.ShapeDtypeStruct] = field(compare=False)
    """The shapes and types of what `read` returns."""

    @classmethod
    def find(cls, name: str, root: Path) -> "Pretrained":
        """Find and check the checkpoint `name`, a folder relative to `root` or a repository on the Hub."""
        if (config_file := hub.fetch(name, "config.json", root)) is None:
            raise InputError(f"{name} has no config.json. Give a model that `transformers` saved.")
        with concerning(f"{name}/config.json"):
            config = LlamaConfigFile.read(config_file)
            arguments = config.arguments()
        files = _weight_files(name, root)
        abstract = _checked_headers(name, files, _tensors(config.vocab_size, arguments))
        return cls(name, _digest(files), root, config, arguments, files, abstract)

    def read(self) -> dict[str, np.ndarray]:
        """Read the tensors as they are stored, by their names in the checkpoint."""
        tensors: dict[str, np.ndarray] = {}
        for path in self.files:
            with _opened(path) as file:
                tensors |= {name: file.get_tensor(name) for name in self.abstract.keys() & file.keys()}
        if _digest(self.files) != self.digest:
            raise InputError(f"the weights of {self.name} have changed since this study was planned. Run it again.")
        return tensors

    def params(self, tensors: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Convert the tensors from `read` into the family's float32 parameters, by path."""
        return {
            tensor.path: (tensors[name] if name == _TABLE else tensors[name].T).astype(jnp.float32)
            for name, tensor in _tensors(self.config.vocab_size, self.arguments).items()
        }


def _tensors(vocabulary: int, sizes: Mapping[str, Any]) -> dict[str, _Tensor]:
    """Describe every tensor that a checkpoint of these sizes holds, by its name there."""
    width, hidden = sizes["width"], sizes["hidden"]
    queries, keys = sizes["heads"] * sizes["head_width"], sizes["kv_heads"] * sizes["head_width"]
    found = {_TABLE: _Tensor("tokens/table", (vocabulary, width)), "model.norm.weight": _Tensor("norm/scale", (width,))}
    if not sizes["tied"]:
        found[_HEAD] = _Tensor("head/kernel", (vocabulary, width))
    for index in range(sizes["depth"]):
        theirs, ours = f"model.layers.{index}", f"blocks/{index}"
        for name, path in (("input_layernorm", "attention_norm"), ("post_attention_layernorm", "norm")):
            found[f"{theirs}.{name}.weight"] = _Tensor(f"{ours}/{path}/scale", (width,))
        for name, path, shape in (
            ("self_attn.q_proj", "attention/query", (queries, width)),
            ("self_attn.k_proj", "attention/key", (keys, width)),
            ("self_attn.v_proj", "attention/value", (keys, width)),
            ("self_attn.o_proj", "attention/out", (width, queries)),
            ("mlp.gate_proj", "feed_forward/up/gate", (hidden, width)),
            ("mlp.up_proj", "feed_forward/up/value", (hidden, width)),
            ("mlp.down_proj", "feed_forward/down", (width, hidden)),
        ):
            found[f"{theirs}.{name}.weight"] = _Tensor(f"{ours}/{path}/kernel", shape)
            if sizes["bias"]:
                found[f"{theirs}.{name}.bias"] = _Tensor(f"{ours}/{path}/bias", shape[:1])
    return found


def _weight_files(name: str, root: Path) -> tuple[Path, ...]:
    hub.llm_library("safetensors", "llama(pretrained=...)")
    if single := hub.fetch(name, "model.safetensors", root):
        return (single,)
    if (index := hub.fetch(name, "model.safetensors.index.json", root)) is None:
        raise InputError(
            f"{name} has no model.safetensors. Weights in PyTorch's own format are pickles, which can run code and "
            "are never read. Save the model again with save_pretrained, which writes safetensors."
        )
    try:
        parts = sorted({Path(part).name for part in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not an index of safetensors files ({brief(error)})") from None
    files = []
    for part in parts:
        if (file := hub.fetch(name, part, root)) is None:
            raise InputError(f"{name} lacks {part}, which {index.name} lists")
        files.append(file)
    return tuple(files)


def _checked_headers(name: str, files: tuple[Path, ...], wanted: dict[str, _Tensor]) -> dict[str, jax.ShapeDtypeStruct]:
    found = {}
    for path in files:
        with _opened(path) as file:
            # Older checkpoints store the rotary frequencies, which follow from the config.
            for key in (key for key in file.keys() if not key.endswith("rotary_emb.inv_freq")):  # noqa: SIM118
                header = file.get_slice(key)
                found[key] = path, tuple(header.get_shape()), header.get_dtype()
    if _HEAD in found and _HEAD not in wanted and _TABLE in found:
        _check_tied(found.pop(_HEAD)[0], found[_TABLE][0])
    for key, (path, shape, dtype) in found.items():
        if key not in wanted:
            raise InputError(
                f"{path} is of another architecture: it holds {key}, and its config.json has no such layer"
            )
        if shape != wanted[key].shape:
            raise InputError(f"{path} disagrees with its config.json: {key} has shape {shape}, not {wanted[key].shape}")
        if dtype not in _DTYPES:
            raise InputError(f"{path} holds {key} as {dtype}. Quantised weights cannot be trained.")
    if missing := [key for key in wanted if key not in found]:
        raise InputError(f"the safetensors of {name} lack {missing[0]}, which its config.json calls for")
    return {key: jax.ShapeDtypeStruct(shape, _DTYPES[dtype]) for key, (_, shape, dtype) in found.items()}


def _check_tied(head_path: Path, table_path: Path) -> None:
    with _opened(head_path) as heads, _opened(table_path) as tables:
        if not np.array_equal(heads.get_tensor(_HEAD), tables.get_tensor(_TABLE)):
            raise InputError(f"{head_path} holds an output layer of its own, and its config.json says that it is tied")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = hub.llm_library("safetensors", "llama(pretrained=...)")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is cut short or is not safetensors ({brief(error)}). Fetch it again.") from None


def _digest(files: tuple[Path, ...]) -> str:
    return digest([file_digest(path) for path in files])

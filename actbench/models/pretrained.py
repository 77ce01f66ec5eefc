"""Finds a trained Llama and reads its safetensors weights, as `transformers` saves them. It reads no pickle."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from actbench import hub
from actbench.data.cache import file_digest
from actbench.errors import InputError, brief, concerning
from actbench.models.llama_config import LlamaConfigFile
from actbench.records import digest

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
        config = read_config(name, root)
        arguments = config.arguments()
        files = _weight_files(name, root)
        abstract = _checked_headers(name, files, stored_tensors(config.vocab_size, arguments))
        return cls(name, _digest(files), root, config, arguments, files, abstract)

    def has_tokenizer(self, name: str | None) -> bool:
        """Return whether the weights come with a tokenizer.json, and this value of `data.tokenizer` names it."""
        if name is None or Path(name) not in (Path(self.name), Path(self.name, "tokenizer.json")):
            return False
        with contextlib.suppress(InputError):  # Files of tokens can do without it.
            return hub.fetch(self.name, "tokenizer.json", self.root) is not None
        return False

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
        tensors = {_TABLE: tensors[_HEAD], **tensors} if _HEAD in tensors else tensors  # A tied table has either name.
        return {
            tensor.path: (tensors[name] if name == _TABLE else tensors[name].T).astype(jnp.float32)
            for name, tensor in stored_tensors(self.config.vocab_size, self.arguments).items()
        }


def read_config(name: str, root: Path) -> LlamaConfigFile:
    """Read and check the config.json of the checkpoint `name`."""
    if (path := hub.fetch(name, "config.json", root)) is None:
        raise InputError(f"{name} has no config.json. Give a model that `transformers` saved.")
    with concerning(f"{name}/config.json"):
        return LlamaConfigFile.read(path)


def stored_tensors(vocabulary: int, sizes: Mapping[str, Any]) -> dict[str, _Tensor]:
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
    index = hub.fetch_first(name, ("model.safetensors", "model.safetensors.index.json"), root)
    if index is not None and index.suffix == ".safetensors":
        return (index,)
    if index is None:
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
    found: dict[str, tuple[Path, tuple[int, ...], str]] = {}
    for path in files:
        with _opened(path) as file:
            # Older checkpoints store the rotary frequencies, which follow from the config.
            for key in (key for key in file.keys() if not key.endswith("rotary_emb.inv_freq")):  # noqa: SIM118
                if key in found:
                    raise InputError(f"{found[key][0]} and {path.name} both hold {key}. Fetch the model again.")
                header = file.get_slice(key)
                found[key] = path, tuple(header.get_shape()), header.get_dtype()
    if _HEAD in found and _HEAD not in wanted and _TABLE in found:
        _check_tied(found.pop(_HEAD)[0], found[_TABLE][0])
    elif _HEAD in found and _HEAD not in wanted:
        wanted = {_HEAD if key == _TABLE else key: tensor for key, tensor in wanted.items()}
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

"""This module writes a trained `llama` as a folder that `transformers` loads.

The folder names one of that library's own architectures if one computes the same function. Otherwise it has its own
model type and modelling file, so nothing can load it as a model that it is not.
"""

import dataclasses
import importlib
import importlib.resources
import json
import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from actbench import hub
from actbench.activations import Activation
from actbench.errors import InputError, concerning
from actbench.models import ModelConfig, ModelSpec, Network, Weights
from actbench.models.kernels import rotary_frequencies
from actbench.models.llama_config import GATES
from actbench.models.pretrained import stored_tensors
from actbench.records import Study
from actbench.resolve import resolve
from actbench.runtime import fixed_settings
from actbench.store import StudyFolder
from actbench.study.plan import Plan
from actbench.study.specs import forward_behaviour
from actbench.study.trained import restore_network, run_with_weights
from actbench.torch_export.modules import TrainedSite, trained_sites
from actbench.torch_export.printing import module_source
from actbench.torch_export.tokenizer import Exported, exported
from actbench.version import VERSION

_ARGUMENTS = (
    *("width", "depth", "heads", "kv_heads", "hidden", "context", "qk_norm", "tied", "head_width", "rope_base"),
    *("rope_frequencies", "norm", "norm_epsilon", "dropout", "bias", "pretrained"),
)
"""The arguments of the family that the folder accounts for. Any other must leave the forward pass as it is."""
_NORMS = ("rms", "layer", "none")
_STOCK = {"llama": "LlamaForCausalLM", "arcee": "ArceeForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_MODELLING = "modeling_actbench"


@fixed_settings()
def save_pretrained(folder: StudyFolder, study: Study, run_id: str, out: Path, plan: Callable[[], Plan] | None) -> None:
    """Write a run into the new or empty folder `out`. `plan` gives the study's data, if its tokenizer is wanted."""
    if (out.is_symlink() and not out.exists()) or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise InputError(f"{out} exists and is not an empty folder. Choose another, since nothing is overwritten.")
    hub.llm_library("safetensors", "save_pretrained")
    network, weights = restore_network(folder, study, run_id)
    with concerning(f"run {run_id}"):
        llama = Llama(network, weights)
    tokenizer = None
    if plan:
        try:
            dataset = plan().arm_of(run_with_weights(folder, study, run_id)).dataset
        except InputError as error:
            raise InputError(
                f"the tokenizer comes from the study's data: {error} Or give tokenizer=False, for the model alone."
            ) from None
        if (tokenizer := exported(dataset)) is None:
            warnings.warn(
                f"{out} gets no tokenizer, because the study read token files and data.tokenizer names none. Load the "
                "one that made those tokens separately. lm-eval takes it as tokenizer=NAME.",
                stacklevel=4,
            )
    llama.write(out, tokenizer, f"run {run_id}")


class Llama:
    """A trained Llama in the terms of `transformers`. Making one refuses any model that it cannot describe exactly."""

    def __init__(self, network: Network, weights: Weights) -> None:
        model = network.model_config.model
        if model.family.source or model.family.name != "llama":
            raise InputError(
                f"save_pretrained writes the built-in llama, and this model is {model.family.name}"
                f"{', from a plugin' * bool(model.family.source)}. `results.to_torch` gives any model's activations."
            )
        if model.arguments["experts"]:
            raise InputError("a mixture of experts cannot be written. `results.to_torch` gives its activations.")
        if model.arguments["norm"] not in _NORMS:
            raise InputError(f"a llama with norm={model.arguments['norm']} cannot be written for transformers")
        network, weights = _without_multipliers(network, weights)
        self._network, self._arrays, self._model = network, network.named(weights), model
        sizes = {name: model.arguments[name] for name in _ARGUMENTS}
        self._sizes = sizes | {"head_width": sizes["head_width"] or sizes["width"] // sizes["heads"]}
        sites = trained_sites(network, weights)
        self._sites: list[TrainedSite] = [*sites.values()]
        self._activation = self._sites[0].activation
        is_usual = [*sites] == [f"blocks/{index}/feed_forward/up" for index in range(sizes["depth"])]
        if not is_usual or any(site.activation != self._activation for site in self._sites):
            raise InputError("it has other activations than one in all feed-forward blocks, which cannot be written")
        self._check_forward(network.model_config, sizes)
        self._rope = self._rope_scaling()
        self._hidden_act = _hidden_act(self._activation)
        self._kind = self._stock_kind()
        self._code = {} if self._kind else self._own_code()

    def _check_forward(self, config: ModelConfig, sizes: Mapping[str, Any]) -> None:
        """Refuse a model that computes anything more than a Llama of these sizes with this one activation."""
        family = config.model.family
        others = {name: value.default for name, value in family.parameters.items() if name not in sizes}
        plain = ModelConfig(
            ModelSpec(family, {**sizes, **others}), self._activation, "he", config.in_shape, config.out_dim
        )
        if forward_behaviour(plain) != forward_behaviour(config):
            changed = [
                f"{name}={value!r}"
                for name, value in config.model.arguments.items()
                if value != others.get(name, value)
            ]
            cause = ", ".join(changed) or f"init={config.init} or its activation"
            raise InputError(f"{cause} makes it differ from a plain Llama in a way that cannot be written")

    def _rope_scaling(self) -> dict[str, Any] | None:
        """Return the scaling of rotary positions as a config gives it, or None if no config can."""
        if not self._sizes["rope_frequencies"]:
            return {"rope_type": "default"}
        return self._model.pretrained.config.scaling() if self._model.pretrained else None

    def _stock_kind(self) -> str | None:
        """Return the model type of `transformers` that computes this model, if there is one."""
        sizes, gated = self._sizes, self._activation.gated
        if self._hidden_act is None or self._rope is None or sizes["norm"] != "rms":
            return None
        if sizes["qk_norm"]:
            return "qwen3" if gated and not sizes["bias"] else None
        return None if sizes["width"] % sizes["heads"] else "llama" if gated else "arcee"

    def _own_code(self) -> dict[str, str]:
        modelling = importlib.resources.files(__package__).joinpath(f"{_MODELLING}.py.in").read_text("utf-8")
        origin = "model.safetensors has each block's learned values." * self._activation.learn
        activation = module_source(self._activation, self._sizes["hidden"], origin=origin)
        return {f"{_MODELLING}.py": modelling, "activation.py": activation}

    def config(self, tokenizer: Exported | None) -> dict[str, Any]:
        """Return config.json. Rotary positions have the older keys too, without which `transformers` 4 has its own."""
        sizes, rope = self._sizes, self._rope if self._kind else {"rope_type": "default"}
        assert rope is not None
        marks = (tokenizer.start, tokenizer.end) if tokenizer and tokenizer.has_documents else (None, None)
        config = {
            "model_type": self._kind,
            "architectures": [_STOCK.get(self._kind or "")],
            "hidden_act": self._hidden_act,
            "vocab_size": self._network.model_config.out_dim,
            "hidden_size": sizes["width"],
            "intermediate_size": sizes["hidden"],
            "num_hidden_layers": sizes["depth"],
            "num_attention_heads": sizes["heads"],
            "num_key_value_heads": sizes["kv_heads"],
            "head_dim": sizes["head_width"],
            "max_position_embeddings": sizes["context"],
            "rms_norm_eps": sizes["norm_epsilon"],
            "tie_word_embeddings": sizes["tied"],
            "attention_bias": sizes["bias"],
            "mlp_bias": sizes["bias"],
            "attention_dropout": 0.0,
            "rope_parameters": {**rope, "rope_theta": sizes["rope_base"]},
            "rope_theta": sizes["rope_base"],
            "bos_token_id": marks[0],
            "eos_token_id": marks[1],
            "pad_token_id": None,
            "use_cache": True,
            "dtype": "float32",
        }
        if self._kind:
            return config if rope["rope_type"] == "default" else config | {"rope_scaling": config["rope_parameters"]}
        classes = {"AutoConfig": "Config", "AutoModel": "Model", "AutoModelForCausalLM": "ForCausalLM"}
        return config | {
            "model_type": "actbench_llama",
            "architectures": ["ActbenchLlamaForCausalLM"],
            "auto_map": {auto: f"{_MODELLING}.ActbenchLlama{own}" for auto, own in classes.items()},
            "hidden_act": "activation.py",
            "gated": self._activation.gated,
            "norm": sizes["norm"],
            "qk_norm": sizes["qk_norm"],
            "rope_frequencies": sizes["rope_frequencies"]
            or rotary_frequencies(sizes["head_width"], sizes["rope_base"]),
        }

    def tensors(self) -> dict[str, np.ndarray]:
        """Return every trained array, by its name and in its layout in `transformers`."""
        sizes, arrays = self._sizes, self._arrays
        paths = {
            name: tensor.path for name, tensor in stored_tensors(self._network.model_config.out_dim, sizes).items()
        }
        for name, path in list(paths.items()):
            if path.endswith("norm/scale"):
                paths[name.removesuffix("weight") + "bias"] = path.removesuffix("scale") + "bias"
            if ".gate_proj." in name and not self._activation.gated:
                paths[name.replace("gate_proj", "up_proj")] = paths.pop(name)
        tensors: dict[str, np.ndarray] = {}
        for index, site in enumerate(self._sites):
            theirs = f"model.layers.{index}"
            tensors |= {f"{theirs}.mlp.activation.{name}": array for name, array in site.parameters.items()}
            for letter, ours in (("q", "query"), ("k", "key")):
                name = f"{letter}_norm" if self._kind else f"{letter}_proj.norm"
                paths[f"{theirs}.self_attn.{name}.weight"] = f"blocks/{index}/attention/{ours}_norm/scale"
        trained = {leaf.path for leaf in self._network.leaves if leaf.trained and not leaf.is_knob}
        if left := sorted(trained - {*paths.values()}):
            raise InputError(f"the model has weights that a Llama of transformers has no place for, such as {left[0]}")
        for name, path in paths.items():
            if path in trained:
                tensors[name] = arrays[path].T if path.endswith("/kernel") else arrays[path]
        return {name: np.array(array, np.float32, order="C") for name, array in tensors.items()}

    def write(self, out: Path, tokenizer: Exported | None, origin: str) -> None:
        """Write the folder. config.json comes last, so a folder that a kill left unfinished does not load."""
        tensors = self.tensors()
        texts = {**self._code, **(tokenizer.files(self._sizes["context"]) if tokenizer else {})}
        texts["README.md"] = _card(origin, is_stock=bool(self._kind), has_tokenizer=bool(tokenizer))
        texts["config.json"] = json.dumps(self.config(tokenizer), indent=2) + "\n"
        safetensors, file = importlib.import_module("safetensors.numpy"), out / "model.safetensors"
        try:
            out.mkdir(parents=True, exist_ok=True)
            safetensors.save_file(tensors, file, {"format": "pt"})
            for name, text in texts.items():
                (out / name).write_text(text, "utf-8")
            shutil.copymode(out / "config.json", file)  # The library makes a file that only its owner can read.
        except (OSError, importlib.import_module("safetensors").SafetensorError) as error:
            for name in (file.name, *texts) if out.is_dir() else ():
                (out / name).unlink(missing_ok=True)
            raise InputError(f"cannot write to {out}: {getattr(error, 'strerror', None) or error}") from None


def _without_multipliers(network: Network, weights: Weights) -> tuple[Network, Weights]:
    """Return a plain Llama that computes the same, with each of muP's multipliers folded into the layer before it."""
    config, arrays = network.model_config, network.named(weights)
    if config.mup is None:
        return network, weights
    sizes = config.model.arguments
    factors = {
        path.removesuffix("attend") + ("query_norm" if sizes["qk_norm"] else "query"): factor
        for path, factor in config.mup.multipliers.items()
        if path.endswith("/attend")
    }
    if sizes["tied"]:
        factors["norm"] = config.mup.multipliers["tokens"]
        if sizes["norm"] == "none" and factors["norm"] != 1:
            raise InputError("under muP, a tied llama with norm=none has no weights that could hold its logits' factor")
    plain = Network(dataclasses.replace(config, model=dataclasses.replace(config.model, base=None)))
    folded = {
        path: array * factors[layer] for path, array in arrays.items() if (layer := path.rpartition("/")[0]) in factors
    }
    return plain, plain.from_named(arrays | folded)


def _hidden_act(activation: Activation) -> str | None:
    """Return the name under which `transformers` has this function, whether or not it is a gate here."""
    if activation.two_inputs or activation.definition.source or activation.definition.written:
        return None
    identity = dataclasses.replace(activation, gated=True).identity
    return next((name for name, text in GATES.items() if resolve(text).identity == identity), None)


def _card(origin: str, is_stock: bool, has_tokenizer: bool) -> str:
    trust = "" if is_stock else ", trust_remote_code=True"
    lines = [
        "---\nlibrary_name: transformers\n---\n",
        f"A Llama that actbench {VERSION} trained, as {origin}.",
        *[f"Its code is in activation.py and {_MODELLING}.py."] * (not is_stock),
        *["The folder has no tokenizer."] * (not has_tokenizer),
        f"\n```python\nmodel = transformers.AutoModelForCausalLM.from_pretrained(folder{trust})",
        *[f"tokenizer = transformers.AutoTokenizer.from_pretrained(folder{trust})"] * has_tokenizer,
        "```\n",
    ]
    return "\n".join(lines)

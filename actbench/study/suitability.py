"""Checks that a model suits its data and can give honest scores on it, and that its runs can fit into memory.

Each size here is a lower bound, and is held against all the memory that a run could have. So nothing that can train is
refused. `training.cost` asks the compiler about the sizes in between, when their runs are about to train.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.extend import core
from jax.flatten_util import ravel_pytree
from jax.interpreters.partial_eval import dce_jaxpr

from actbench import hub
from actbench.config import Settings, TrainSettings
from actbench.config.cluster import most_task_bytes
from actbench.data import Dataset, TrainingData
from actbench.data.memory import size
from actbench.data.tokenizers import read_tokenizer
from actbench.data.tokens.stand_in import StandInData
from actbench.errors import InputError
from actbench.models import Counts, Hyperparameters, ModelConfig, ModelSpec, Network
from actbench.models.pretrained import Pretrained
from actbench.models.rewriting import CONVOLUTION, without_output_layer
from actbench.resolve import resolve
from actbench.study.sweep import Candidate
from actbench.training import packing
from actbench.training.batches import index_dtype
from actbench.training.step import piece_count
from actbench.training.workload import Workload

_SHORTEST_SIGNAL = 16
"""A vector with fewer numbers is taken for a row of unrelated features."""


def check_kind(model: ModelSpec, dataset: Dataset) -> None:
    """Refuse a model that was made for another kind of input."""
    data, context = dataset.training, model.context
    if context is not None and not (type(context) is int and context > 0):
        raise InputError(f"context must be a number of tokens, not {context!r}")
    if context and data.task.name != "language":
        raise InputError(
            f"it does not suit this data: a model with a `context` takes text, and this is {data.task.name} on "
            f"examples of shape {data.in_shape}. Use vit for images and signals, or resmlp for tables."
        )
    if model.pretrained:
        _check_vocabulary(model.pretrained, dataset)
    if not model.family.spatial or len(data.in_shape) != 1 or data.task.name == "language":
        return
    categories = [column.name for column in dataset.columns if column.kind == "category"]
    if categories or data.in_shape[0] < _SHORTEST_SIGNAL:
        found = f"the category column {categories[0]!r}" if categories else f"only {data.in_shape[0]} numbers"
        raise InputError(
            f"it does not suit this data: it takes images or signals, and an example here has {found}. Use mlp or "
            "resmlp. If these are signals, give them in an .npz with shape (examples, length, channels)."
        )


def _check_vocabulary(pretrained: Pretrained, dataset: Dataset) -> None:
    """Refuse data that another tokenizer made. The model would train, but its scores would not show what it knew."""
    name, size, found = pretrained.name, pretrained.config.vocab_size, dataset.training.task.out_dim
    if found != size:
        raise InputError(
            f"its weights have a vocabulary of {size:,}, and the data has one of {found:,}. Set "
            f"data.tokenizer={name!r} for text, and data.vocab_size={size} for files of its tokens or if its "
            "tokenizer has another size."
        )
    is_text = dataset.tokenizer is not None or dataset.classes
    if not (is_text and (path := hub.fetch(name, "tokenizer.json", pretrained.root))):
        return
    # Bytes and characters have no vocabulary of tokens, and a tokenizer of bytes would have no more tokens than they.
    own, spelled = read_tokenizer(path).vocabulary[:size], dataset.vocabulary or dataset.classes
    if not spelled and len(own) > 256:
        raise InputError(f"its weights were trained with the tokens of {path}, not bytes. Set data.tokenizer={name!r}.")
    for token, (ours, theirs) in enumerate(zip(spelled, own, strict=False)):
        if ours != theirs:
            raise InputError(
                f"its weights were trained with another tokenizer: token {token} is {theirs!r} in {path}, and "
                f"{ours!r} in the data. Set data.tokenizer={name!r}."
            )


def with_own_gates(
    candidates: list[Candidate], models: Iterable[ModelSpec], settings: Settings
) -> tuple[list[Candidate], list[str]]:
    """Return the candidates, with the gates that pretrained models were trained with as baselines, and warnings.

    Any other activation damages the weights, so it is a baseline only if the user names it in `baselines`.
    """
    gates = {model.pretrained.config.gate: model.pretrained.name for model in models if model.pretrained}
    own, warnings = [], []
    for gate, name in gates.items():
        found = [each.text for each in candidates if each.activation.identity == resolve(gate).identity]
        own += found[:1]
        if not found and settings.baselines:
            warnings.append(f"{name} was trained with {gate}, which is no arm, so every arm starts as a damaged model.")
        elif not found:
            raise InputError(
                f"activations: {name} was trained with {gate}, and any other activation damages it. Add {gate!r}, "
                "which is then the baseline. To compare damaged models only, name `baselines`."
            )
    if settings.baselines or not gates:
        return candidates, warnings
    return [replace(each, baseline=each.text in own) for each in candidates], warnings


def check_behaviour(
    written: ModelConfig, counts: Counts, data: TrainingData, batch_size: int, trains: bool = True
) -> None:
    """Refuse a model whose traced computation is not what a study needs. Only one that `trains` is also run."""
    _check_output(counts.out_shape, batch_size, data)
    if written.model.family.has_sites and not counts.live_sites:
        raise InputError(
            "no site was found: the model's output never passes through a layer with `act`'s activation "
            "(act.dense, act.conv or act(n)), so swapping would change nothing"
        )
    if written.model.family.source:
        # Evaluation uses the other mode, and batches of another size.
        network = Network(written)
        outputs, _ = jax.eval_shape(network.apply, network.abstract_weights(), written.inputs(batch_size + 1))
        _check_output(outputs.shape, batch_size + 1, data)
        # The check holds three copies of the weights. Where a login node cannot, it is left to the workers.
        if trains and written.model.context and 12 * counts.params <= _host_bytes() // 2:
            _check_causal(network)


def model_warnings(written: ModelConfig, train: TrainSettings) -> Iterator[str]:
    """Yield warnings about the model, as clauses that follow its name, and refuse micro-batches that it cannot take."""
    if _draws_random_numbers(written):
        yield (
            "draws random numbers when it is evaluated, as dropout that is left on does, which worsens its scores. "
            "Use act.dropout or Flax's Dropout, or take a `train` argument."
        )
    if train.accumulate > 1 and any(leaf.is_statistic for leaf in Network(written).leaves):
        if train.micro_batch < 2:
            raise InputError("batch normalisation needs micro-batches of 2 or more. Lower train.accumulate.")
        yield (
            f"normalises over each micro-batch of {train.micro_batch} examples, so train.accumulate changes its "
            "results."
        )


def check_patience(settings: Settings, train: TrainSettings, data: TrainingData, is_rung: bool) -> Iterator[str]:
    """Refuse `train.patience` where a comparison needs whole runs, and yield a warning if it can stop none.

    `train` has the length in steps, and the evaluations that `train.eval_share` allows.
    """
    if not train.patience:
        return
    budget = settings.budget
    for is_wrong, cause in (
        (data.val is None, "needs a validation split, and there is none. Raise data.val_fraction"),
        (
            is_rung,
            "would falsify a ladder's speed-ups, which count the FLOPs of whole runs. List the sizes in `models`",
        ),
        (budget.match == "time", "would leave arms with unequal training time. Set budget.match='params'"),
        (
            budget.match != "none" and budget.adjust == "steps",
            "would undo the matching of FLOPs by steps. Set budget.adjust='width'",
        ),
    ):
        if is_wrong:
            raise InputError(f"train.patience {cause}, or set train.patience=None.")
    if (evaluations := math.ceil(train.steps / train.eval_interval)) < train.patience + 2:
        yield (
            f"train.patience={train.patience} can stop no run, since a run has only {evaluations} evaluations. "
            "Lower it, or lower train.eval_every."
        )


def _draws_random_numbers(written: ModelConfig) -> bool:
    """Whether a user's model draws random numbers when it is evaluated."""
    if not written.model.family.source:
        return False
    network = Network(written)
    traced = jax.make_jaxpr(lambda *args: network.apply(*args)[0])(network.abstract_weights(), written.inputs(2))
    # In Linen, each call of one of `act`'s layers draws initial weights, which nothing uses.
    return "random_bits" in str(dce_jaxpr(traced.jaxpr, [True])[0])


def _check_output(found: tuple[int, ...], batch_size: int, data: TrainingData) -> None:
    wanted = (batch_size, *data.task.constant_outputs(data.sample.y[:1]).shape[1:])
    if found != wanted:
        raise InputError(f"it does not suit this data: its output has shape {found}, not {wanted}")


def _check_causal(network: Network) -> None:
    """Refuse a language model that reads ahead, by changing the end of a text and watching the outputs before it."""
    model_config = network.model_config
    (context,) = model_config.in_shape
    text = np.random.default_rng(0).integers(model_config.out_dim, size=context, dtype=np.int32)
    cuts = sorted({1, context // 2, context // 2 + 1, context - 1} & set(range(1, context)))
    texts = np.stack(
        [np.where(np.arange(context) < cut, text, (text + 1) % model_config.out_dim) for cut in (context, *cuts)]
    )

    def outputs(key: jax.Array, hyperparameters: Hyperparameters) -> jax.Array:
        weights = network.init(key, hyperparameters)
        # A branch that starts at zero would hide what it can see.
        vector, as_tree = ravel_pytree(weights.params)
        nudged = as_tree(vector + 0.01 * jax.random.normal(key, vector.shape))
        return network.apply(weights._replace(params=nudged), jnp.asarray(texts))[0]

    original, *changed = np.asarray(jax.jit(outputs)(jax.random.key(0), model_config.hyperparameters()))
    for cut, other in zip(cuts, changed, strict=True):
        if np.abs(other[:cut] - original[:cut]).max() > 1e-5 * np.abs(original).max():
            raise InputError(
                f"it can see the future: changing the tokens from position {cut} on changes earlier outputs. "
                "Mask its attention, and pad its convolutions with padding='CAUSAL'."
            )


_NUMBER_BYTES = 32
"""The bytes of one number in a record's curves, as a Python object and the pointer to it."""
_FORECAST_FACTOR = 1000
"""A run that is up to this many times too large for absent cards passes, since its forecast says what would fit."""


def check_limits(workload: Workload, settings: Settings) -> None:
    """Raise an InputError if the model, batch, evaluations or stack are certainly too large.

    What fits the workers that `cluster` describes passes. The machine that trains repeats this check without them.
    """
    runs, elsewhere = settings.runs_per_arm, most_task_bytes(settings.cluster)
    target = workload.target
    held = packing.least_bytes(workload) + workload.counts.work_bytes // workload.train.accumulate
    is_forecast = target.card is not None and held < _FORECAST_FACTOR * target.total_memory_bytes
    if packing.least_bytes(workload) > elsewhere and not is_forecast:
        packing.require_room(workload, settings.execution)
    host = _host_bytes()
    _check_evaluations(workload, runs, host)
    room = max(host, target.total_memory_bytes, elsewhere)
    if not is_forecast:
        _check_batch(workload, room)
    lanes = settings.execution.stack_size and packing.layout(workload, runs, settings.execution)[0]
    # A stack that is merely too large is halved when it runs out of memory. One of mostly padding never gets that far.
    if lanes and lanes > max(runs, packing.MOST_STACKED) and (needed := lanes * packing.least_bytes(workload)) > room:
        raise InputError(
            f"execution.stack_size={lanes:,} needs at least {size(needed)} of memory, and there is {size(room)}. "
            f"Lower it: an arm has only {runs:,} runs."
        )


def _check_evaluations(workload: Workload, runs: int, room: int) -> None:
    """Refuse more evaluations than memory can hold, since a report reads the curves of all runs at once."""
    train = workload.train
    evaluations = math.ceil(train.steps / train.eval_interval)
    curves = 2 + (len(workload.scorer.names) if workload.data.val else 0)  # The steps, the training loss and metrics.
    if (needed := evaluations * curves * runs * _NUMBER_BYTES) > room:
        raise InputError(
            f"train.eval_every={train.eval_interval:,} makes {evaluations:,} evaluations in {train.steps:,} steps. "
            f"Their curves need at least {size(needed)} of memory, and there is {size(room)}. "
            "Raise train.eval_every, or lower train.steps or train.epochs."
        )


def _check_batch(workload: Workload, room: int) -> None:
    """Refuse a batch whose indices and largest matrix product, with its operands, cannot fit into memory."""
    batch_size = workload.train.batch_size
    indices = batch_size * index_dtype(workload.data.n_train).itemsize
    if indices + workload.counts.work_bytes <= room:
        return
    network = Network(workload.model_config)
    forward = jax.make_jaxpr(lambda weights, x: network.apply(weights, x, train=True)[0])
    traced = forward(network.abstract_weights(), workload.model_config.inputs(workload.train.micro_batch))
    if piece_count(workload.data.task, math.prod(traced.in_avals[-1].shape)) > 1:
        traced, _ = without_output_layer(traced)
    if (needed := indices + max(_product_bytes(traced.jaxpr), default=0)) > room:
        data = workload.data
        known = "" if isinstance(data, StandInData) else f": the training split has {data.n_train:,} examples"
        raise InputError(
            f"train.batch_size={batch_size:,} needs at least {size(needed)} of memory for one step, and there is "
            f"{size(room)}. Lower it{known}." + " Or raise train.accumulate." * (indices <= room)
        )


def _product_bytes(jaxpr: core.Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", CONVOLUTION):
            arrays: dict[int, Any] = {id(variable): variable.aval for variable in (*equation.invars, *equation.outvars)}
            yield sum(array.size * array.dtype.itemsize for array in arrays.values())
        for inner in core.jaxprs_in_params(equation.params):
            yield from _product_bytes(inner)


def _host_bytes() -> int:
    return psutil.virtual_memory().total + psutil.swap_memory().total

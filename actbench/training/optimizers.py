"""Learning-rate schedules, and the Optax transformation that a config asks for: a built-in one or a user's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from actbench.config import TrainSettings
from actbench.errors import InputError, unknown
from actbench.models import Network, Tree
from actbench.models.mup import Growth
from actbench.plugins import BoundPlugin, FunctionRegistry
from actbench.specs import parse_spec
from actbench.training.muon import Matrix, muon

OWN_OPTIMIZERS = FunctionRegistry("optimizer", "learning_rate")
BUILTIN = {
    "adamw": ("beta1", "beta2", "decay_all"),
    "adam": ("beta1", "beta2", "decay_all"),
    "sgd": ("momentum", "decay_all"),
    "muon": ("beta1", "beta2", "decay_all"),
}
"""Each built-in optimiser, with the `train` keys that it reads and a plugin does not."""
DESCRIPTIONS = {
    "adamw": "Adam with decoupled weight decay, and an epsilon of 1e-8.",
    "adam": "Adam, with the weight decay added to the gradient.",
    "sgd": "Stochastic gradient descent with momentum, with the weight decay added to the gradient.",
    "muon": "Muon for the hidden matrices and AdamW for all other parameters, at one learning rate.",
}

Recipe = dict[str, Any] | None
"""Values, which may be traced, for the numbers of `train` that tuning varies."""
_OF_SCHEDULE = {"warmup_steps", "final_rate_fraction", "decay_fraction"}


def optimizer(function: Callable[..., Any] | None = None, /) -> Any:
    """Register a `function(learning_rate, ...)` that returns an Optax transformation, for `train.optimizer`.

    `learning_rate` is the schedule, a function of the step. The transformation gets the model's tree of parameters.

        @actbench.optimizer
        def lion(learning_rate, b1=0.9, weight_decay=0.0):
            return optax.lion(learning_rate, b1, weight_decay=weight_decay)
    """
    return OWN_OPTIMIZERS.register(function)


def resolve_optimizer(train: TrainSettings) -> BoundPlugin | None:
    """Return the plugin that `train.optimizer` names, or None for a built-in optimiser."""
    name = parse_spec(train.optimizer).name
    if name in OWN_OPTIMIZERS:
        return OWN_OPTIMIZERS.bind(train.optimizer, {"train.weight_decay": train.weight_decay})
    if name not in BUILTIN:
        raise unknown("optimizer", name, [*BUILTIN, *OWN_OPTIMIZERS])
    if name != train.optimizer:
        keys = ", ".join(f"train.{key}" for key in ("weight_decay", *BUILTIN[name]))
        raise InputError(f"the built-in {name} takes no arguments. Set {keys}, or write an @actbench.optimizer.")
    return None


def check_scalable(train: TrainSettings) -> None:
    """Refuse an optimiser whose rates muP cannot scale."""
    if resolve_optimizer(train):
        raise InputError(
            f"init='mup' cannot know how the updates of {train.optimizer} grow with the width. Set train.optimizer to "
            "adamw, sgd or muon, or choose another init."
        )
    if train.optimizer == "adam" and train.weight_decay:
        raise InputError(
            "init='mup' has no rule for adam's weight decay, which is added to the gradient and then normalised. Set "
            "train.optimizer to adamw, or train.weight_decay to 0."
        )


def schedule(train: TrainSettings) -> optax.Schedule:
    """Return the fraction of the learning rate at each step. Warm-up starts above 0, so that no step is wasted."""
    if train.schedule == "step":
        return tuned_schedule(train, {})
    first = 1 / (train.warmup + 1)
    if train.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(first, 1.0, train.warmup, train.steps, train.final_rate_fraction)
    plateau = optax.warmup_constant_schedule(first, 1.0, train.warmup)
    if train.schedule == "constant":
        return plateau
    decay = optax.linear_schedule(1.0, train.final_rate_fraction, train.decay_steps)
    return optax.join_schedules([plateau, decay], [train.steps - train.decay_steps])


def tuned_schedule(train: TrainSettings, recipe: dict[str, Any]) -> optax.Schedule:
    """Return `schedule` with the recipe's numbers. Optax's own schedules cannot take a length that is traced."""
    warmup = recipe.get("warmup_steps", train.warmup)
    floor = 0 if train.schedule == "step" else recipe.get("final_rate_fraction", train.final_rate_fraction)
    decay = jnp.round(recipe["decay_fraction"] * train.steps) if "decay_fraction" in recipe else train.decay_steps

    def fraction(step: Any) -> Any:
        if train.schedule == "cosine":
            left: Any = (1 + jnp.cos(jnp.pi * jnp.clip((step - warmup) / (train.steps - warmup), 0, 1))) / 2
        elif train.schedule == "step":
            left = 0.1 ** jnp.sum(jnp.expand_dims(step, -1) >= jnp.array(train.milestone_steps), axis=-1)
        else:
            left = jnp.clip((train.steps - step) / jnp.maximum(decay, 1), 0, 1) if train.schedule == "wsd" else 1
        return jnp.where(step < warmup, (step + 1) / (warmup + 1), floor + (1 - floor) * left)

    return fraction


@dataclass(frozen=True)
class Factors:
    """muP's factors for one array, with which the optimiser meets the same numbers at every width.

    Attributes:
        norm: On the gradient that is clipped. Each array then has the share of the global norm that it has at the base.
        gradient: On the gradient that the optimiser takes. Its entries shrink as 1/m_out, and so would fall below
            Adam's epsilon. With this factor, SGD takes the same `rate` as Adam.
        rate: On the update, but not on its weight decay.
    """

    norm: float
    gradient: float
    rate: float

    @classmethod
    def of(cls, growth: Growth, shape: tuple[int, ...], matrix: Matrix | None) -> "Factors":
        """Return the factors of an array of this shape. `matrix` is how Muon reads it, under that optimiser."""
        spectral, rate = math.sqrt(growth.outputs / growth.inputs), 1 / growth.inputs
        if matrix and matrix.role:
            # An update's spectral norm must grow as `spectral`. Muon's own grows as the root of the longer side.
            inputs, outputs = (math.prod(shape[a] for a in axes) for axes in (matrix.role.inputs, matrix.role.outputs))
            outputs //= len(matrix.projections) or 1
            rate = spectral * math.sqrt(max(inputs / growth.inputs, outputs / growth.outputs) / max(inputs, outputs))
        return cls(spectral, growth.outputs, rate)


def _scaled(factors: Any, clip: optax.GradientTransformation, inner: optax.GradientTransformation) -> Any:
    """Return clipping and then the optimiser, under muP's factors. It decays weights at the same pace at any width."""

    def times(factor: Callable[[Factors], float], tree: Any) -> Any:
        return jax.tree.map(lambda each, array: array * factor(each), factors, tree)

    def update(grads: Any, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        clipped, _ = clip.update(times(lambda each: each.norm, grads), optax.EmptyState())
        grads = times(lambda each: each.gradient / each.norm, clipped)
        updates, state = inner.update(grads, state, times(lambda each: 1 / each.rate, params))
        return times(lambda each: each.rate, updates), state

    return optax.with_extra_args_support(optax.GradientTransformation(inner.init, update))


@dataclass(frozen=True, eq=False)
class Optimizer:
    """Makes the Optax transformation for a learning rate, which may be traced."""

    train: TrainSettings
    plugin: BoundPlugin | None
    decay_mask: Any
    """For each array of the parameters, whether a built-in optimiser decays it."""
    matrices: Tree | None = None
    """Under Muon, how it reads each array. AdamW updates those that are not hidden matrices."""
    stacks_matrices: bool = False
    factors: Any = None
    """Under muP, the `Factors` of each array of the parameters."""

    @classmethod
    def of(cls, network: Network, train: TrainSettings, plugin: BoundPlugin | None) -> "Optimizer":
        """Read the roles of the network's parameters. Weight decay spares biases, gains and learned knobs."""
        is_masked = train.weight_decay and not (train.decay_all or plugin)
        spared = network.vectors if is_masked else ()
        decay_mask = network.map_params(lambda leaf: train.decay_all or (leaf.decays and leaf.path not in spared))
        by_path, matrices, factors = {}, None, None
        if train.optimizer == "muon" and not plugin:
            hidden = {path: role for path, role in network.roles.items() if role.kind == "hidden"}
            fused = network.model_config.fused
            by_path = {leaf.path: Matrix(hidden.get(leaf.path), fused.get(leaf.path, ())) for leaf in network.leaves}
            matrices = network.map_params(lambda leaf: by_path[leaf.path])
        if mup := network.model_config.mup:
            growth = mup.growth
            factors = network.map_params(lambda leaf: Factors.of(growth[leaf.path], leaf.shape, by_path.get(leaf.path)))
        return cls(train, plugin, decay_mask, matrices, network.kernels.fewest_passes, factors)

    @property
    def is_elementwise(self) -> bool:
        """Whether the optimiser is known to treat each number alone, whatever array that number belongs to."""
        return self.plugin is None and self.train.optimizer != "muon"

    def at(self, learning_rate: jax.Array | float, recipe: Recipe = None) -> optax.GradientTransformationExtraArgs:
        """Return the transformation: clipping by the global norm, if the config asks for it, and then the optimiser.

        The recipe gives other values to numbers of `train`. Whether there is clipping or decay at all is up to `train`
        itself.
        """
        is_tuned = recipe and _OF_SCHEDULE & recipe.keys()
        fraction = tuned_schedule(self.train, recipe or {}) if is_tuned else schedule(self.train)
        values = self.train.model_copy(update=recipe)

        def rate(step: Any) -> Any:
            return learning_rate * fraction(step)

        clip = [optax.clip_by_global_norm(values.clip)] if self.train.clip else []
        if self.factors:
            return _scaled(
                self.factors, clip[0] if clip else optax.identity(), optax.chain(*self._builtin(rate, values))
            )
        return optax.chain(*clip, *([self.plugin(rate)] if self.plugin else self._builtin(rate, values)))

    def _builtin(self, rate: optax.Schedule, train: TrainSettings) -> list[optax.GradientTransformation]:
        """AdamW and Muon decay the weights directly. Adam and SGD add the decay to the gradient."""
        mask = self.decay_mask
        if train.optimizer == "adamw":
            return [optax.adamw(rate, train.beta1, train.beta2, weight_decay=train.weight_decay, mask=mask)]
        if self.matrices:
            undecayed = muon(rate, train, self.matrices, self.stacks_matrices)
            # Optax's own decay would reach the biases, norms and knobs, because its AdamW part takes no mask.
            return [undecayed, optax.add_decayed_weights(lambda step: -rate(step) * train.weight_decay, mask)]
        decay = [optax.add_decayed_weights(train.weight_decay, mask)] if self.train.weight_decay else []
        if train.optimizer == "adam":
            return [*decay, optax.adam(rate, train.beta1, train.beta2)]
        return [*decay, optax.sgd(rate, train.momentum)]

"""Counting a model's parameters and FLOPs, and finding the width or the steps at which an arm costs the same.

The counts are read from the jaxpr of a training step, so they are the same on every backend.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from actbench.activations import Activation, Assignment, Definition
from actbench.activations.assignment import GATE, NORM
from actbench.config import BudgetSettings
from actbench.errors import InputError
from actbench.models.blocks import FEED_FORWARD
from actbench.models.family import ModelSpec
from actbench.models.flops import operations, uncounted
from actbench.models.layers import SITE_SCOPE
from actbench.models.network import ModelConfig, Network, Weights
from actbench.models.rewriting import replacing_convolutions

CountedLoss = Callable[[Callable[[jax.Array], jax.Array], jax.Array], jax.Array]
"""A loss as a function of the model and a batch of inputs."""


@dataclass(frozen=True)
class Counts:
    """The size and the cost of one model at one batch size."""

    params: int
    active_params: int
    """The parameters that one token meets. Only a mixture of experts has fewer than `params`."""
    flops: int
    """The FLOPs of the matrix products and convolutions in one forward and backward pass. A multiply-add is two."""
    feed_forward_params: int
    feed_forward_flops: int
    float32_flops: int
    """The FLOPs of the products whose operands are all float32."""
    live_sites: frozenset[str]
    """The kinds of site on whose function the output depends."""
    out_shape: tuple[int, ...]
    work_bytes: int
    """The size of all intermediate results: an upper bound on a step's working memory."""
    uncounted: tuple[str, ...] = ()
    """The costly operations that cannot be counted. With any, the FLOPs above are only lower bounds."""

    @property
    def known_flops(self) -> int | None:
        return None if self.uncounted else self.flops


def count(network: Network, batch_size: int, loss: CountedLoss | None = None) -> Counts:
    """Count one training step by tracing it. Without a user's `loss`, the step calls the model once."""

    def forward(weights: Weights, x: jax.Array) -> jax.Array:
        outputs, _, penalties = network.forward(weights, x, train=True)
        return sum(penalties.values(), outputs.astype(jnp.float32))  # The penalties have a backward pass too.

    weights, x = network.abstract_weights(), network.model_config.inputs(batch_size)
    traced = jax.make_jaxpr(forward)(weights, x)
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise InputError(
            "it uses a layer or an array that is not an attribute of a module, as in a closure, and so could be "
            "neither trained nor saved"
        )

    def with_loss(loss: CountedLoss) -> core.ClosedJaxpr:
        return jax.make_jaxpr(lambda weights, x: loss(functools.partial(forward, weights), x))(weights, x)

    countable = core.jaxpr_as_fun(replacing_convolutions(_product_like).of(with_loss(loss) if loss else traced))
    step = jax.make_jaxpr(jax.value_and_grad(lambda *args: countable(*jax.tree.leaves(args))[0].sum()))(*weights, x)
    found = list(operations(step.jaxpr))
    work = sum(4 * math.prod(getattr(v.aval, "shape", ())) for op in found for v in op.equation.outvars)
    products = [(op, amount) for op in found if (amount := op.flops)]
    return Counts(
        params=network.size,
        active_params=network.active_size,
        flops=sum(amount for _, amount in products),
        feed_forward_params=network.feed_forward_size,
        feed_forward_flops=sum(amount for op, amount in products if FEED_FORWARD in op.scopes),
        float32_flops=sum(
            amount for op, amount in products if all(v.aval.dtype == jnp.float32 for v in op.equation.invars[:2])
        ),
        live_sites=frozenset(
            site for site in network.model_config.assignment.functions if _is_live(site, traced.jaxpr)
        ),
        out_shape=traced.out_avals[0].shape,
        work_bytes=work,
        uncounted=uncounted(found),
    )


def _product_like(lhs: jax.Array, rhs: jax.Array, **conv: Any) -> jax.Array:
    """Stand in for a convolution with a matrix product of the same cost, whose gradients cost the same again.

    XLA's own gradient of a convolution has other shapes, which count padding and strides differently.
    """
    result = jax.eval_shape(lambda: jax.lax.conv_general_dilated_p.bind(lhs, rhs, **conv))
    out_channels = rhs.shape[conv["dimension_numbers"].rhs_spec[0]]
    positions = result.size // out_channels // math.prod(conv["lhs_dilation"])
    kernel = rhs.reshape(-1, out_channels)
    return jnp.full(result.shape, (jnp.full((positions, len(kernel)), lhs.sum()) @ kernel).sum(), result.dtype)


def _is_live(site: str, jaxpr: core.Jaxpr) -> bool:
    """Whether the outputs depend on a site of this kind. A site whose result is thrown away does not count."""
    needed = {id(variable) for variable in jaxpr.outvars}
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in needed for variable in equation.outvars):
            is_in_site = f"{SITE_SCOPE}_{site}" in str(equation.source_info.name_stack)
            if is_in_site or any(_is_live(site, body) for body in core.jaxprs_in_params(equation.params)):
                return True
            needed.update(map(id, equation.invars))
    return False


Widths = tuple[int, ...]
_SECANT_TRIES = 6
_MOST_REFUSALS = 128
_PARTS = 20
_FEW_LAYERS = 6
_TRADES = 4


def nearest(cost: Callable[[int], int | None], target: int, least: int, most: int, guess: float) -> int:
    """Return the size from `least` to `most` whose cost is nearest to `target`, starting the search at `guess`.

    `cost` is None at a size that the model refuses, which `most` must not be. Counts are nearly linear or quadratic in
    a width, so secants bracket the target in about three tries. Bisection takes over for a cost that rises in steps.
    """
    known: dict[int, int] = {}
    refused: set[int] = set()
    below, above, size = least - 1, most, most
    while True:
        if (amount := cost(size)) is None:
            refused.add(size)
        else:
            known[size] = amount
            below, above = (size, above) if amount < target else (below, size)
            if len(known) > 1:
                (first, at_first), (last, at_last) = list(known.items())[-2:]
                by_secant = at_first != at_last and len(known) <= _SECANT_TRIES
                rise = (at_last - at_first) / (last - first)
                guess = last + (target - at_last) / rise if by_secant else (below + above) / 2
        centre = min(max(round(guess), below + 1), above - 1)
        around = (centre + sign * step for step, sign in itertools.product(range(_MOST_REFUSALS), (1, -1)))
        untried = next((size for size in around if below < size < above and size not in refused), None)
        if untried is None or len(refused) >= _MOST_REFUSALS:
            return min(known, key=lambda size: (abs(known[size] - target), size))
        size = untried


def along(shape: Widths, first: float) -> Widths:
    """Return widths in the proportions of `shape`, starting at `first`. As that grows, the layers round up in turn."""
    exact = (width * first / shape[0] for width in shape)
    return tuple(max(1, math.floor(width + (layer + 0.5) / len(shape))) for layer, width in enumerate(exact))


def nearest_layers(cost: Callable[[Widths], int], target: int, shape: Widths, low: int, close: float) -> Widths:
    """Return a width for each layer, for a target that lies between the costs of the widths `low` and `low + 1`."""
    ends = low * _PARTS, (low + 1) * _PARTS
    best = along(shape, nearest(lambda parts: cost(along(shape, parts / _PARTS)), target, *ends, ends[0]) / _PARTS)
    if abs(cost(best) / target - 1) <= close or len(best) > _FEW_LAYERS:
        return best
    # With few layers each unit is a large step, so trade units between layers. Their costs nearly add up.
    gains = np.array([cost(tuple((best + unit).tolist())) - cost(best) for unit in np.eye(len(best), dtype=int)])
    reaches = (min(2, max(1, width // 6)) for width in best)
    moves = np.array([*itertools.product(*(range(-reach, reach + 1) for reach in reaches))])
    misses = np.maximum(np.abs((cost(best) + moves @ gains) / target - 1), close / 2)
    promising = moves[np.lexsort((np.abs(moves / best).sum(axis=1), misses))[:_TRADES]]
    trades = [tuple(np.maximum(best + move, 1).tolist()) for move in promising]
    return min([best, *trades], key=lambda widths: max(abs(cost(widths) / target - 1), close / 2))


PLAIN = Activation(Definition("plain", lambda z: -z), {})
"""Stands for any pointwise activation without learned knobs, so that the reference model depends on no arm.

It is not the identity, which would leave no trace of its sites in a jaxpr.
"""
_CLOSE = 0.03
"""If no single width comes within this share of the target, a family that allows it gets a width for each layer."""
_ALIGNED = 8
"""A GPU pads a matrix product whose sizes are not multiples of this, which makes an arm look slower than it is."""
_NARROWEST = 4
"""Below this width, one more unit in some of the layers would change the model too much."""


@dataclass(frozen=True)
class Match:
    """An arm at the size and the number of steps that match its budget."""

    model_config: ModelConfig
    counts: Counts
    steps: int
    mismatch: float
    """The relative difference from the reference model in the quantity that is matched, in the part that is matched.

    The two fields below give the relative differences of the whole model.
    """
    params_mismatch: float
    flops_mismatch: float


def reference_of(written: ModelConfig) -> ModelConfig:
    """Return the model whose size and cost its arms are held to. It is gated if its weights are pretrained."""
    activation = dataclasses.replace(PLAIN, gated=True) if written.model.pretrained else PLAIN
    return dataclasses.replace(written, activation=activation)


class Budget:
    """The budget that one model, as it is written, sets for its arms.

    Args:
        written: The model at the size that the config gives.
        batch_size: The examples in a step.
        steps: The steps that the reference model trains for.
        settings: What is matched, by adjusting what, and within which tolerance.
        loss: A user's loss, whose calls of the model decide the FLOPs of a step.
        is_rung: Whether the model is a rung of a ladder, whose speed-ups are ratios of FLOPs.
    """

    def __init__(
        self,
        written: ModelConfig,
        batch_size: int,
        steps: int,
        settings: BudgetSettings,
        loss: CountedLoss | None = None,
        is_rung: bool = False,
    ) -> None:
        self._is_rung = is_rung
        self._loss = loss
        self._plain = reference_of(written)
        self._batch_size = batch_size
        self._steps = steps
        self._settings = settings
        self.reference = self._count(self._plain)
        self._by_blocks = written.model.family.source is None and self.reference.feed_forward_params > 0

    def match(self, arm: ModelConfig) -> Match:
        """Return the arm at its matched size, or raise an InputError if the best match is beyond the tolerance."""
        settings, reference, pretrained = self._settings, self.reference, arm.model.pretrained
        if pretrained and (added := [site for site in (NORM, GATE) if site in arm.assignment.functions]):
            raise InputError(
                f"it does not fit the weights, which have none for a function at the {added[0]} site. Leave out "
                f"{added[0]}=, or train the model from the start."
            )
        if pretrained and not all(each.gated for each in arm.assignment.hidden):
            raise InputError(
                "it does not fit the weights: their feed-forward blocks have a gate and a second projection, and this "
                "activation takes only one. Use a gated activation, such as swiglu, geglu or gated(NAME)."
            )
        by_steps = settings.match != "none" and settings.adjust == "steps"
        by_width = settings.match != "none" and not by_steps and not pretrained
        self._require_flops(reference.uncounted)
        self._require_live_sites(arm)
        sized = self._nearest(arm, self._part(reference)) if by_width else arm
        counts = self._count(sized)
        params, flops = _excess(counts.params, reference.params), _excess(counts.flops, reference.flops)
        steps, mismatch = self._steps, _excess(self._part(counts), self._part(reference))
        if by_steps:
            steps = max(1, round(self._steps / (1 + flops)))
            mismatch = (1 + flops) * steps / self._steps - 1
        if settings.match != "none" and abs(mismatch) > settings.tolerance:
            quantity = "training FLOPs" if by_steps else {"params": "parameters", "flops": "FLOPs"}[settings.match]
            advice = "Train for more steps" if by_steps else self._advice(arm)
            raise InputError(
                f"the budget cannot be matched: at best its {quantity} differ by {mismatch:+.1%}, beyond "
                f"budget.tolerance ({settings.tolerance:g}). {advice}, or raise the tolerance."
            )
        if settings.match == "params" and by_width:
            mismatch = max(mismatch, self._active_mismatch(counts), key=abs)
        return Match(sized, counts, steps, mismatch, params, flops)

    def _active_mismatch(self, counts: Counts) -> float:
        """Return the excess of active parameters. It differs from the total's if an arm adds any outside experts."""
        tolerance = self._settings.tolerance
        excess = _excess(counts.active_params - self._unmatched, self.reference.active_params - self._unmatched)
        if abs(excess) > tolerance:
            raise InputError(
                "the budget cannot be matched: where its total parameters match, its active ones differ by "
                f"{excess:+.1%}, beyond budget.tolerance ({tolerance:g}). Set budget.match='flops', which matches the "
                "active part alone, or raise the tolerance."
            )
        return excess

    def _require_live_sites(self, arm: ModelConfig) -> None:
        """Refuse a function at a site that a user's model declares and then does not use."""
        sites = arm.assignment.functions
        if arm.model.family.source and len(sites) > 1:
            marked = dataclasses.replace(self._plain, activation=Assignment(dict.fromkeys(sites, (PLAIN,))))
            for site in sites.keys() - self._count(marked).live_sites:
                raise InputError(f"the model's output never passes through its {site} site. Call act.{site}'s layer.")

    def _require_flops(self, names: tuple[str, ...]) -> None:
        """Refuse a model with these uncounted operations if a width, a number of steps or a speed-up rests on FLOPs."""
        settings, ways = self._settings, []
        if settings.match == "flops" or (settings.match == "params" and settings.adjust == "steps"):
            ways.append("set budget.match='params' with budget.adjust='width', or budget.match='time'")
        if self._is_rung:
            ways.append("list the sizes in `models` in place of a ladder, whose speed-ups are ratios of FLOPs")
        if names and ways:
            loop = " A scan, or a fori_loop with fixed bounds, can be counted." * ("while_loop" in names)
            raise InputError(
                f"the FLOPs of its {', '.join(names)} cannot be counted, and this study depends on them. "
                f"To do without them, {', and '.join(ways)}.{loop}"
            )

    def _count(self, model_config: ModelConfig) -> Counts:
        return count(Network(model_config), self._batch_size, self._loss)

    def _part(self, counts: Counts) -> int:
        """Return the quantity that is matched, in the part of the model that is matched."""
        return (counts.flops if self._settings.match == "flops" else counts.params) - self._unmatched

    @property
    def _unmatched(self) -> int:
        """The amount of that quantity in the reference's other parts. So what an arm adds to them is matched too."""
        reference = self.reference
        if not self._by_blocks:
            return 0
        if self._settings.match == "flops":
            return reference.flops - reference.feed_forward_flops
        return reference.params - reference.feed_forward_params

    def _amount(self, model_config: ModelConfig) -> int | None:
        """Return that quantity for a model, or None at a width that a user's model refuses."""
        if model_config.model.family.source:
            try:
                return self._part(self._count(model_config))
            except Exception:
                return None
        if self._settings.match == "flops":
            return self._part(self._count(model_config))
        return Network(model_config).size - self._unmatched

    def _nearest(self, arm: ModelConfig, target: int) -> ModelConfig:
        """Return the arm at the width that comes nearest to the target.

        The width is a multiple of `budget.multiple_of`, or without that setting of 8 if the tolerance allows.
        """
        is_gated = any(each.gated for each in arm.assignment.hidden)
        if arm.model.width is None or not (is_gated or len(arm.assignment.functions) > 1):
            return arm

        def miss(config: ModelConfig) -> float:
            amount = self._amount(config)
            return math.inf if amount is None else abs(_excess(amount, target))

        sized = self._nearest_multiple(arm, target, self._settings.multiple_of or _ALIGNED)
        # A function in place of a norm adds so little that the written width may be nearer than any aligned one.
        if not is_gated and miss(arm) <= miss(sized):
            sized = arm
        is_near = self._settings.multiple_of or miss(sized) <= self._settings.tolerance
        return sized if is_near else self._nearest_multiple(arm, target, 1)

    def _nearest_multiple(self, arm: ModelConfig, target: int, unit: int) -> ModelConfig:
        """Size an arm that is larger at any width than a plain one, so that its match lies at or below the written."""
        model = arm.model
        assert model.width is not None
        written = math.ceil(model.width / unit)
        at = functools.cache(lambda units: _at(arm, _times(units, unit)))
        amount = functools.cache(lambda units: self._amount(at(units)))
        if (largest := amount(_scaled(model, written))) is None:
            return arm  # Counting it again raises the model's own error.
        guess = written * target / max(largest, 1)
        whole = nearest(lambda units: amount(_scaled(model, units)), target, 1, written, guess)
        excess = _excess(amount(_scaled(model, whole)) or 0, target)
        low = whole - (excess > 0)
        if model.family.layer_widths and abs(excess) > _CLOSE and low >= _NARROWEST:
            shape = model.family.layer_widths(**model.arguments)
            widths = nearest_layers(lambda widths: amount(widths) or 0, target, shape, low, _CLOSE)
            if widths != along(shape, whole):
                return at(widths)
        return at(_scaled(model, whole))

    def _advice(self, arm: ModelConfig) -> str:
        """Suggest a change with which the budget would match."""
        width, name, unit = arm.model.width, arm.model.family.adjusts, self._settings.multiple_of or 1
        if arm.model.pretrained:
            return "The weights fix the widths. Set budget.match='none'"
        if width is None:
            return f"Give the model a `{name}` argument, set budget.adjust='steps'"
        units, finer = width // unit, f", lower budget.multiple_of ({unit})" * (unit > 1)
        for wider in (*range(units + 1, units + 5), *(max(units, 1) * 2**doubling for doubling in range(1, 11))):
            value = _times(_scaled(arm.model, wider), unit)
            if target := self._amount(_at(self._plain, value)):
                amount = self._amount(self._nearest(_at(arm, value), target))
                if amount and abs(_excess(amount, target)) <= self._settings.tolerance:
                    return f"Write {name}={value}, which would match{finer}"
        return f"No width near it would match. Set budget.match='none'{finer}"


def _excess(amount: int, reference: int) -> float:
    return amount / max(reference, 1) - 1 if amount != reference else 0.0


def _scaled(model: ModelSpec, width: int) -> int | Widths:
    """Return the model's width argument at this width. Widths for each layer keep their proportions."""
    return along(model.layer_widths, width) if model.layer_widths else width


def _times(units: int | Widths, unit: int) -> int | Widths:
    return units * unit if isinstance(units, int) else tuple(each * unit for each in units)


def _at(model_config: ModelConfig, width: int | Widths) -> ModelConfig:
    return dataclasses.replace(model_config, model=model_config.model.with_width(width))

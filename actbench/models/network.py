"""From a model and an activation to a Flax module, and from that to pure functions of a tree of parameters."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx, traverse_util

from actbench.activations import Activation, Assignment
from actbench.activations.assignment import HIDDEN
from actbench.errors import InputError, concerning
from actbench.models import penalties
from actbench.models.act import Act
from actbench.models.blocks import FEED_FORWARD
from actbench.models.family import ModelSpec
from actbench.models.fused import Projections, find_projections
from actbench.models.init import PRETRAINED, Init, Scales, scales
from actbench.models.kernels import Kernels, using
from actbench.models.layers import MOST_COORDINATES, LearnedKnob, Site, call_parameters, mode_keywords
from actbench.models.linen import LinenAct, LinenModel
from actbench.models.mup import Mup
from actbench.models.placement import Placement, check_fit
from actbench.models.rewriting import Rewrite, product_axes
from actbench.models.roles import guess_roles
from actbench.models.structure import DeclaredSite, Role, Structure, path_names, roles_in, sites_in


class Hyperparameters(NamedTuple):
    """The initialisation scales and the knobs. They are arguments of the compiled program, so trials share it."""

    scales: Scales
    knobs: dict[str, Any]
    by_share: tuple[Scales, ...] = ()
    """The scales of the weights around each share of the hidden sites, if `layers(...)` makes several."""


@dataclass(frozen=True)
class ModelConfig:
    """All that decides what a network computes.

    Attributes:
        model: The family and its arguments.
        activation: The activation at the model's hidden sites, or an assignment of functions to its sites.
        init: The name of the initialisation rule.
        in_shape: The shape of one example.
        out_dim: The size of the output's last axis.
        dtype: The dtype that the forward pass computes in. Parameters are stored as float32.
    """

    model: ModelSpec
    activation: Activation | Assignment
    init: str
    in_shape: tuple[int, ...]
    out_dim: int
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.init == PRETRAINED and not self.model.pretrained:
            raise InputError('init cannot be "pretrained". Name the weights in the model: llama(pretrained="...").')

    @functools.cached_property
    def assignment(self) -> Assignment:
        return Assignment.of(self.activation)

    @functools.cached_property
    def survey(self) -> list[DeclaredSite]:
        """The sites that several functions must fit, as the model declares them when it is built with one."""
        if len(self.assignment.parts) == 1:
            return []
        return dataclasses.replace(self, activation=self.assignment.hidden[0]).abstract_model[1].sites

    @functools.cached_property
    def penalties(self) -> tuple[str, ...]:
        """The names of the penalties that the model adds to its training loss."""
        network = Network(self)
        traced = jax.make_jaxpr(functools.partial(network.run, train=True))(network.abstract_weights(), self.inputs(2))
        return tuple(dict.fromkeys(name for equation in traced.eqns for name in penalties.names_in(equation)))

    @functools.cached_property
    def traced_knobs(self) -> bool:
        """Whether all knobs are arguments of the program, so that one program serves every value of them."""
        return self.activation.traced_knobs.keys() == self.activation.knobs.keys()

    @functools.cached_property
    def abstract_model(self) -> tuple[nnx.Module, Structure]:
        """The module with shapes in place of its arrays, and what it declares about itself."""
        if len(self.assignment.parts) > 1:
            check_fit(self.assignment, self.survey)
        hyperparameters, structures = Hyperparameters(Scales(), self.activation.traced_knobs), []

        def build() -> nnx.Module:
            module, structure = self.build(jax.random.key(0), hyperparameters)
            structures.append(structure)
            return module

        module = nnx.eval_shape(build)
        structures[0].roles |= roles_in(module)
        structures[0].placed |= sites_in(module)
        return module, structures[0]

    @functools.cached_property
    def fused(self) -> dict[str, Projections]:
        """The projections of each hidden matrix that holds several side by side, by the matrix's path."""
        network = Network(self)
        jaxpr, paths = network.traced_forward
        return find_projections(jaxpr, network.roles, paths)

    @functools.cached_property
    def mup(self) -> Mup | None:
        """What muP changes in this model, or None under another rule and at the base width."""
        if not (widths := self.model.base):
            return None
        written = Network(dataclasses.replace(self, model=self.model.without_mup()))
        with concerning(f"its base model, with {', '.join(f'{name}={each.base}' for name, each in widths.items())}"):
            base = Network(dataclasses.replace(self, model=self.model.without_mup(at_base=True)))
        return Mup(written, base)

    def hyperparameters(self, activation: Activation | Assignment | None = None) -> Hyperparameters:
        """Return the arguments of `build` for this activation, or for the same one with other values of its knobs."""
        assignment = Assignment.of(activation or self.activation)

        def scales_of(rule: str, hidden: Activation) -> Scales:
            widths = self.abstract_model[1].consumed_widths if hidden.definition.kind == "vector" else ()
            return scales(rule, hidden, widths)

        by_share = tuple(map(scales_of, self._rules_by_share, assignment.hidden))
        return Hyperparameters(scales_of(self.init, assignment.hidden[0]), assignment.traced_knobs, by_share)

    @functools.cached_property
    def _rules_by_share(self) -> list[str]:
        """Each share's rule. It must not depend on knobs, and `scales` copes with a missing critical point itself."""
        hidden = self.assignment.hidden
        return [each.definition.recipe.init or self.init for each in hidden if len(hidden) > 1]

    def inputs(self, batch_size: int) -> jax.ShapeDtypeStruct:
        """Return the shape and dtype of a batch of inputs."""
        return jax.ShapeDtypeStruct((batch_size, *self.in_shape), jnp.int32 if self.model.context else jnp.float32)

    def build(self, key: jax.Array, hyperparameters: Hyperparameters) -> tuple[nnx.Module, Structure]:
        """Return the Flax module and what it declares. Its weights and its dropout draw from separate streams."""
        module, act, rngs = self._call_family(Act, key, hyperparameters)
        if isinstance(module, linen.Module):
            # Only now is it known that the function builds a Linen model, so call it again with Linen layers.
            module, act, _ = self._call_family(functools.partial(LinenAct, True), key, hyperparameters)
            x = jnp.zeros_like(self.inputs(2))
            return LinenModel(module, self._describe, key, hyperparameters.knobs, x, act.structure), act.structure
        if not (isinstance(module, nnx.Module) and callable(module)):
            raise InputError(f"it must return an NNX or a Linen module that can be called, not {type(module).__name__}")
        act.finish(module)
        _keep_arrays(module)
        if "rngs" in call_parameters(module):
            module.call_rngs = nnx.data(nnx.Rngs(rngs(), dropout=rngs.dropout()))  # type: ignore[attr-defined]
        return module, act.structure

    def _describe(self, key: jax.Array, knobs: Mapping[str, Any], train: bool) -> linen.Module:
        return self._call_family(functools.partial(LinenAct, train), key, Hyperparameters(Scales(), dict(knobs)))[0]

    def _call_family(
        self, kind: Callable[..., Act], key: jax.Array, hyperparameters: Hyperparameters
    ) -> tuple[Any, Act, nnx.Rngs]:
        params, dropout, own = jax.random.split(key, 3)
        keys, spatial_axes = {"params": params, "dropout": dropout}, max(1, len(self.in_shape) - 1)
        init = Init(self.init, hyperparameters.scales)
        shares = zip(self._rules_by_share, hyperparameters.by_share, strict=False)
        inits = [dataclasses.replace(init, rule=rule, scales=own) for rule, own in shares]
        placement = Placement(self.assignment, hyperparameters.knobs, init, inits, self.survey)
        act = kind(placement, keys, spatial_axes, bool(self.model.context))
        rngs = nnx.Rngs(**dict(zip(("default", "params", "dropout"), jax.random.split(own, 3), strict=True)))
        with penalties.building():
            module = self.model.family.build(act, self.in_shape, self.out_dim, rngs, **self.model.arguments)
        return module, act, rngs


def _keep_arrays(module: nnx.Module) -> None:
    """Mark plain array attributes, such as a mask, as state. NNX does that itself, except under a trace."""
    for _, layer in list(nnx.iter_modules(module)):
        for name, value in list(vars(layer).items()):
            if isinstance(value, jax.Array) and not isinstance(value, nnx.Variable):
                setattr(layer, name, nnx.data(value))


Tree = dict[str, Any]
"""Nested dictionaries whose keys are the parts of a path in the Flax module, as in `tree["hidden"]["0"]["gate"]`."""

_PLUMBING = ("site", "knobs", "stored", "params")
"""The parts of a knob's path that reports leave out, because they do not say where its site is."""


def shown_path(names: Iterable[str]) -> str:
    """Return the path of a site or of a knob as reports show it."""
    return "/".join(name for name in names if name not in _PLUMBING)


class Weights(NamedTuple):
    params: Tree
    """Every trained array, in float32."""
    state: Tree
    """Every other array: batch statistics, fixed knobs, and the keys and counters of dropout."""


class Forward(NamedTuple):
    """The results of one forward pass."""

    outputs: jax.Array
    """The outputs in the model's dtype, which for a language model in bfloat16 halves its largest array."""
    state: Tree
    penalties: Mapping[str, jax.Array]
    """Float32 scalars by name, which training adds to its loss. Most models have none, and none has in evaluation."""


@dataclass(frozen=True)
class Leaf:
    """Describes one array of the module."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    trained: bool
    is_knob: bool
    in_batch_stats: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        return path_names(self.path)

    @property
    def decays(self) -> bool:
        """Whether the array's shape and name allow weight decay. `Network.vectors` lists further exceptions."""
        return len(self.shape) > 1 and not self.is_knob and self.names[-1] not in ("bias", "scale")

    @property
    def is_statistic(self) -> bool:
        """Whether the array is a running mean or variance, as batch normalisation keeps in NNX and in Linen."""
        return (self.in_batch_stats or "batch_stats" in self.names) and bool(re.search("mean|var", self.names[-1]))

    @property
    def is_key(self) -> bool:
        return jnp.issubdtype(self.dtype, jax.dtypes.prng_key)


def _is_short_product(equation: Any) -> bool:
    """Whether the equation is a product at the default precision that may take float32 coordinates."""
    if equation.primitive.name != "dot_general" or equation.params["precision"] is not None:
        return False
    terms = math.prod(equation.invars[0].aval.shape[axis] for axis in product_axes(equation, 0).summed)
    return terms <= MOST_COORDINATES and any(factor.aval.dtype == jnp.float32 for factor in equation.invars)


def _exact_product(left: jax.Array, right: jax.Array, precision: None, **options: Any) -> jax.Array:
    return jax.lax.dot_general(left.astype(jnp.float32), right.astype(jnp.float32), precision="highest", **options)


_EXACT_SHORT_PRODUCTS = Rewrite(_is_short_product, _exact_product)
"""By default a TPU rounds factors to 8 bits and TF32 to 11, which merges neighbouring coordinates of a picture."""


class Network:
    """A model as pure functions of its `Weights`. Making one only traces the model, and allocates no array.

    Attributes:
        structure: What the model declares about itself.
        leaves: A description of each of the model's arrays. A knob that sites share is one array, under its own path.
        size: The number of trained parameters.
        active_size: The number of those that one token meets, which is smaller in a mixture of experts.
        feed_forward_size: The number of trained parameters that belong to feed-forward branches.
    """

    def __init__(self, model_config: ModelConfig, kernels: Kernels = Kernels(), float32_inputs: bool = False) -> None:  # noqa: B008
        """With `float32_inputs`, inputs are not rounded to the model's dtype before its first layer."""
        self._input_dtype = "float32" if float32_inputs else model_config.dtype
        self.model_config = model_config
        self.kernels = kernels
        abstract_model, self.structure = model_config.abstract_model
        self._graph, state = nnx.split(abstract_model)
        self._treedef = jax.tree.structure(state)
        self._in_module = [
            Leaf(
                "/".join(map(str, path)),
                leaf.shape,
                leaf.dtype,
                isinstance(variable, nnx.Param),
                isinstance(variable, LearnedKnob),
                isinstance(variable, nnx.BatchStat),
            )
            for path, variable in nnx.to_flat_state(state)
            for leaf in jax.tree.leaves(variable)
        ]
        self._ties = _ties(self._in_module, self.structure)
        self._first_tied = {tie: leaf for leaf in reversed(self._in_module) if (tie := self._ties.get(leaf.path))}
        self.leaves = [leaf for leaf in self._in_module if leaf.path not in self._ties]
        self.leaves += [dataclasses.replace(leaf, path=tie, shape=()) for tie, leaf in sorted(self._first_tied.items())]
        self._trained = [leaf for leaf in self.leaves if leaf.trained]
        self._untrained = [leaf for leaf in self.leaves if not leaf.trained]
        self.size = sum(leaf.size for leaf in self._trained)
        shares = {path: role.active_share for path, role in self.structure.roles.items()}
        self.active_size = sum(round(leaf.size * shares.get(leaf.path, 1)) for leaf in self._trained)
        self.feed_forward_size = sum(leaf.size for leaf in self._trained if FEED_FORWARD in leaf.names)
        if not self.size:
            raise InputError("it has no parameters to train")

    def init(
        self, key: jax.Array, hyperparameters: Hyperparameters, tensors: Mapping[str, Any] | None = None
    ) -> Weights:
        """Draw the initial weights. The `tensors` of a pretrained checkpoint replace all but the learned knobs."""
        pretrained = self.model_config.model.pretrained
        given = pretrained.params(tensors) if pretrained and tensors else {}
        module, _ = self.model_config.build(key, hyperparameters)
        drawn, mup = _arrays(module), self.model_config.mup
        drawn |= {tie: drawn[leaf.path].ravel()[0] for tie, leaf in self._first_tied.items()}
        return self.from_named((mup.initial(drawn, key, hyperparameters) if mup else drawn) | given)

    def abstract_weights(self) -> Weights:
        """Return the shapes and dtypes of the weights."""
        return jax.eval_shape(
            lambda arrays: self.from_named(_raw_keys(arrays)),
            {leaf.path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self.leaves},
        )

    def map_params(self, function: Callable[[Leaf], Any]) -> Tree:
        """Return a tree like the parameters that holds `function` of each, such as a mask for an optimiser."""
        return _nested({leaf.path: function(leaf) for leaf in self._trained})

    def module(self, weights: Weights, train: bool = False, dtype: Any = jnp.float32) -> nnx.Module:
        """Return the Flax module with these weights, cast to `dtype`. Learned knobs stay float32."""
        arrays = self.untied(weights)
        leaves = []
        for leaf in self._in_module:
            array = jnp.asarray(arrays[leaf.path])
            if leaf.is_key:
                array = jax.random.wrap_key_data(array)
            leaves.append(array.astype(dtype) if leaf.trained and not leaf.is_knob else array)
        module = nnx.merge(self._graph, jax.tree.unflatten(self._treedef, leaves), copy=True)
        if mup := self.model_config.mup:
            mup.multiply(module)
        module.train(training=True) if train else module.eval(training=False)
        if dtype != jnp.float32:
            # BatchNorm's float32 statistics would otherwise promote everything after it to float32.
            module.set_attributes(nnx.BatchNorm, dtype=dtype, raise_if_not_found=False)
        return module

    def call(self, module: Any, x: jax.Array, train: bool = False) -> jax.Array:
        """Call a `module` on a batch, giving it the mode and `rngs` if it takes them. Outputs keep its dtype."""
        names = call_parameters(module)
        keywords = mode_keywords(names, train) | ({"rngs": module.call_rngs} if "rngs" in names else {})
        x = x.astype(self._input_dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
        with using(self.kernels):
            outputs = module(x, **keywords)
        if not isinstance(outputs, jax.Array):
            raise InputError(f"its output must be one array, not {type(outputs).__name__}")
        return outputs

    def apply(self, weights: Weights, x: jax.Array, train: bool = False) -> tuple[jax.Array, Tree]:
        """Run the model on a batch.

        Args:
            weights: The weights of one run.
            x: Inputs of shape (batch, *in_shape).
            train: Whether dropout acts and batch normalisation uses the batch.

        Returns:
            Float32 outputs of shape (batch, out_dim), or (batch, length, out_dim) for text, and the state after the
            call.
        """
        outputs, state, _ = self.forward(weights, x, train)
        return outputs.astype(jnp.float32), state

    def forward(self, weights: Weights, x: jax.Array, train: bool = False) -> Forward:
        """Run the model as `apply` does, but keep the outputs' dtype and also return the penalties."""
        forward = functools.partial(self._forward, train=train)
        has_coordinates = self._input_dtype == "float32" and x.ndim == 2 and x.shape[1] <= MOST_COORDINATES
        if self.kernels.rounds_products and has_coordinates and not self.model_config.model.context:
            return _EXACT_SHORT_PRODUCTS.call(forward, weights, x)
        return forward(weights, x)

    def _forward(self, weights: Weights, x: jax.Array, train: bool) -> Forward:
        if not (train and self.model_config.penalties):
            return Forward(*self.run(weights, x, train), {})
        results, found = penalties.collected(functools.partial(self.run, train=True), weights, x)
        return Forward(*results, found)

    def run(self, weights: Weights, x: jax.Array, train: bool) -> tuple[jax.Array, Tree]:
        """Return the outputs of the module with these weights, in the model's dtype, and its state after the call."""
        module = self.module(weights, train, jnp.dtype(self.model_config.dtype))
        outputs = self.call(module, x, train)
        before, after = _flat(weights.state), _arrays(module)
        for path, old in before.items():
            if after[path].shape != old.shape:
                raise InputError(f"a call changes the shape of {path} from {old.shape} to {after[path].shape}")
        state = {path: after[path].astype(old.dtype) for path, old in before.items()}
        return outputs, _nested(state)

    @functools.cached_property
    def traced_forward(self) -> tuple[Any, list[str]]:
        """The jaxpr of a forward pass, and the paths of the arrays that are its arguments before the input."""
        weights = self.abstract_weights()
        traced = jax.make_jaxpr(lambda *args: self.apply(*args)[0])(weights, self.model_config.inputs(2))
        return traced.jaxpr, [path for tree in weights for path in _flat(tree)]  # JAX has sorted these trees' keys.

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        """The role of each parameter that may be a matrix, by its path.

        A model that declares its head is taken at its layers' word, and is traced only if it also has a bare array.
        Without that declaration no layer knows whether it is hidden, so every role but an expert's is guessed.
        """
        ranks = {leaf.path: len(leaf.shape) for leaf in self._trained if leaf.decays}
        roles = {path: role for path, role in self.structure.roles.items() if self.structure.has_head or role.is_routed}
        if ranks.keys() - roles.keys():
            jaxpr, paths = self.traced_forward
            roles = guess_roles(jaxpr, ranks, paths) | roles
        return {path: roles[path] for path in ranks}

    @property
    def vectors(self) -> set[str]:
        """The paths of the gains and biases that only their role shows to be such, as in a stack of a user's norms."""
        return {path for path, role in self.roles.items() if role.kind == "vector"}

    @property
    def knob_paths(self) -> dict[str, Leaf]:
        """The array of each learned knob, by the path that reports show."""
        knobs = (leaf for leaf in self._trained if leaf.is_knob)
        return {shown_path(leaf.names): leaf for leaf in knobs}

    def learned_knobs(self, weights: Weights) -> dict[str, jax.Array]:
        """Return each learned knob's value, averaged over channels, by the path that reports show."""
        arrays = _flat(weights.params)
        return {
            path: self.site_of(leaf).activation.definition.knobs[leaf.names[-1]].constrain(arrays[leaf.path]).mean()
            for path, leaf in self.knob_paths.items()
        }

    def site_of(self, knob: Leaf) -> Site:
        """Return the site that a knob belongs to, with shapes in place of its arrays."""
        return self.structure.placed[tuple(self._first_tied.get(knob.path, knob).names[:-2])]

    def named(self, weights: Weights) -> dict[str, Any]:
        """Return every array by its path in the module, as `weights.npz` holds them."""
        return _flat(weights.params) | _flat(weights.state)

    def untied(self, weights: Weights) -> dict[str, Any]:
        """Return the arrays as the module holds them, with each shared knob repeated at every site that has it."""
        arrays = self.named(weights)
        return {
            leaf.path: jnp.broadcast_to(arrays[tie], leaf.shape) if tie else arrays[leaf.path]
            for leaf in self._in_module
            for tie in [self._ties.get(leaf.path)]
        }

    def from_named(self, arrays: Mapping[str, Any]) -> Weights:
        """Return the weights that `named` gave these arrays for."""
        params = self.map_params(lambda leaf: arrays[leaf.path].astype(jnp.float32))
        return Weights(params, _nested({leaf.path: arrays[leaf.path] for leaf in self._untrained}))


def _ties(leaves: Iterable[Leaf], structure: Structure) -> dict[str, str]:
    """Map the path of each site's copy of a shared knob to the one path under which that knob is stored and trained.

    Sites share if they are of one kind and have the same function. So do the experts of a layer, and stacked layers.
    """
    ties, functions = {}, collections.defaultdict[str, list[Any]](list)
    for leaf in (leaf for leaf in leaves if leaf.is_knob):
        if (site := structure.placed.get(tuple(leaf.names[:-2]))) and site.activation.shared:
            known, identity = functions[site.kind], site.activation.identity
            known += [identity] * (identity not in known)
            number = known.index(identity)
            name = "shared" + f"_{site.kind}" * (site.kind != HIDDEN) + f"_{number + 1}" * bool(number)
            ties[leaf.path] = f"knobs/{name}/{leaf.names[-1]}"
    return ties


def _flat(tree: Tree) -> dict[str, Any]:
    return traverse_util.flatten_dict(tree, sep="/")


def _nested(by_path: dict[str, Any]) -> Tree:
    return traverse_util.unflatten_dict(by_path, sep="/")


def _arrays(module: nnx.Module) -> dict[str, jax.Array]:
    flat = nnx.to_flat_state(nnx.state(module))
    return _raw_keys({"/".join(map(str, path)): leaf for path, item in flat for leaf in jax.tree.leaves(item)})


def _raw_keys(arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Replace PRNG keys with their integers, because NumPy can neither hold nor save a typed key."""
    return {
        path: jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array
        for path, array in arrays.items()
    }

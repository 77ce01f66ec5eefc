"""Support for users' Linen models: `act` makes Linen layers for them, and the rest of actbench sees an NNX module."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx, traverse_util

from actbench.errors import InputError
from actbench.models.act import Act, Maker
from actbench.models.layers import LearnedKnob, call_parameters, mode_keywords, through_blocks
from actbench.models.structure import Structure, own_roles, roles_in, sites_in

_SOWN = ("intermediates", "perturbations")


class ActLayer(linen.Module):
    """Wraps one of `act`'s NNX layers, and keeps its variables in Linen's usual collections."""

    make: Maker
    stream: str
    train: bool

    @linen.compact
    def __call__(self, x: jax.Array, *others: jax.Array) -> jax.Array:
        layer: Any = self._layer()
        layer.train() if self.train else layer.eval()
        statistics = []
        for name, variable in _variables(layer, nnx.BatchStat):
            statistics.append((stored := self.variable("batch_stats", name, variable.get_value), variable))
            variable.set_value(stored.value)
        y = layer(x, *others)
        for stored, variable in statistics if self.train and not self.is_initializing() else ():
            stored.value = variable.get_value()
        return y

    @linen.nowrap
    def _layer(self) -> nnx.Module:
        draws = self.is_initializing() if self.stream == "params" else self.stream == "dropout" and self.train
        layer = self.make(self.make_rng(self.stream) if draws else jax.random.key(0))
        for name, variable in _variables(layer, nnx.Param):
            variable.set_value(self.param(name, lambda _, drawn=variable: drawn.get_value()))
        return layer


class LinenBlocks(linen.Module):
    """The Linen form of `layers.Blocks`. A block may make its layers when it is called, so that happens `inside` it."""

    blocks: Sequence[Any]
    first: int
    inside: Callable[[int], contextlib.AbstractContextManager[None]]

    def __call__(self, x: Any, *args: Any, **keywords: Any) -> Any:
        for number, block in enumerate(self.blocks, self.first):
            with self.inside(number):
                x = through_blocks([block], number, x, *args, **keywords)
        return x


class LinenAct(Act):
    """The `act` of a Linen model. It may be used in `setup`, in a compact method, or outside any module."""

    def __init__(self, train: bool, *rest: Any) -> None:
        super().__init__(*rest)
        self._train = train
        self._first_blocks = 0

    def blocks(self, depth: int, make: Callable[[int], Any]) -> Any:
        self._first_blocks = self._first_blocks or depth
        return super().blocks(depth, make)

    def _is_unordered(self) -> bool:
        """Linen may run a method several times, so the order of making says nothing, and nor does a later `blocks`."""
        return self._block is None or self._block >= self._first_blocks

    def _layer(
        self, make: Maker, stream: str, rngs: nnx.Rngs | None = None, name: str | None = None, is_apart: bool = False
    ) -> ActLayer:
        return ActLayer(make, stream, self._train, name=name)

    def _in_turn(self, blocks: list[Any], first: int) -> LinenBlocks:
        return LinenBlocks(blocks, first, self._inside)


Describe = Callable[[jax.Array, Mapping[str, jax.Array], bool], linen.Module]
"""A function that builds the user's Linen module from a key, the knobs, and whether it is training."""


class LinenModel(nnx.Module):
    """Holds a Linen model's variables. A Linen module only describes a model, so it is made anew for each call."""

    def __init__(
        self,
        first: linen.Module,
        describe: Describe,
        key: jax.Array,
        knobs: Mapping[str, Any],
        x: jax.Array,
        structure: Structure,
    ) -> None:
        """Initialise the module `first` on the batch `x`, and add its sites and its layers' roles to `structure`."""
        self.describe = describe
        self.deterministic = self.use_running_average = False
        self.key = nnx.Variable(key)
        self.knobs = nnx.data({name: nnx.Variable(jnp.asarray(value, jnp.float32)) for name, value in knobs.items()})
        self.rngs = nnx.RngStream(jax.random.fold_in(key, 1), tag="dropout")
        start = jax.random.fold_in(key, 2)
        first, keywords = _in_mode(first, True)
        layers: dict[str, linen.Module] = {}

        def note_layer(method: Callable[..., Any], args: tuple, keywords: dict[str, Any], context: Any) -> Any:
            if context.method_name == "__call__" and context.module.scope and context.module.scope.path:
                layers["/".join(context.module.scope.path)] = context.module
            return method(*args, **keywords)

        with linen.intercept_methods(note_layer):
            variables = first.init({"params": start, "dropout": start}, x, mutable=linen.DenyList(_SOWN), **keywords)
        for path, layer in layers.items():
            _describe_layer(layer, f"stored/params/{path}", structure)
        self.stored = nnx.data(
            {path: _variable(path, array) for path, array in _flat(linen.meta.unbox(variables)).items()}
        )

    @property
    def variables(self) -> dict[str, Any]:
        """The variable collections, as Linen's `apply` takes them."""
        return traverse_util.unflatten_dict({path: stored[...] for path, stored in self.stored.items()}, sep="/")

    def __call__(self, x: jax.Array) -> jax.Array:
        train, variables = not self.use_running_average, self.variables
        knobs = {name: knob[...] for name, knob in self.knobs.items()}
        module, keywords = _in_mode(self.describe(self.key[...], knobs, train), train)
        # Linen gives a stream that it does not know the keys of "params".
        rngs = {"params": self.rngs(), "dropout": self.rngs()} if train else {}
        mutable = [name for name in variables if name != "params" and train]
        with linen.intercept_methods(_skip_dropout) if train and self.deterministic else contextlib.nullcontext():
            y, updates = module.apply(variables, x, rngs=rngs, mutable=mutable, **keywords)
        for path, array in _flat(updates).items():
            self.stored[path][...] = array
        return y


def _describe_layer(layer: linen.Module, path: str, structure: Structure) -> None:
    roles = own_roles(layer)
    if isinstance(layer, ActLayer):
        made = nnx.eval_shape(lambda: layer.make(jax.random.key(0)))
        roles = roles_in(made, ".")
        structure.placed |= sites_in(made, path)
    structure.roles |= {f"{path}/{name}": role for name, role in roles.items()}


def _skip_dropout(method: Callable[..., Any], args: tuple, keywords: dict[str, Any], context: Any) -> Any:
    """Bypass dropout layers. Probes need batch statistics without dropout, which a model's one switch cannot give."""
    module = context.module
    is_dropout = isinstance(module, linen.Dropout) or (isinstance(module, ActLayer) and module.stream == "dropout")
    return args[0] if is_dropout and context.method_name == "__call__" and args else method(*args, **keywords)


def _in_mode(module: linen.Module, train: bool) -> tuple[linen.Module, dict[str, Any]]:
    """Return the module with its fields set to the mode, and the keywords that set the mode in its call.

    A name that is both a field and an argument is given only as a field, because Linen refuses to be given it twice.
    """
    keywords = mode_keywords(call_parameters(module), train)
    fields = mode_keywords(module.__dataclass_fields__, train)
    return module.clone(**fields), {name: value for name, value in keywords.items() if name not in fields}


def _variables(layer: nnx.Module, kind: type) -> list[tuple[str, Any]]:
    return [(".".join(map(str, path)), node) for path, node in nnx.iter_graph(layer) if isinstance(node, kind)]


def _flat(variables: Any) -> dict[str, Any]:
    return traverse_util.flatten_dict(variables, sep="/")


def _variable(path: str, array: Any) -> nnx.Variable:
    if isinstance(array, tuple):
        raise InputError(f"the model sows {path}, which training would ignore. Sow into 'intermediates' only.")
    if not path.startswith("params/"):
        return nnx.Variable(array)
    return LearnedKnob(array) if "knobs" in path.rpartition("/")[2].split(".")[:-1] else nnx.Param(array)

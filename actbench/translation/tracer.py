"""Runs PyTorch code on small tensors, and notes for each element of each tensor the expression that it holds.

The expressions lie in a shadow of each tensor's storage, so views and in-place operators need no rules of their own.
An operator without a rule is taken apart by PyTorch's decompositions.
"""

import dis
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from actbench.errors import brief
from actbench.translation.expressions import CHOSEN, ONE, ZERO, Expressions, Untranslatable
from actbench.translation.interpreter import OPERANDS, REDUCTIONS
from actbench.translation.original import RANDOM, STATEFUL
from actbench.translation.rules import Rules

_KNOWN = -1
"""Marks an element of a shadow whose value depends on no input or parameter, and is read from the tensor."""
_MOST_PATHS = 64
_ALIASING = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_SHAPED_LIKE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_MOVING = {"cat", "stack", "flip", "roll", "repeat", "select_backward", "slice_backward"}
"""The operators that only move elements or add zeros, and so can be applied to the expressions' indices."""
_CONVERTING = {"_to_copy", "copy", "convert_element_type"}
_PUTTING = {"index_put", "_index_put_impl"}
_CONDITIONS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "signbit", "logical_", "any", "all", "const", CHOSEN)


class Tracer(TorchDispatchMode):
    """One run of the code, along one path through its branches.

    Attributes:
        decisions: The side taken at each condition that Python asked for, in order. It begins with the forced ones.
        read: The names of the module's tensors whose values left PyTorch as Python numbers.
        refusal: Why an operator could not be translated. It is kept here, because the code may catch any exception.
    """

    def __init__(self, table: Expressions, decisions: dict[int, bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.decisions = dict(decisions)
        self.read: set[str] = set()
        self.refusal: Untranslatable | None = None
        self._table, self._rules = table, Rules(table)
        self._shadows: dict[int, tuple[torch.UntypedStorage, torch.dtype, np.ndarray]] = {}
        self._owned: dict[int, str] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports the compiler, which takes seconds.

    def name(self, tensor: torch.Tensor, operator: str, name: object) -> None:
        """Make each element of the tensor a leaf, of the form (operator, name, the element's number)."""
        leaves = [self._table.entry(operator, name, number) for number in range(tensor.numel())]
        self._shadow(tensor)[...] = np.reshape(leaves, tensor.shape)

    def protect(self, tensor: torch.Tensor, name: str) -> None:
        """Refuse any write to one of the module's own tensors."""
        self._owned[_key(tensor)] = name

    def expressions(self, tensor: torch.Tensor) -> np.ndarray:
        """Return the index of each element's expression, in the tensor's shape."""
        found = self._shadow(tensor).copy() if _key(tensor) in self._shadows else np.full(tensor.shape, _KNOWN)
        if (known := found == _KNOWN).any():
            values = np.zeros(tensor.shape) if tensor._is_zerotensor() else np.array(tensor.tolist(), float)
            found[known] = [self._table.constant(value) for value in values[known]]
        return found

    def _shadow(self, tensor: torch.Tensor) -> np.ndarray:
        if _key(tensor) not in self._shadows:
            storage = tensor.untyped_storage()  # It is kept, so that no later tensor gets its key.
            self._shadows[_key(tensor)] = storage, tensor.dtype, np.full(storage.nbytes() // tensor.itemsize, _KNOWN)
        _, dtype, flat = self._shadows[_key(tensor)]
        if dtype != tensor.dtype:
            raise Untranslatable("reads the bits of a number as another type, which cannot be translated")
        strides = [stride * flat.itemsize for stride in tensor.stride()]
        return np.lib.stride_tricks.as_strided(flat[int(tensor.storage_offset()) :], tensor.shape, strides)

    def _varies(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad and _key(tensor) not in self._owned:
            raise Untranslatable(
                "uses a parameter that is not registered in it. Make that an attribute of a torch.nn.Module, or put it "
                "in a ParameterList, and import the module"
            )
        return _key(tensor) in self._shadows and bool((self._shadow(tensor) != _KNOWN).any())

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(func, args, kwargs or {})
        except Exception as error:
            cause = f"uses the operator {func.overloadpacket} in a way that cannot be translated ({brief(error)})"
            self.refusal = self.refusal or (error if isinstance(error, Untranslatable) else Untranslatable(cause))
            raise

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if _is_composite(func):  # Autograd takes these apart, except inside a decomposition, which runs below it.
            with self:
                return func.decompose(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untranslatable(RANDOM.format(f"calls {func.overloadpacket}"))
        if func.is_view or name in _ALIASING or torch.Tag.inplace_view in func.tags or name in _SHAPED_LIKE:
            return func(*args, **kwargs)
        if name in _EMPTY:  # What it holds by chance must not become a constant of the translation.
            return (empty := func(*args, **kwargs)).fill_(math.nan if empty.is_floating_point() else 0)
        for argument, value in zip(func._schema.arguments, args, strict=False):
            if argument.is_write and isinstance(value, torch.Tensor) and _key(value) in self._owned:
                raise Untranslatable(STATEFUL.format(self._owned[_key(value)]))
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not [each for each in tensors if self._varies(each)]:
            return func(*args, **kwargs)
        if name == "_local_scalar_dense":
            return self._number(args[0])

        name = name.removesuffix("_")
        found = self._translated(func, name, args, {key: value for key, value in kwargs.items() if key != "out"})
        result = func(*self._with_full_masks(name, args), **kwargs)
        converts_floats = name in _CONVERTING and any(each.is_floating_point() for each in tensors)
        for tensor, expressions in zip(tree_leaves(result), tree_leaves(found), strict=True):
            if tensor is not None and tensor.numel():
                self._shadow(tensor)[...] = self._stored_as(tensor.dtype, expressions, converts_floats)
        return result

    def _translated(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the expressions of the operator's results."""
        plain, keywords = tree_map_only(torch.Tensor, self.expressions, (args, kwargs))
        if name in _MOVING:
            return func(*tree_map_only(np.ndarray, torch.from_numpy, plain), **keywords).numpy()
        if name in ("index", *_PUTTING) and len(args[1]) == 1:
            kind = "masked" if args[1][0].dtype == torch.bool else "indexed"
            name, plain = f"{kind}_{'get' if name == 'index' else 'put'}", (plain[0], *plain[1], *plain[2:4])
        if name.startswith("bitwise_") and args[0].dtype == torch.bool:
            name = name.replace("bitwise", "logical")
        if (found := self._rules.apply(name, plain, keywords)) is not None:
            return found
        if name in OPERANDS and name not in REDUCTIONS and OPERANDS[name] == len(plain) and not keywords:
            return self._rules.each(name, *plain)
        packet = getattr(getattr(torch.ops, func.namespace), name, None)
        functional = getattr(packet, func._overloadname.removesuffix("out").rstrip("_") or "default", func)
        if functional not in decomposition_table:
            raise Untranslatable(f"uses the operator {func.overloadpacket}, which cannot be translated")
        with self:
            results = decomposition_table[functional](*args, **kwargs)
        return tree_map_only(torch.Tensor, self.expressions, results)

    def _with_full_masks(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        """Make every mask select all elements, so that each keeps its place. Its expression holds the true mask."""

        def full(tensor: torch.Tensor) -> torch.Tensor:
            return torch.ones_like(tensor) if tensor.dtype == torch.bool else tensor

        if name in ("index", "masked_select", *_PUTTING):
            return args[0], tree_map_only(torch.Tensor, full, args[1]), *args[2:]
        return args

    def _stored_as(self, dtype: torch.dtype, expressions: np.ndarray, converts_floats: bool) -> np.ndarray:
        """Return the expressions as a tensor of this dtype holds them."""
        if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize < 2):
            raise Untranslatable(f"computes in {dtype}, which cannot be translated")
        if dtype == torch.bool and not all(self._table[each][0].startswith(_CONDITIONS) for each in expressions.flat):
            return self._rules.each("ne", expressions, 0)
        if dtype in (torch.bfloat16, torch.float16) or (dtype == torch.float64 and converts_floats):
            return self._rules.each(str(dtype).removeprefix("torch."), expressions)
        is_whole = converts_floats and not dtype.is_floating_point and dtype != torch.bool
        return self._rules.each("trunc", expressions) if is_whole else expressions

    def _number(self, tensor: torch.Tensor) -> Any:
        """Answer Python's request for a tensor's one element. A condition is a branch, and both its sides get run."""
        index = int(self.expressions(tensor).item())
        if tensor.dtype == torch.bool:
            return self.decisions.setdefault(index, True)
        if self._table.leaves([index], "input"):
            raise Untranslatable("turns its input into a Python number, as .item() does, which cannot be translated")
        self.read.update(name for _, name, _ in self._table.leaves([index], "knob"))
        return tensor.item()


@functools.cache
def _is_composite(func: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return func.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def _key(tensor: torch.Tensor) -> int:
    return 0 if tensor._is_zerotensor() else int(tensor.untyped_storage()._cdata)


def on_all_paths(table: Expressions, run: Callable[[Tracer], list[np.ndarray]]) -> tuple[list[np.ndarray], set[str]]:
    """Trace each path through the code's branches, and join the results.

    Args:
        table: Receives the expressions.
        run: Runs the code under a tracer. It returns the expressions of the output, and then those of the gradients.

    Returns:
        The results, which hold on every path, and the names of the tensors that were read as Python numbers.
    """
    tracers: list[Tracer] = []

    def explore(forced: dict[int, bool]) -> list[np.ndarray] | Exception:
        if len(tracers) == _MOST_PATHS:
            raise Untranslatable(f"has over {_MOST_PATHS} paths through its branches. Write them with torch.where")
        tracers.append(tracer := Tracer(table, forced))
        try:
            found: list[np.ndarray] | Exception = run(tracer)
        except Exception as error:
            if not (tracer.refusal or _is_deliberate(error)):
                raise
            found = error
        if tracer.refusal:
            raise tracer.refusal
        taken = list(tracer.decisions)
        for depth in reversed(range(len(forced), len(taken))):
            other = explore({**{each: tracer.decisions[each] for each in taken[:depth]}, taken[depth]: False})
            # A side that raises, as after an assertion, has no result that a translation could get wrong.
            if not isinstance(other, Exception):
                found = other if isinstance(found, Exception) else _joined(table, taken[depth], found, other)
        return found

    if isinstance(results := explore({}), Exception):
        raise results
    return results, set().union(*(tracer.read for tracer in tracers))


def _is_deliberate(error: Exception) -> bool:
    """Return whether the user's code raised the error with `raise` or `assert`, and did not merely fail."""
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return instruction == "RAISE_VARARGS" and not isinstance(error, Untranslatable)


def _joined(
    table: Expressions, condition: int, then: list[np.ndarray], otherwise: list[np.ndarray]
) -> list[np.ndarray]:
    """Return the results of a branch. One on the input must only skip work that would have changed nothing."""
    if then[0].shape == otherwise[0].shape:
        if not table.leaves([condition], "input"):
            select = functools.partial(Rules(table).each, "where", np.array(condition))
            return list(map(select, then, otherwise))
        while table[condition][0] == "logical_not":
            condition, then, otherwise = table[condition][1], otherwise, then
        operator, *masks = table[condition]
        if operator in ("any", "all"):
            assumed = dict.fromkeys(masks, ZERO if operator == "any" else ONE)

            def under_assumption(results: Iterable[int]) -> list[int]:
                return table.rewritten([int(each) for each in results], lambda index, _: assumed.get(index))

            if under_assumption(then[0].flat) == under_assumption(otherwise[0].flat):
                return then if operator == "any" else otherwise
    raise Untranslatable(
        "branches in Python on the values of a whole batch, so one example's output depends on the others. "
        "Choose for each element, with torch.where"
    )

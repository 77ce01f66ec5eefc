"""`Original`: the user's PyTorch module or function, with the ways in which an import builds it and calls it."""

import contextlib
import functools
import inspect
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from actbench.translation.expressions import Untranslatable

RANDOM = "is random: it {}. An imported activation must give the same output for the same input"
STATEFUL = (
    "keeps state: a call changes its {}. An imported activation may change only through gradients. To bound a "
    "parameter, use a bounded copy of it in forward"
)
_SETTING = re.compile(
    r"(?:\w+_)?(?:alpha|beta|gamma|delta|eps|epsilon|lam|lambd|lambda|sigma|tau|theta|omega|slope|scale|threshold|temperature"
    r"|dim|inplace|k|n|p)"
)
"""The names of arguments that are numbers or flags, and so no second input."""


class Original:
    """A module or a function that takes one tensor, or the two projections of a gated unit."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[inspect.Parameter] | None = None) -> None:
        """`inputs` are the arguments that have no value yet. By default the function's signature gives them."""
        self._function = function
        self.module = function if isinstance(function, nn.Module) else nn.Module()
        if inputs is None:
            inputs = required_arguments(function.forward if isinstance(function, nn.Module) else function)
        if settings := [each.name for each in inputs[1:] if _is_setting(each)]:
            raise Untranslatable(
                f"needs a value for {' and '.join(settings)}. Give it as a further argument, or as a default in the "
                "code. If it is the second projection of a gated unit, name it u"
            )
        if len(inputs) > 2:
            raise Untranslatable(f"takes {len(inputs)} inputs, and an activation takes one, or two if it is gated")
        self.inputs = max(1, len(inputs))
        if any(getattr(each, "_post_accumulate_grad_hooks", None) for each in self.module.parameters()):
            raise Untranslatable("has a hook that runs after a gradient is accumulated, which cannot be translated")

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The parameters, the buffers, and the tensors that are plain attributes, by name."""
        plain = {name: value for name, value in self._attributes().items() if isinstance(value, torch.Tensor)}
        return {**plain, **dict(self.module.named_buffers()), **dict(self.module.named_parameters())}

    @property
    def learned(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.module.named_parameters() if each.requires_grad}

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        """Apply the original to copies of the inputs, which it may overwrite."""
        result = self._function(*(each.clone() for each in inputs))
        if not isinstance(result, torch.Tensor):
            raise Untranslatable(f"must return one tensor, not {type(result).__name__}")
        if result.is_complex():
            raise Untranslatable("returns complex numbers")
        return result

    def gradients(self, result: torch.Tensor, inputs: Sequence[torch.Tensor], cotangent: torch.Tensor) -> list[Any]:
        """Run the backward pass, and return the gradient of each input and then of each learned parameter."""
        sources = [*inputs, *self.learned.values()]
        if not result.requires_grad:
            return [torch.zeros_like(each) for each in sources]
        found = torch.autograd.grad(result, sources, cotangent.to(result.dtype), allow_unused=True)
        return [torch.zeros_like(each) if grad is None else grad for each, grad in zip(sources, found, strict=True)]

    @contextlib.contextmanager
    def borrowed(self, training: bool = True) -> Iterator[None]:
        """Put the module in a mode, with float32 copies of its tensors on the CPU, and then restore all of it.

        The module itself is used, because a copy would lose the hooks on its parameters.
        """
        tensors = [(each, each.data) for each in self.tensors.values()]
        parts = [part for each in self.module.modules() for part in (vars(each), each._buffers, each._parameters)]
        saved: list[tuple[Any, Any]] = [(part, dict(part)) for part in parts if isinstance(part, dict)]
        try:
            for tensor, data in tensors:
                tensor.data = data.to("cpu", torch.float32 if data.is_floating_point() else data.dtype, copy=True)
            self.module.train(training)
            yield
        finally:
            for part, before in saved:
                part.clear()
                part.update(before)
            for tensor, data in tensors:
                tensor.data = data

    @contextlib.contextmanager
    def unchanging(self) -> Iterator[None]:
        """Refuse calls that change the module's attributes, or that draw from Python's or NumPy's generator."""
        before, draws = self._state(), _generator_states()
        yield
        if _generator_states() != draws:
            raise Untranslatable(RANDOM.format("draws from Python's or NumPy's generator"))
        after = self._state()
        for name in sorted(before.keys() | after.keys()):
            if before.get(name) != after.get(name):
                raise Untranslatable(STATEFUL.format(name))

    def _attributes(self) -> dict[str, Any]:
        modules = self.module.named_modules()
        return {f"{path}.{name}".lstrip("."): value for path, each in modules for name, value in vars(each).items()}

    def _state(self) -> dict[str, Any]:
        def summary(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.data_ptr()
            if isinstance(value, list | dict | set):
                return len(value)
            return repr(value) if isinstance(value, int | float | str | np.generic | None) else type(value)

        named = {**self._attributes(), **self.tensors}
        return {name: summary(value) for name, value in named.items() if not name.endswith("_is_full_backward_hook")}


@dataclass(frozen=True)
class Maker:
    """A class with its constructor's arguments, a function with its further arguments, or a finished module."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __post_init__(self) -> None:
        owner: Any = getattr(self.target, "__self__", None)
        if _is_autograd_function(owner) and self.target == owner.apply:
            object.__setattr__(self, "target", owner)  # Only the class shows its name and its arguments.

    @property
    def name(self) -> str:
        target = self.target.func if isinstance(self.target, functools.partial) else self.target
        name = getattr(target, "__name__", type(target).__name__)
        if isinstance(target, torch.jit.ScriptFunction | torch.jit.ScriptModule):
            name = getattr(target, "original_name", None) or getattr(target, "name", name)
        return name if name.isidentifier() else "function"

    @property
    def is_class(self) -> bool:
        return isinstance(self.target, type) and issubclass(self.target, nn.Module)

    def arguments(self) -> dict[str, Any]:
        """Return the value of each of a constructor's named arguments, with None for one that is missing."""
        if not self.is_class:
            return {}
        bound = (signature := inspect.signature(self.target)).bind_partial(*self.args, **self.kwargs)
        bound.apply_defaults()
        return {name: bound.arguments.get(name) for name in signature.parameters}

    def missing(self) -> list[str]:
        """Name the arguments that a constructor needs and was not given."""
        required = required_arguments(self.target)[len(self.args) :] if self.is_class else []
        return [each.name for each in required if each.name not in self.kwargs]

    def changed(self, name: str, value: Any) -> "Maker":
        """Return the maker with another value of one of the constructor's arguments."""
        at = list(self.arguments()).index(name)
        if at < len(self.args):
            return Maker(self.target, (*self.args[:at], value, *self.args[at + 1 :]), self.kwargs)
        return Maker(self.target, self.args, {**self.kwargs, name: value})

    def make(self, seed: int = 0) -> Original:
        """Return the original. Whatever its constructor draws comes from the seed, so that run IDs are repeatable."""
        target: Any = self.target
        if self.is_class:
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            return Original(target(*self.args, **self.kwargs))
        if _is_autograd_function(target):
            if self.kwargs:
                raise Untranslatable("is an autograd.Function, which takes its arguments by position")
            takes_context = target.setup_context is torch.autograd.Function.setup_context
            return self._with_arguments(target.apply, required_arguments(target.forward)[takes_context:])
        if isinstance(target, type) or not callable(target):
            raise Untranslatable("is neither a torch.nn.Module nor a function")
        if isinstance(target, nn.Module) and (self.args or self.kwargs):
            raise Untranslatable("is a module that is already built, so it takes no arguments. Name its class instead")
        if not (self.args or self.kwargs):
            return Original(target)
        return self._with_arguments(target, required_arguments(target))

    def _with_arguments(self, function: Callable[..., Any], required: Sequence[inspect.Parameter]) -> Original:
        """Return the function with the user's arguments after its inputs."""
        unnamed = [each for each in required if each.name not in self.kwargs]
        inputs = unnamed[: max(1, len(unnamed) - len(self.args))]
        return Original(lambda *tensors: function(*tensors, *self.args, **self.kwargs), inputs)


def _is_autograd_function(target: Any) -> bool:
    return isinstance(target, type) and issubclass(target, torch.autograd.Function)


def _is_setting(argument: inspect.Parameter) -> bool:
    """Whether an argument's annotation or name shows that it is no tensor of a model's."""
    annotation = getattr(argument.annotation, "__name__", argument.annotation)
    return annotation in ("float", "int", "bool", "str") or bool(_SETTING.fullmatch(argument.name.strip("_")))


def required_arguments(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the positional arguments that have no default. A function that is written in C shows none."""
    if isinstance(function, torch.ScriptFunction | torch.ScriptMethod):
        scripted = function.schema.arguments[isinstance(function, torch.ScriptMethod) :]
        named = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
        return [named(each.name, annotation=str(each.type)) for each in scripted if not each.has_default_value()]
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD and each.default is each.empty]


def _generator_states() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run PyTorch eagerly on the CPU with gradients on, and then restore the caller's settings and generators."""
    python, numpy, dtype = random.getstate(), np.random.get_state(), torch.get_default_dtype()
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, python)
        stack.callback(np.random.set_state, numpy)
        stack.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)
        for context in (torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        # TorchScript would rewrite a function after its first calls, so that two traces of it differ.
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield

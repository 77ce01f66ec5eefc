"""PyTorch's side of the GPU benchmark: torch.compile, fused AdamW, and the whole step in one CUDA graph."""

import functools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from sides import Sweep
from sides.torch_sides import Params, dense, laid_out, llama, transformer

ON_GPU = torch.cuda.is_available()


def stacked_mlp(p: Params, x: torch.Tensor) -> torch.Tensor:
    for name in ("hidden/0/gate", "hidden/1/gate", "head"):
        x = torch.baddbmm(p[f"{name}/bias"][:, None], x, p[f"{name}/kernel"])
        x = x if name == "head" else x.relu()
    return x


def resnet(p: Params, x: torch.Tensor, depth: int) -> torch.Tensor:
    """It keeps no running statistics, since it is never evaluated."""

    def layer(name: str, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        kernel = p[f"{name}/kernel"]
        padding = kernel.shape[-1] // 2
        if stride > 1 and padding and not ON_GPU:
            # Flax pads a strided layer at the far end only. A GPU is spared this copy, and starts one pixel earlier.
            x, padding = F.pad(x, (0, 1, 0, 1)), 0
        x = F.conv2d(x, kernel, stride=stride, padding=padding)
        return F.batch_norm(x, None, None, p[f"{name}/norm/scale"], p[f"{name}/norm/bias"], training=True)

    x = layer("stem/gate", x.permute(0, 3, 1, 2)).relu()
    for block in (f"blocks/{index}" for index in range(depth)):
        stride = 2 if f"{block}/shortcut/kernel" in p else 1
        branch = layer(f"{block}/outer", layer(f"{block}/inner/gate", x, stride).relu())
        x = branch + (layer(f"{block}/shortcut", x, stride) if stride > 1 else x)
    return dense(p, "head", x.mean((2, 3)))


def model_of(recipe: dict[str, Any]) -> Callable[[Params, torch.Tensor], torch.Tensor]:
    if recipe["family"] == "transformer":
        sizes = {name: recipe[name] for name in ("depth", "heads", "dropout")}
        return functools.partial(transformer, activation=F.gelu, **sizes)
    if recipe["family"] == "llama":
        return functools.partial(llama, depth=recipe["depth"], heads=recipe["heads"])
    return stacked_mlp if recipe["family"] == "mlp" else functools.partial(resnet, depth=recipe["depth"])


def peer(folder: Path) -> Sweep:
    """Start from what `gpu_runner.export` wrote. A sweep's `peak_bytes` are the allocator's, without the data set."""
    assert ON_GPU or os.environ["JAX_PLATFORMS"] == "cpu", "PyTorch finds no GPU. Install its CUDA build."
    recipe, device = json.loads((folder / "recipe.json").read_text()), "cuda" if ON_GPU else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = True
    is_stack, is_text = recipe["family"] == "mlp", "context" in recipe
    with np.load(folder / "batches.npz") as stored:
        x = torch.from_numpy(stored["x"].astype("i8" if is_text else "f4")).to(device)
        y = torch.from_numpy(stored["y"].astype("i8")).to(device)
        rows = torch.from_numpy(stored["rows"].swapaxes(0, 1).astype("i4", order="C")).to(device)
    start = {
        name: torch.tensor(array) if is_stack else laid_out(name, array[0])
        for name, array in np.load(folder / "weights.npz").items()
    }
    data_bytes = torch.cuda.memory_allocated() if ON_GPU else 0
    params = {name: tensor.to(device, copy=True).requires_grad_() for name, tensor in start.items()}
    decays = [[tensor for tensor in params.values() if (tensor.ndim > 1) == kind] for kind in (True, False)]
    groups = [{"params": decays[0], "weight_decay": recipe["weight_decay"]}, {"params": decays[1], "weight_decay": 0}]
    adam = torch.optim.AdamW(
        [group for group in groups if group["params"]], recipe["learning_rate"], fused=True, capturable=ON_GPU
    )
    model, runs = model_of(recipe), rows.shape[1]
    window = torch.arange(recipe.get("context", 1), device=device)
    position, loss_sum = torch.zeros(1, dtype=torch.long, device=device), torch.zeros((), device=device)

    def objective(params: Params, batch: torch.Tensor) -> torch.Tensor:
        """The sum over the runs of each one's mean loss."""
        batch = batch if is_stack else batch[0, :, None] + window if is_text else batch[0]
        with torch.autocast(device, torch.bfloat16, recipe["dtype"] == "bfloat16", cache_enabled=False):
            logits = model(params, x[batch])
        return runs * F.cross_entropy(logits.flatten(0, -2).float(), y[batch].flatten())

    # On a CPU the graph is captured too, which shows that it has no break, but no kernels are generated.
    compiled = torch.compile(objective, fullgraph=True, backend="inductor" if ON_GPU else "eager")

    def step() -> None:
        adam.zero_grad()
        loss = compiled(params, rows.index_select(0, position)[0].long())
        loss.backward()
        if recipe["clip"]:
            torch.nn.utils.clip_grad_norm_(params.values(), recipe["clip"])
        adam.step()
        position.add_(1)
        loss_sum.add_(loss.detach())

    run, peak = captured(step) if ON_GPU else (step, None)

    def sweep() -> dict[str, float | None]:
        with torch.no_grad():
            for name, tensor in params.items():
                tensor.copy_(start[name])
            for tensor in (position, *(value for state in adam.state.values() for value in state.values())):
                tensor.zero_()
        position.item()  # This waits for the device.
        began = time.perf_counter()
        for index in range(recipe["steps"]):
            if index == recipe["steps"] - recipe["interval"]:
                loss_sum.zero_()
            run()
        loss = loss_sum.item() / runs / recipe["interval"]
        return {"seconds": time.perf_counter() - began, "loss": loss, "peak_bytes": peak and peak - data_bytes}

    return sweep


def captured(step: Callable[[], None]) -> tuple[Callable[[], None], int]:
    """The step as a CUDA graph, and the allocator's peak during its capture, which is after all autotuning."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay, torch.cuda.max_memory_allocated()

"""The same runs in PyTorch, four ways. All use its fused Adam, and convolutions keep channels last."""

import concurrent.futures
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from sides import Sweep
from sides.workloads import RATE

Params = dict[str, torch.Tensor]


def dense(p: Params, name: str, x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, p[f"{name}/kernel"], p.get(f"{name}/bias"))


def mlp(p: Params, x: torch.Tensor) -> torch.Tensor:
    return dense(p, "head", dense(p, "hidden/1/gate", dense(p, "hidden/0/gate", x).relu()).relu())


def cnn(p: Params, x: torch.Tensor) -> torch.Tensor:
    x = x.permute(0, 3, 1, 2)
    for name in ("hidden/0/gate", "hidden/1/gate"):
        x = F.conv2d(x, p[f"{name}/kernel"], p[f"{name}/bias"], stride=2, padding=1).relu()
    return dense(p, "head", x.permute(0, 2, 3, 1).flatten(1))


def transformer(
    p: Params, tokens: torch.Tensor, depth: int = 4, heads: int = 4, dropout: float = 0.0, activation: Callable = F.relu
) -> torch.Tensor:
    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, x.shape[-1:], p[f"{name}/scale"])

    x = F.dropout(F.embedding(tokens, p["tokens/table"]) + p["positions/table"], dropout)
    for block in (f"trunk/blocks/{index}" for index in range(depth)):
        qkv = dense(p, f"{block}/attention/qkv", norm(f"{block}/attention_norm", x))
        query, key, value = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + F.dropout(dense(p, f"{block}/attention/out", mixed.transpose(1, 2).flatten(2)), dropout)
        hidden = activation(dense(p, f"{block}/feed_forward/up/gate", norm(f"{block}/norm", x)))
        x = x + F.dropout(dense(p, f"{block}/feed_forward/down", hidden), dropout)
    return F.linear(norm("trunk/norm", x), p["tokens/table"])


def llama(p: Params, tokens: torch.Tensor, depth: int = 4, heads: int = 4) -> torch.Tensor:
    """With SwiGLU and tied embeddings."""
    table = p["tokens/table"]
    head_width = table.shape[1] // heads
    frequencies = 10_000 ** (-torch.arange(0, head_width, 2, device=table.device) / head_width)
    angles = torch.arange(tokens.shape[1], device=table.device)[:, None] * frequencies
    cos, sin = angles.cos(), angles.sin()

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, x.shape[-1:], p[f"{name}/scale"], 1e-5)

    def turned(x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    x = F.embedding(tokens, table)
    for block in (f"blocks/{index}" for index in range(depth)):
        normed = norm(f"{block}/attention_norm", x)
        query, key, value = (
            dense(p, f"{block}/attention/{name}", normed).unflatten(-1, (-1, head_width)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        mixed = F.scaled_dot_product_attention(turned(query), turned(key), value, is_causal=True, enable_gqa=True)
        x = x + dense(p, f"{block}/attention/out", mixed.transpose(1, 2).flatten(2))
        normed = norm(f"{block}/norm", x)
        gate, up = (dense(p, f"{block}/feed_forward/up/{name}", normed) for name in ("gate", "value"))
        x = x + dense(p, f"{block}/feed_forward/down", F.silu(gate) * up)
    return F.linear(norm("norm", x), table)


def loss(p: Params, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    model = transformer if "positions/table" in p else llama if "tokens/table" in p else cnn if x.ndim == 4 else mlp
    return F.cross_entropy(model(p, x).flatten(0, -2), y.flatten())


def laid_out(name: str, array: np.ndarray) -> torch.Tensor:
    tensor = torch.tensor(array)
    if tensor.ndim == 4:
        return tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return tensor.T.contiguous() if name.endswith("kernel") else tensor


@functools.cache
def load(folder: Path) -> tuple[list[Params], Params]:
    """Each run's initial weights in PyTorch's layout, and the data."""
    data = {name: torch.from_numpy(array) for name, array in np.load(folder / "batches.npz").items()}
    data = {name: tensor if tensor.is_floating_point() else tensor.long() for name, tensor in data.items()}
    weights = {name: array for name, array in np.load(folder / "weights.npz").items() if array.dtype == np.float32}
    return [{name: laid_out(name, a[run]) for name, a in weights.items()} for run in range(len(data["rows"]))], data


def train(start: Params, data: Params, batches: torch.Tensor, objective: Callable[..., torch.Tensor]) -> Params:
    params = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
    adam = torch.optim.Adam(params.values(), RATE, fused=True)
    for rows in batches:
        x, y = (data[name].index_select(0, rows.flatten()).unflatten(0, rows.shape) for name in "xy")
        adam.zero_grad()
        objective(params, x, y).backward()
        adam.step()
    return {name: tensor.detach() for name, tensor in params.items()}


def train_one(folder: Path, run: int, objective: Callable[..., torch.Tensor] = loss) -> Params:
    starts, data = load(folder)
    return train(starts[run], data, data["rows"][run], objective)


def timed(folder: Path, train_all: Callable[[range], list[Params]]) -> Sweep:
    starts, data = load(folder)

    def sweep() -> tuple[float, float]:
        began = time.perf_counter()
        trained = train_all(range(len(starts)))
        seconds = time.perf_counter() - began
        return seconds, statistics.mean(loss(p, data["sample_x"], data["sample_y"]).item() for p in trained)

    return sweep


def one_at_a_time(folder: Path) -> Sweep:
    return timed(folder, lambda runs: [train_one(folder, run) for run in runs])


def compiled(folder: Path) -> Sweep:
    objective = torch.compile(loss)
    return timed(folder, lambda runs: [train_one(folder, run, objective) for run in runs])


def process_per_core(folder: Path) -> Sweep:
    context, cores = multiprocessing.get_context("spawn"), len(os.sched_getaffinity(0))
    pool = concurrent.futures.ProcessPoolExecutor(cores, context, torch.set_num_threads, (1,))
    return timed(folder, lambda runs: list(pool.map(functools.partial(train_one, folder), runs)))


def stacked(folder: Path) -> Sweep:
    starts, data = load(folder)
    stack = {name: torch.stack([start[name] for start in starts]).contiguous() for name in starts[0]}

    def train_all(runs: range) -> list[Params]:
        trained = train(stack, data, data["rows"].transpose(0, 1), lambda *args: torch.func.vmap(loss)(*args).sum())
        return [{name: tensor[run] for name, tensor in trained.items()} for run in runs]

    return timed(folder, train_all)

"""The NVIDIA cards that programs can be compiled and costed for on a machine that has none. It imports no JAX.

The sizes and clocks are those that the cards report, as openxla/xla lists them under `target_config/specs` and as
CUDA's deviceQuery prints them. The rates are the makers' peaks without sparsity, with sums in float32.
"""

import re
import sys
import types
from dataclasses import dataclass
from pathlib import Path

from actbench.errors import InputError

MOST_CARDS = 16
"""A run stays on one machine, and none holds more cards than this."""


@dataclass(frozen=True)
class Card:
    """One model of card.

    Attributes:
        name: The name that the driver gives it.
        compute_capability: Such as 9.0 for an H100.
        memory_bytes: All of its memory.
        bandwidth: The bytes per second that its memory reads and writes together.
        link_bandwidth: The bytes per second that it sends to the other cards of its machine, over NVLink or PCIe.
        bfloat16_flops: The FLOPs per second of matrix products in bfloat16. Those in TF32 have half that rate.
        multiprocessors: The number of streaming multiprocessors.
        clock_ghz: Their highest clock.
        l2_bytes: The size of the second-level cache.
    """

    name: str
    compute_capability: float
    memory_bytes: int
    bandwidth: float
    link_bandwidth: float
    bfloat16_flops: float
    multiprocessors: int
    clock_ghz: float
    l2_bytes: int

    def peak_flops(self, precision: str) -> float:
        """Return the most FLOPs per second in "bfloat16" or "tf32" on the tensor cores, or in "float32" without."""
        if precision == "float32":
            return 2 * self.multiprocessors * self._multiprocessor[0] * self.clock_ghz * 1e9
        return self.bfloat16_flops / (2 if precision == "tf32" else 1)

    @property
    def _multiprocessor(self) -> tuple[int, int, int]:
        """The float32 units, the most threads and the KiB of shared memory of one multiprocessor."""
        return {8.0: (64, 2048, 164), 8.9: (128, 1536, 100)}.get(self.compute_capability, (128, 2048, 228))

    @property
    def target_config(self) -> str:
        """The card as XLA's compiler takes it: a `GpuTargetConfigProto` in text form."""
        (units, threads, shared_kib), (major, minor) = self._multiprocessor, str(self.compute_capability).split(".")
        return f"""
            gpu_device_info {{
              cuda_compute_capability {{ major: {major} minor: {minor} }}
              core_count: {self.multiprocessors} fpus_per_core: {units} clock_rate_ghz: {self.clock_ghz}
              device_memory_size: {self.memory_bytes} memory_bandwidth: {int(self.bandwidth)}
              l2_cache_size: {self.l2_bytes} shared_memory_per_core: {shared_kib * 1024}
              shared_memory_per_block: 49152 shared_memory_per_block_optin: {(shared_kib - 1) * 1024}
              threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {threads}
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}
            platform_name: "CUDA" device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 22 }} runtime_version {{ major: 13 }}
        """


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", 8.0, 85_100_068_864, 2.039e12, 300e9, 312e12, 108, 1.41, 40 * 2**20),
    "b200": Card("NVIDIA B200", 10.0, 191_502_876_672, 7.672e12, 900e9, 2250e12, 148, 1.965, 132_644_864),
    "h100": Card("NVIDIA H100 80GB HBM3", 9.0, 85_049_802_752, 3.352e12, 450e9, 989e12, 132, 1.98, 50 * 2**20),
    "h200": Card("NVIDIA H200", 9.0, 151_397_597_184, 4.8e12, 450e9, 989e12, 132, 1.98, 50 * 2**20),
    "l4": Card("NVIDIA L4", 8.9, 23_612_293_120, 0.3e12, 32e9, 121e12, 58, 2.04, 48 * 2**20),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", 8.9, 25_250_627_584, 1.008e12, 32e9, 165e12, 128, 2.52, 72 * 2**20),
}


def parse_cards(spelling: str) -> tuple[Card, int]:
    """Return the card and the count that a spelling such as "h100x8" or "l4" names."""
    text = re.sub(r"\s+", "", str(spelling).lower()).replace("×", "x")
    if not (found := re.fullmatch(rf"({'|'.join(CARDS)})(?:x([0-9]{{1,9}}))?", text)):
        raise InputError(
            f"unknown card {spelling!r:.80}. The known cards are {', '.join(CARDS)}. For several, add their count, "
            "as in h100x8."
        )
    count = int(found[2] or 1)
    if not 1 <= count <= MOST_CARDS:
        raise InputError(f"a run uses the cards of one machine, so give a count from 1 to {MOST_CARDS}, not {count}")
    return CARDS[found[1]], count


def spelling_of(card: Card | None, count: int) -> str:
    """Return the spelling that `parse_cards` reads as these cards."""
    return next(name for name, known in CARDS.items() if known == card) + f"x{count}" * (count > 1)


PLUGIN = "jax_plugins.xla_cuda13"
"""The module that registers XLA's GPU compiler with JAX."""
_DRIVER_FILES = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/nvidia0", "/dev/dxg")


class DeferredPlugin(types.ModuleType):
    """Takes the place of the CUDA plugin until a program is compiled for a card."""

    def initialize(self) -> None:
        """Register nothing. JAX calls this as it starts."""


def defer_cuda_plugin() -> None:
    """Keep JAX from loading its CUDA plugin on a machine that has no NVIDIA driver.

    JAX would load 400 MB of compiler at every start, and print a traceback since it finds no card. `Target.of` loads
    the plugin when it is needed.
    """
    if not any(Path(file).exists() for file in _DRIVER_FILES):
        sys.modules.setdefault(PLUGIN, DeferredPlugin(PLUGIN))

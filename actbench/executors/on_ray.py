"""The Ray engine. Ray tasks end when their driver does, so a restarted driver finds none still running."""

import contextlib
import logging
import os
import signal
import site
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants

from actbench.config.cluster import ClusterSettings, accelerators
from actbench.environ import variables
from actbench.errors import InputError, brief
from actbench.executors.worker import ClusterTask, Ending, Engine, perform
from actbench.study.progress import Progress

_SECONDS_TO_SAVE = 60
_NOT_ASKED = (
    "A Ray node has an accelerator, but the tasks ask for none, so they use the CPU. "
    "Set cluster.gpus, or TPU in cluster.resources."
)
_TPU_LAYOUTS: dict[float, str] = {4: "2,2,1", 8: "2,4,1"}
"""How a host's chips are arranged, by their number."""
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_real_home: str | None = None
"""The user's HOME while a private Ray runs. Tasks restore it, because that starts its workers with a temporary one."""


class RayEngine(Engine):
    name = "Ray"
    shares_cores = True

    def __init__(self, settings: ClusterSettings, progress: Progress) -> None:
        self._settings = settings
        self._progress = progress
        self._exits = contextlib.ExitStack()
        self._remote: Any = None

    def connect(self) -> None:
        if self._remote is not None:
            return
        settings = self._settings
        if not ray.is_initialized():
            address = settings.address or os.environ.get("RAY_ADDRESS") or "local"
            self._exits.enter_context(_private_ray() if address == "local" else _joined(address))
        memory: Any = int(settings.memory_gb * 2**30) if settings.memory_gb else None
        self._check_fit({"CPU": settings.cpus, "GPU": settings.gpus, "memory": memory or 0}, _real_home is not None)
        try:
            self._remote = ray.remote(
                num_cpus=settings.cpus,
                num_gpus=settings.gpus,
                memory=memory,
                resources=settings.resources,
                # The driver does the retrying, because Ray would retry a task that ran out of memory for ever.
                max_retries=0,
                # Use a new process per task: JAX keeps its first accelerator, but Ray may give the next task another.
                max_calls=1 if accelerators(settings, "ray") else 0,
            )(_perform)
        except ValueError as error:
            raise InputError(f"cluster.resources: Ray refuses them. {error}") from None

    def close(self) -> None:
        self._exits.close()

    def run(
        self, tasks: deque[ClusterTask], tick: Callable[[], None]
    ) -> Generator[tuple[ClusterTask, Ending], None, None]:
        running: dict[Any, ClusterTask] = {}
        try:
            while tasks or running:
                while tasks and len(running) < self._settings.workers:
                    task = tasks.popleft()
                    running[self._remote.remote(task, _real_home, self._settings.resources.get("TPU", 0))] = task
                with self.turns.waiting(), _interruptible():
                    ended, _ = ray.wait(list(running), timeout=1)
                    endings = [(running.pop(reference), _ending(reference)) for reference in ended]
                tick()
                yield from endings
        finally:
            # Cancelling raises KeyboardInterrupt in a task, which makes its runs save a checkpoint.
            for reference in running:
                ray.cancel(reference)
            if running:
                ray.wait(list(running), num_returns=len(running), timeout=_SECONDS_TO_SAVE)

    def _check_fit(self, standard: dict[str, float], is_private: bool) -> None:
        """Check that some node has the resources for a task, which Ray would otherwise leave waiting for ever.

        On a private Ray that is an error. On a cluster it is a warning, since a larger node may join.
        """
        needs = {name: amount for name, amount in (standard | self._settings.resources).items() if amount}
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not any(all(node.get(name, 0) >= amount for name, amount in needs.items()) for node in nodes):
            wanted = ", ".join(f"{name}={amount:g}" for name, amount in needs.items())
            if is_private:
                raise InputError(f"cluster: a task asks for {wanted}, which is more than this machine has")
            self._progress.warn(f"No node of the Ray cluster has {wanted}. Tasks wait until one joins.")


def _perform(task: ClusterTask, home: str | None, tpus: float) -> Ending:
    # Ray cancels a task through the SIGINT handler, but workers of a Ray started in the background ignore SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if home:
        os.environ["HOME"] = home
    with variables(_one_tpu_host(tpus)):
        return perform(task) if task.needs_accelerator else _perform_on_cpu(task)


def _one_tpu_host(tpus: float) -> dict[str, str | None]:
    """Return the environment in which libtpu takes a task's chips for a whole slice, and waits for no other host.

    Ray arranges that for one or two chips. For more it leaves libtpu the layout of the slice, in which all hosts must
    start together. libtpu reads each bound under two names, and a cloud may have set either.
    """
    chips = tpus / int(os.environ.get("RAY_TPU_RESOURCE_PER_CHIP", "1"))
    if chips not in _TPU_LAYOUTS:
        return {}
    return {
        **dict.fromkeys(("TPU_CHIPS_PER_HOST_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"), _TPU_LAYOUTS[chips]),
        **dict.fromkeys(("TPU_HOST_BOUNDS", "TPU_PROCESS_BOUNDS"), "1,1,1"),
        **dict.fromkeys(("TPU_WORKER_ID", "CLOUD_TPU_TASK_ID"), "0"),
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_PROCESS_ADDRESSES": None,
    }


def _perform_on_cpu(task: ClusterTask) -> Ending:
    """Ray shows all of a node's accelerators to a task that asks for none, and JAX would open every one."""
    with variables({"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}):
        import jax

        jax.config.update("jax_platforms", "cpu")  # JAX reads the variable on import, which may have been earlier.
        from actbench.target import Target, unused_accelerator

        ending = perform(task)
        usual = unused_accelerator(Target.local()) if ending.warnings else None
    return ending.model_copy(update={"warnings": tuple(_NOT_ASKED if w == usual else w for w in ending.warnings)})


def _ending(reference: Any) -> Ending:
    try:
        return ray.get(reference)
    except ray.exceptions.WorkerCrashedError:
        return Ending(cause="its Ray worker died")
    except ray.exceptions.RayTaskError as error:
        return Ending(cause=f"its Ray worker raised {brief(error.cause)}")
    except ray.exceptions.RayError as error:
        return Ending(cause=f"Ray lost it with {brief(error)}")


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Re-raise an interrupt from a signal handler, which Ray's native code wraps in a SystemError while it waits."""
    try:
        yield
    except SystemError as error:
        if error.__cause__ is None or isinstance(error.__cause__, Exception):
            raise
        raise error.__cause__ from None


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        try:
            _init(address=address)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(f"cluster.address: cannot join Ray at {address} ({brief(error)})") from None
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _private_ray() -> Iterator[None]:
    """Start a Ray instance on this machine that contacts no other host.

    Even with usage statistics off, Ray queries cloud metadata addresses to learn where it runs, unless a file in HOME
    names the provider. So it starts with a temporary HOME that holds such a file.
    """
    global _real_home
    _real_home = str(Path.home())
    # Ray has already read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER on import, so set the constant that it derived too.
    could_cluster, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    with tempfile.TemporaryDirectory(prefix="actbench-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        switches = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        try:
            with variables({"HOME": home, "PYTHONUSERBASE": site.getuserbase(), **switches}):
                _init(address="local", _node_ip_address="127.0.0.1", include_dashboard=False)
            yield
        finally:
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER, _real_home = could_cluster, None


def _init(**options: Any) -> None:
    """Call `ray.init`, and then restore the SIGTERM handler that it replaces."""
    # Ray caches its authentication token, but each private Ray needs a new one. Older versions have no tokens.
    if tokens := getattr(ray._raylet, "AuthenticationTokenLoader", None):
        tokens.instance().reset_cache()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with _interruptible(), warnings.catch_warnings():
            # JAX warns about every fork, but Ray forks only to start other programs, which is safe.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
            ray.init(**_QUIET, **options)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

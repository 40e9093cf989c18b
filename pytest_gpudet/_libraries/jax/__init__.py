"""JAX's arrays and devices. Its keys are explicit, so there is nothing to seed."""

import os
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import is_dataclass
from typing import Any

from pytest_gpudet._libraries.adapter import Library, Parts, Raw
from pytest_gpudet._libraries.cuda.graphs import require_no_capture
from pytest_gpudet._libraries.numpy import unpack_array
from pytest_gpudet._libraries.ops import OpTask
from pytest_gpudet._patching.attributes import Undo, replace


class Jax(Library):
    needs = ("Array", "live_arrays")
    preallocates = True
    records_graph = True
    _on_read: Callable[[Any], None] | None = None  # while a run's graph is being recorded

    def unpack(self, value: Any) -> Raw | Parts | None:
        import numpy as np

        jax = self.module
        if not isinstance(value, jax.Array):
            return self._unpack_tree(value)
        if isinstance(value, jax.core.Tracer):
            return None
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return Parts([(".key_data", jax.random.key_data(value))])
        if from_gpu := any(device.platform != "cpu" for device in value.devices()):
            require_no_capture()
        if self._on_read is not None:
            self._on_read(value)
        return unpack_array(np.asarray(value), borrowed=True, from_gpu=from_gpu)

    def _unpack_tree(self, value: Any) -> Parts | None:
        """Open a pytree that is no ordinary container, such as a module of Flax."""
        trees = self.module.tree_util
        is_container = isinstance(value, list | tuple | Mapping) or is_dataclass(value)
        if is_container or trees.all_leaves([value]):
            return None
        children = trees.tree_leaves_with_path(value, is_leaf=lambda each: each is not value)
        return Parts([(trees.keystr(path), x) for path, x in children] or [("", ())])

    def watch_ops(self, task: OpTask) -> Undo | None:
        if task.nodes is None or task.nodes.plan.measure:  # diagnosis follows JAX by line
            return None
        from pytest_gpudet._libraries.jax.watching import Watcher

        watcher = Watcher(task.nodes, task.is_paused)
        with ExitStack() as stack:
            watcher.start(stack)
            stack.callback(replace(self, "_on_read", watcher.take))
            return stack.pop_all().close

    def kernel_name(self, value: Any) -> str | None:
        if type(value).__name__ != "PjitFunction" or str(value.__module__).startswith("jax."):
            return None  # much of jax.numpy is compiled too, and is known by its own name
        return f"jax.jit({getattr(value, '__name__', '...')})"

    def use_gpu(self, index: int) -> Undo | None:
        jax = self.module
        chosen = jax.config.jax_default_device
        if chosen is None and index == 0:
            return None
        if not _started():  # on our account, so it must not take memory that the test needs
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        devices = jax.local_devices()
        platform = devices[0].platform
        keeps_off_gpus = getattr(chosen, "platform", chosen) == "cpu" != platform
        if keeps_off_gpus or (platform == "cpu" and index >= len(devices)):
            return None
        stack = ExitStack()
        stack.enter_context(jax.default_device(devices[index]))
        return stack.close

    def synchronize(self, gpus: Collection[int]) -> None:
        """JAX cannot wait for a device, only for results. Their errors are for their readers."""
        if not _started():
            return
        with suppress(RuntimeError):
            self.module.effects_barrier()
        for array in self.module.live_arrays():
            with suppress(RuntimeError):
                array.block_until_ready()

    def settings(self) -> dict[str, str]:
        names = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
        return {name: str(getattr(self.module.config, name, None)) for name in names}


def _started() -> bool:
    """Whether JAX has started its backends. Every public way of asking would start them."""
    return bool(sys.modules["jax._src.xla_bridge"].backends_are_initialized())

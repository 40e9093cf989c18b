"""Optax's steps, seen as calls of `apply_updates`, in compiled code too."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from types import FrameType
from typing import Any

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._libraries.training import OptimizerStep, Parameters
from pytest_gpudet._patching.attributes import Undo, replace, together
from pytest_gpudet._patching.callers import own_stack
from pytest_gpudet._patching.functions import patch


class Optax(Library):
    needs = ("apply_updates",)
    _after: Callable[[OptimizerStep], object] | None = None

    def watch_steps(self, after: Callable[[OptimizerStep], object], named: bool) -> Undo:
        from pytest_gpudet._patching.code_swap import observe

        listening = replace(self, "_after", after)
        exports = patch(sys.modules.get("jax.export"), "export", self._export)
        return together(listening, exports, observe(self.module.apply_updates, self._on_call))

    def _export(self, frame: FrameType, real: Any, *args: Any, **kwargs: Any) -> Any:
        """Trace without our callback under `jax.export`, which cannot serialize one."""
        jax, export = sys.modules["jax"], real(*args, **kwargs)

        def without_callbacks(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                jax.clear_caches()  # JAX would reuse a trace that was made for training,
                stack.callback(jax.clear_caches)  # and later reuse this one to train
                stack.callback(replace(self, "_after", None))
                return export(*args, **kwargs)

        return without_callbacks

    def _on_call(self, frame: FrameType) -> None:
        if self._after is None:
            return
        jax, given = sys.modules["jax"], frame.f_locals
        with problems.contained("see a step of Optax"):
            found = jax.tree_util.tree_flatten_with_path(given["params"])[0]
            parameters = Parameters("", _names([path for path, _ in found]))
            where = "".join(own_stack(frame)[-1:])
            step = OptimizerStep(parameters, (), where, jax.default_backend() != "cpu")
            digests = self._digests(given["params"], given["updates"])
            if not isinstance(digests, jax.core.Tracer):
                self._tell(step, digests)
                return
            # Under `pmap` or `shard_map` every device calls back, and the first one counts.
            axes = jax.sharding.get_abstract_mesh().manual_axes
            shard = sum(map(jax.lax.axis_index, axes))
            tell = partial(self._tell, step._replace(is_deferred=True))
            callback = partial(jax.debug.callback, tell, ordered=jax.device_count() == 1)
            _step_primitive().bind(digests, shard, callback=callback)

    def _tell(self, step: OptimizerStep, digests: Any, shard: Any = 0) -> None:
        """Compiled code keeps this callback, and may outlive the run that compiled it."""
        if self._after is not None and not shard:
            self._after(step._replace(digests=digests.tolist()))

    @cached_property
    def _digests(self) -> Callable[[Any, Any], Any]:
        compiled: Callable[[Any, Any], Any] = sys.modules["jax"].jit(_digests_after_update)
        return compiled


@cache
def _step_primitive() -> Any:
    """Return a primitive that runs `callback(digests, shard)` once for each step.

    JAX's own callback runs for each member of a `vmap`, and again when `checkpoint` recomputes.
    """
    import jax
    from jax.extend.core import Primitive
    from jax.interpreters import batching, mlir, partial_eval

    primitive: Any = Primitive("gpudet_step")
    primitive.multiple_results = True

    def run(*operands: Any, callback: Any) -> list[Any]:
        callback(*operands)
        return []

    def effects(*operands: Any, callback: Any) -> Any:
        return [], jax.make_jaxpr(callback)(0, 0).effects

    def batched(operands: Any, axes: Any, *, callback: Any) -> Any:
        by_parameter = jax.numpy.moveaxis(operands[0], axes[0], 1)
        return primitive.bind(jax.vmap(_digest)(by_parameter), operands[1], callback=callback), []

    def only_forward(saveable: Any, unknown: Any, instantiated: Any, equation: Any) -> Any:
        return equation, None, [], [], []

    primitive.def_impl(run)
    primitive.def_effectful_abstract_eval(effects)
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    batching.primitive_batchers[primitive] = batched
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = only_forward
    return primitive


def _digests_after_update(parameters: Any, updates: Any) -> Any:
    import jax

    def digest(parameter: Any, update: Any) -> Any:
        if parameter is None:
            return None
        return _digest(jax.lax.stop_gradient((parameter + update).astype(parameter.dtype)))

    digests = jax.tree.map(digest, parameters, updates, is_leaf=lambda each: each is None)
    return jax.numpy.array(jax.tree.leaves(digests), "uint32")


def _digest(array: Any) -> Any:
    """Hash each word with its position, and sum the integers, which is order-independent."""
    import jax
    from jax import numpy as jnp

    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag])
    words = jax.lax.bitcast_convert_type(array, f"uint{8 * min(array.itemsize, 4)}")
    positions = jnp.arange(words.size, dtype="uint32").reshape(words.shape)
    mixed = (positions * jnp.uint32(0x9E3779B1) + words.astype("uint32")) * jnp.uint32(0x85EBCA6B)
    mixed = (mixed ^ mixed >> 15) * jnp.uint32(0xC2B2AE35)
    return (mixed ^ mixed >> 13).sum(dtype="uint32")


def _names(paths: list[Any]) -> tuple[str, ...]:
    """Join each path with dots, dropping a first key that all share, such as Flax's "params"."""
    keys = [[str(key).strip(".[]'") for key in path] for path in paths]
    while keys and all(len(each) > 2 and each[0] == keys[0][0] for each in keys):
        keys = [each[1:] for each in keys]
    return tuple(".".join(each) or "parameters" for each in keys)

"""Run one primitive in float64, with any jaxprs that it holds. Casts of floats then do nothing."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src import core

from pytest_gpudet._libraries.jax import constants
from pytest_gpudet._libraries.jax.arrays import holds_floats, is_array, widened

FOREIGN = frozenset({"pure_callback", "ffi_call", "pallas_call"})  # they run code that is not JAX's
_CLOSED: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)  # from JAX 0.12, every jaxpr is closed

# IEEE 754 fixes their bits, and NumPy computes them with no dispatch and no copy to a device.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
}

_widened_jaxprs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def bind(primitive: Any, parameters: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(parameters))
    return list(outputs) if primitive.multiple_results else [outputs]


def evaluate(
    jaxpr: Any,
    inputs: Sequence[Any],
    constant: Callable[[Any], Any],
    apply: Callable[[Any, list[Any]], list[Any]],
) -> list[Any]:
    """Interprets a jaxpr. `constant` gives each constant's value, and `apply` each equation's."""
    jaxpr, consts = (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())
    given = [*map(constant, consts), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    last_uses = {id(x): equation for equation in jaxpr.eqns for x in equation.invars}
    last_uses |= dict.fromkeys(map(id, jaxpr.outvars))

    def read(atoms: list[Any]) -> list[Any]:
        return [constant(x.val) if isinstance(x, core.Literal) else values[x] for x in atoms]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            outputs = apply(equation, read(equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))
        for atom in equation.invars:
            if last_uses[id(atom)] is equation and not isinstance(atom, core.Literal):
                values.pop(atom, None)
    return read(jaxpr.outvars)


def in_float64(
    primitive: Any, parameters: dict[str, Any], inputs: Sequence[Any], reals: Sequence[Any]
) -> list[Any]:
    """Raises if the primitive has no float64. Each input is put on the devices of its real one."""
    function = _ARITHMETIC.get(primitive.name)
    if function and all(holds_floats(x) and x.dtype.kind != "c" for x in inputs):
        with np.errstate(all="ignore"):
            return [function(*map(widen, inputs))]
    with jax.enable_x64(True):
        wide = [
            jax.device_put(widen(x), real.sharding)
            if is_array(real) and real.committed
            else widen(x)
            for x, real in zip(inputs, reals, strict=True)
        ]
        return _bind_wide(primitive, parameters, wide)


def widen(value: Any) -> Any:
    if not holds_floats(value) or isinstance(value, core.Tracer):
        return value
    if isinstance(value, np.ndarray | float) and not np.ndim(value):
        value = np.asarray(constants.original(value)[0])
    return np.asarray(value).astype(widened(value.dtype), copy=False).view(np.ndarray)


def _bind_wide(primitive: Any, parameters: dict[str, Any], inputs: list[Any]) -> list[Any]:
    if primitive.name == "reduce_precision":
        return inputs
    if primitive.name in FOREIGN:
        raise NotImplementedError(f"{primitive.name} cannot be run in float64")
    if primitive.name == "shard_map":
        return _on_shards(parameters, inputs)
    wide = {name: _wide_parameter(value) for name, value in parameters.items()}
    if "precision" in wide:  # it may name the dtypes in which to multiply
        wide["precision"] = None
    return bind(primitive, wide, inputs)


def _wide_parameter(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return widened(value)
    if isinstance(value, core.Jaxpr | _CLOSED):
        if value not in _widened_jaxprs:
            _widened_jaxprs[value] = _retraced(value)
        return _widened_jaxprs[value]
    if isinstance(value, tuple) and any(isinstance(x, _CLOSED) for x in value):
        return getattr(value, "_make", tuple)(map(_wide_parameter, value))
    return value


def _evaluate_wide(jaxpr: Any, *inputs: Any) -> tuple[Any, ...]:
    def apply(equation: Any, given: list[Any]) -> list[Any]:
        return _bind_wide(equation.primitive, equation.params, given)

    return tuple(evaluate(jaxpr, inputs, widen, apply))


def _on_shards(parameters: dict[str, Any], inputs: list[Any]) -> list[Any]:
    names = "mesh", "in_specs", "out_specs", "check_vma"
    function = jax.shard_map(
        partial(_evaluate_wide, parameters["jaxpr"]),
        axis_names=parameters["newly_manual_axes"],
        **{name: parameters[name] for name in names},
    )
    return list(jax.jit(function)(*inputs))


def _retraced(jaxpr: Any) -> Any:
    types = [jax.ShapeDtypeStruct(x.aval.shape, widened(x.aval.dtype)) for x in jaxpr.invars]
    traced = jax.make_jaxpr(partial(_evaluate_wide, jaxpr))(*types)
    return traced if isinstance(jaxpr, _CLOSED) else traced.jaxpr

"""Float64 equivalents of the ops that have no such kernel, or whose defaults follow the dtype.

Each is given the exact arguments by name, and the real call's arguments and result. It returns what
the op would, with None for an output that has no exact value of its own.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pytest_gpudet._libraries.torch.ops.calls import Call, tensors
from pytest_gpudet._libraries.torch.ops.graph.shadows import rounds, widened

FLOAT32_ARGUMENTS = frozenset({"state_steps", "grad_scale", "found_inf", "inv_scale", "lr"})
"""The fused optimizers' kernels read these as float32, whatever the dtype of the parameters."""
_TILE = 2**18  # elements of a matrix, which stay in the processor's cache once they are widened


class Real(NamedTuple):
    name: str  # of the op
    arguments: dict[str, Any]
    result: Any


def attention_steps(given: dict[str, Any], name: str) -> tuple[Any, Any, Any, Any]:
    """Returns attention's products, those scaled, those masked, and its weights."""
    products = given["query"] @ _for_each_head(given, "key").mT
    scores = scaled = products * _scale(given)
    if (bias := given.get("attn_bias", given.get("attn_mask"))) is not None:
        scores = scores + bias
    if given["is_causal"]:
        rows, columns = scores.shape[-2:]
        diagonal = columns - rows if "flash" in name else 0  # it aligns the last query and key
        allowed = torch.ones(rows, columns, dtype=torch.bool, device=scores.device).tril(diagonal)
        scores = scores.masked_fill(~allowed, -math.inf)
    return products, scaled, scores, scores.softmax(-1).nan_to_num(0)


def _for_each_head(given: dict[str, Any], name: str) -> Any:
    return given[name].repeat_interleave(given["query"].shape[-3] // given[name].shape[-3], -3)


def _scale(given: dict[str, Any]) -> Any:
    return given["query"].shape[-1] ** -0.5 if given["scale"] is None else given["scale"]


def _attention(given: dict[str, Any], real: Real) -> Any:
    scores, weights = attention_steps(given, real.name)[2:]
    sums, value = scores.logsumexp(-1), _for_each_head(given, "value")
    stored = real.result[1]  # a kernel may pad it, or leave it out
    if stored is not None and stored.numel():
        padded = stored.to(torch.float64, copy=True)
        padded.view(*sums.shape[:2], -1)[..., : sums.shape[-1]] = sums
        stored = padded
    return weights @ value, stored, *real.result[2:]


def _attention_backward(given: dict[str, Any], real: Real) -> Any:
    if given["dropout_p"]:
        raise NotImplementedError("the kernel draws its own mask")
    weights = attention_steps(given, real.name)[3]
    key, value = _for_each_head(given, "key"), _for_each_head(given, "value")
    gradient = given.get("grad_out", given.get("grad_out_"))
    of_weights = gradient @ value.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    heads = given["key"].shape[-3]
    found = (
        of_scores @ key * _scale(given),
        (of_scores.mT @ given["query"] * _scale(given)).unflatten(-3, (heads, -1)).sum(-3),
        (weights.mT @ gradient).unflatten(-3, (heads, -1)).sum(-3),
        of_scores,
    )
    pairs = zip(found, real.result, strict=False)
    return tuple(None if like is None else x.sum_to_size(like.shape) for x, like in pairs)


def _grouped_mm(given: dict[str, Any], real: Real) -> Any:
    """A 2-D operand is cut into groups at `offs`, and a 3-D one has a matrix for each group."""
    left, right = given["self"], given["mat2"]
    if given["offs"] is None:
        return left @ right
    ends = given["offs"].tolist()
    found = real.result.to(torch.float64, copy=True)  # what lies past the last group is unwritten
    for group, part in enumerate(map(slice, [0, *ends], ends)):
        if right.dim() == 3:
            found[part] = left[part] @ right[group]
        elif left.dim() == 3:
            found[:, part] = left[group] @ right[:, part]
        else:
            found[group] = left[:, part] @ right[part]
    return found


def _scaled_mm(given: dict[str, Any], real: Real) -> Any:
    """Takes a scale for each tensor or each row. Scales for blocks do not broadcast, and raise."""
    [left], [right] = tensors(given["scale_a"]), tensors(given["scale_b"])
    found = (given["self"] * left) @ (given["mat2"] * right)
    return found if given["bias"] is None else found + given["bias"]


def _product(given: dict[str, Any], real: Real) -> Any:
    """For the overloads with `out_dtype`, which take only half precision."""
    operands = [x for x in given.values() if isinstance(x, torch.Tensor)]
    product = operands[-2] @ operands[-1]
    return product if len(operands) == 2 else given["beta"] * operands[0] + given["alpha"] * product


def _softmax(given: dict[str, Any], real: Real) -> Any:
    function = torch.log_softmax if "log" in real.name else torch.softmax
    return function(given["self"], given["dim"])


def _rms_norm(given: dict[str, Any], real: Real) -> Any:
    computed_in = torch.promote_types(real.arguments["input"].dtype, torch.float32)
    eps = torch.finfo(computed_in).eps if given["eps"] is None else given["eps"]
    axes = tuple(range(-len(given["normalized_shape"]), 0))
    factor = (given["input"].square().mean(axes, keepdim=True) + eps).rsqrt()
    found = given["input"] * factor * (1 if given["weight"] is None else given["weight"])
    return found, factor.reshape(real.result[1].shape)


def _cutoff(real: Real) -> float:
    """Returns the relative size under which a singular value counts as zero by default."""
    matrix = real.arguments["self"]
    return float(torch.finfo(matrix.dtype).eps * max(matrix.shape[-2:]))


def _pseudoinverse(given: dict[str, Any], real: Real) -> Any:
    matrix, atol, rtol = given["self"], given["atol"], given["rtol"]
    if rtol is None:
        rtol = torch.full((), _cutoff(real), dtype=torch.float64, device=matrix.device)
        rtol = rtol if atol is None else rtol * (atol == 0)
    return torch.linalg.pinv(matrix, atol=atol, rtol=rtol, hermitian=given["hermitian"])


def _least_squares(given: dict[str, Any], real: Real) -> Any:
    cutoff = _cutoff(real) if given["rcond"] is None else given["rcond"]
    return tuple(torch.linalg.lstsq(given["self"], given["b"], cutoff, driver=given["driver"]))


def _dropout(given: dict[str, Any], real: Real) -> Any:
    mask, is_training = real.result[1], given["train"] is not False and given["p"] < 1
    return given["input"] * mask / (1 - given["p"] if is_training else 1), mask


def _binary_cross_entropy(given: dict[str, Any], real: Real) -> Any:
    """An exact probability may be just over 1. On a GPU, the kernel would fail an assertion."""
    predicted, target = (given[name].clamp(0, 1) for name in ("self", "target"))
    return torch.ops.aten.binary_cross_entropy(
        predicted, target, given["weight"], given["reduction"]
    )


def _batch_norm_backward(given: dict[str, Any], real: Real) -> Any:
    """Autograd calls cuDNN's kernel only for a layer that is training."""
    names = "grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var"
    operands = map(given.get, names)
    return torch.ops.aten.native_batch_norm_backward(*operands, True, given["epsilon"], [True] * 3)


def _rnn(given: dict[str, Any], real: Real) -> Any:
    """cuDNN packs the weights anew for float64."""
    if given["dropout"] and given["train"]:
        raise NotImplementedError("the kernel would draw from the real run's state")
    forward = torch.ops.aten._cudnn_rnn.default
    arguments = {each.name: given[each.name] for each in forward._schema.arguments}
    return forward(**arguments | {"weight_buf": None})


def _rnn_backward(given: dict[str, Any], real: Real) -> Any:
    """The real workspace holds rounded values, so the forward pass is made again."""
    output, _, _, reserve, packed = _rnn(given, real)
    remade = {"output": output, "reserve": reserve, "weight_buf": packed}
    return torch.ops.aten._cudnn_rnn_backward(**given | remade)


def _unscale(given: dict[str, Any], real: Real) -> None:
    """Whether the real gradients overflowed decides the step, and so stays as it is."""
    for gradient in given["self"]:
        gradient.mul_(given["inv_scale"].double())


def _update_scale(given: dict[str, Any], real: Real) -> Any:
    """The loss scale follows the real run's overflows, and is never rounded."""
    return given["self"].copy_(real.result)


def signed_alike(name: str, exact: Any, real: Any) -> Any:
    """Gives eigenvectors and singular vectors the real op's signs, which LAPACK may choose."""
    if (position := _VECTORS.get(name)) is None or not exact[position].numel():
        return exact
    vectors = exact[position]
    signs = (vectors.conj() * real[position]).sum(-2, keepdim=True).sgn()
    vectors *= (signs := signs + (signs == 0))
    if name == "aten._linalg_svd":
        count = exact[1].shape[-1]
        exact[2][..., :count, :] *= signs[..., :count].mH
    return exact


def large_factor(call: Call) -> Any:
    """Returns a product's second matrix, if that is better left to `product_in_tiles` to widen."""
    if call.kind.name not in ("aten.mm", "aten.addmm") or call.kind.writes:
        return None
    right = call.args[-1]
    is_large = isinstance(right, torch.Tensor) and right.numel() > _TILE
    return right if is_large and right.is_cpu and rounds(right.dtype) else None


def product_in_tiles(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Widens a few columns at a time. A whole copy of a weight takes longer than its product."""
    *added, left, right = args
    if not rounds(right.dtype):  # it is an exact value already
        return function(*args, **kwargs)
    dtype, shape = widened(right.dtype), (len(left), right.shape[1])
    left, columns = left.to(dtype), max(_TILE // len(right), len(left), 1)
    addends = (each.to(dtype).expand(shape).split(columns, 1) for each in added)
    tiles = zip(*addends, right.split(columns, 1), strict=True)
    return torch.cat([function(*rest, left, x.to(dtype), **kwargs) for *rest, x in tiles], 1)


_VECTORS = {"aten._linalg_svd": 0, "aten._linalg_eigh": 1, "aten.linalg_eig": 1}
_ATTENTIONS = [f"aten._scaled_dot_product_{x}_attention" for x in ("flash", "efficient", "cudnn")]
_TABLE: dict[str, Callable[[dict[str, Any], Real], Any]] = {
    **dict.fromkeys(_ATTENTIONS, _attention),
    **dict.fromkeys((f"{each}_backward" for each in _ATTENTIONS), _attention_backward),
    "aten._grouped_mm": _grouped_mm,
    "aten._scaled_mm": _scaled_mm,
    "aten._scaled_mm_v2": _scaled_mm,
    "aten._softmax": _softmax,
    "aten._log_softmax": _softmax,
    "aten._fused_rms_norm": _rms_norm,
    "aten.linalg_pinv": _pseudoinverse,
    "aten.linalg_lstsq": _least_squares,
    "aten.native_dropout": _dropout,
    "aten.binary_cross_entropy": _binary_cross_entropy,
    "aten.cudnn_batch_norm_backward": _batch_norm_backward,
    "aten._cudnn_rnn": _rnn,
    "aten._cudnn_rnn_backward": _rnn_backward,
    "aten._amp_foreach_non_finite_check_and_unscale_": _unscale,
    "aten._amp_update_scale_": _update_scale,
}
_PRODUCTS = frozenset({"aten.mm", "aten.bmm", "aten.addmm", "aten.baddbmm"})
REUSES_DRAWS = frozenset({"aten.native_dropout"})  # its equivalent takes the real mask
STEPS = frozenset(f"aten.{x}{y}" for x in ("round", "floor", "ceil", "trunc") for y in ("", "_"))
"""These choose among whole numbers, as the ops do that give only integers or booleans."""
LOOKUPS = frozenset({"aten.embedding", "aten.index_select"})
"""These only copy rows, so a table that has no exact value of its own need not be widened."""


def equivalent(
    name: str, arguments: dict[str, Any]
) -> Callable[[dict[str, Any], Real], Any] | None:
    return _product if name in _PRODUCTS and "out_dtype" in arguments else _TABLE.get(name)


def is_special(name: str, arguments: dict[str, Any]) -> bool:
    """Whether an op's exact value takes more than running it on arguments in float64."""
    is_listed = name in (*_VECTORS, *LOOKUPS, *STEPS) or not FLOAT32_ARGUMENTS.isdisjoint(arguments)
    return is_listed or equivalent(name, arguments) is not None

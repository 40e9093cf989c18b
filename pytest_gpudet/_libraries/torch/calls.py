"""One call of an op or a Triton kernel: what it reads, what it writes, and how to make it again."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pytest_gpudet._patching.callers import Place

_TENSOR, _NUMBERS, _NESTS = torch._C.TensorBase, (int, float, complex), (list, tuple)
_NOWHERE = Place(None)
_ITSELF = ((0, "self"),)
# Ops that compute nothing, or that must not run twice.
_IDLE = re.compile(
    r"aten\.(.*empty.*|resize_.*|set_|record_stream|_local_scalar_dense|is_.*|sym_.*|_?pin_memory"
    r"|_unsafe_view|lift_fresh|_assert.*|_print)$|(_?c10d|profiler|prim\.|inductor|streams\.).*"
)
_RESHAPES = r"aten\.((_unsafe_)?view|t|transpose|permute|(un)?squeeze|detach|alias|_reshape_alias)"
_OVERWRITES = r"aten\.(bernoulli|normal|uniform|random|exponential|fill|zero)_"
# Outputs that are scratch memory, which an op may leave unwritten: a seed, a workspace, a reserve.
_SCRATCH = re.compile(r"philox|rng_state|unused|debug_attn_mask")
_SCRATCH_BY_NUMBER = {
    "aten.mkldnn_rnn_layer": {3},
    "aten._cudnn_rnn": {3},
    "aten.miopen_rnn": {3},
    "aten._cudnn_init_dropout_state": {0},
    "aten.cudnn_batch_norm": {3},
    "aten._batch_norm_with_update": {3},
    "aten._embedding_bag": {1, 2, 3},
    "aten._embedding_bag_forward_only": {1, 2, 3},
    "aten._ctc_loss": {1},
    "aten.log_sigmoid_forward": {1},
}
# The names under which a backward op takes those back.
_SCRATCH_ARGUMENT = re.compile(
    r"philox_.*|(rng|dropout)_state|unused|reserve(d?Space)?|workspace|buffer|log_alpha"
    r"|offset2bag|bag_size|maximum_indices"
)


class Kind(NamedTuple):
    """What is the same for every call of one op."""

    name: str
    idle: bool = False
    reshapes: bool = False  # it computes nothing, and nor does its backward
    is_empty: bool = False  # it returns new memory, unwritten
    overwrites: bool = False  # all of its first argument, without reading it
    elementwise: bool = False
    draws: bool = False
    writes: tuple[tuple[int, str], ...] | None = None  # the arguments that it changes; None: any
    scratch: frozenset[int] = frozenset()
    scratch_arguments: tuple[tuple[int, str], ...] = ()  # that its forward op returned as scratch
    parameters: tuple[tuple[str, Any], ...] = ()  # the name and the default of each argument

    @property
    def is_aten(self) -> bool:
        """Whether it is one of PyTorch's own ops. Any other may run any code."""
        return self.name.startswith("aten.")


def kind_of(op: Any) -> Kind:
    if (schema := getattr(op, "_schema", None)) is None:  # a higher-order op, such as `cond`
        return Kind(str(op), idle=True)
    name = schema.name.replace("::", ".")
    named = {n for n, each in enumerate(schema.returns) if _SCRATCH.search(each.name)}
    written = (
        (number, each.name)
        for number, each in enumerate(schema.arguments)
        if each.alias_info and each.alias_info.is_write
    )
    taken_back = (
        (number, each.name)
        for number, each in enumerate(schema.arguments)
        if re.search("backward|bwd", name) and _SCRATCH_ARGUMENT.fullmatch(each.name)
    )
    return Kind(
        name,
        idle=op.is_view or torch.Tag.inplace_view in op.tags or bool(_IDLE.match(name)),
        reshapes=bool(re.fullmatch(_RESHAPES, name)),
        is_empty=bool(re.match(r"aten\.(new_)?empty", name)),
        overwrites=bool(re.fullmatch(_OVERWRITES, name)),
        elementwise=torch.Tag.pointwise in op.tags and name.startswith("aten."),
        draws=torch.Tag.nondeterministic_seeded in op.tags,
        writes=tuple(written),
        scratch=frozenset(named | _SCRATCH_BY_NUMBER.get(name, set())),
        scratch_arguments=tuple(taken_back),
        parameters=tuple((each.name, each.default_value) for each in schema.arguments),
    )


class Call:
    __slots__ = ("args", "function", "generators", "kind", "kwargs", "numbers", "place", "tensors")

    def __init__(self, kind: Kind, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.kind, self.function, self.args, self.kwargs = kind, function, args, kwargs
        self.place = _NOWHERE
        # Among its arguments, at any depth:
        self.tensors: list[Any] = []
        self.numbers: list[complex] = []
        self.generators: list[Any] = []
        self._sort((*args, *kwargs.values()) if kwargs else args)

    def _sort(self, nest: Any) -> None:
        for each in nest:
            if isinstance(each, _TENSOR):
                self.tensors.append(each)
            elif isinstance(each, _NUMBERS):
                self.numbers.append(each)
            elif isinstance(each, _NESTS):
                self._sort(each)
            elif type(each) is torch.Generator:
                self.generators.append(each)
            elif self.kind.writes is None and (tensor := described_tensor(each)) is not None:
                self.tensors.append(tensor)

    def _given(self, arguments: tuple[tuple[int, str], ...]) -> list[Any]:
        args = self.args
        return [args[n] if n < len(args) else self.kwargs.get(name) for n, name in arguments]

    def inputs(self) -> list[Any]:
        """Its tensors, but for scratch memory."""
        scratch = set(map(id, self._given(self.kind.scratch_arguments)))
        return [each for each in self.tensors if id(each) not in scratch]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def outputs(self, result: Any) -> list[Any]:
        """What it has written and returned, but for scratch memory."""
        writes, scratch, given = self.kind.writes, self.kind.scratch, len(self.args)
        is_all = writes == () or (writes == _ITSELF and given and result is self.args[0])
        if is_all and not scratch and isinstance(result, _TENSOR):  # as for most ops
            return [result]
        if scratch:
            parts = result if isinstance(result, tuple) else (result,)
            result = [each for n, each in enumerate(parts) if n not in scratch]
        found = tensors([self.tensors if writes is None else self._given(writes), result])
        return list({id(each): each for each in found}.values())

    @property
    def may_be_unfinished(self) -> bool:
        """Whether it is a copy that does not block, whose result the host may not read yet."""
        if self.kind.name == "aten.copy_":
            return self.args[2:] == (True,) or bool(self.kwargs.get("non_blocking"))
        return self.kind.name == "aten._to_copy" and bool(self.kwargs.get("non_blocking"))


def tensors(nest: Any) -> list[Any]:
    if isinstance(nest, _NESTS):
        return [tensor for each in nest for tensor in tensors(each)]
    return [nest] if isinstance(nest, _TENSOR) else []


def described_tensor(argument: Any) -> Any:
    """The tensor in a `TensorDescriptor`, or in what `triton.reinterpret` returns. Else None."""
    is_tritons = type(argument).__module__.startswith("triton.")
    base = getattr(argument, "base", None) if is_tritons else None
    return base if isinstance(base, _TENSOR) else None


def gpus_of(arguments: list[Any], kwargs: dict[str, Any]) -> list[int]:
    """The GPUs that an op with these tensors and keywords works on, whichever is current."""
    devices = [each.device for each in arguments if each.is_cuda]
    if getattr(target := kwargs.get("device"), "type", None) == "cuda":
        devices.append(target)
    return sorted({torch.cuda.current_device() if x.index is None else x.index for x in devices})

"""What is known of each op: from its schema, and from a table for what the schema does not say."""

import re
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(slots=True)  # whose fields are quicker to read than those of a named tuple
class Kind:
    """What is the same for every call of one op."""

    name: str
    idle: bool = False  # it computes nothing, or must not run twice
    is_view: bool = False
    reshapes: bool = False  # it computes nothing, and nor does its backward
    is_empty: bool = False  # it returns new memory, unwritten
    overwrites: bool = False  # all of its first argument, without reading it
    elementwise: bool = False
    draws: bool = False
    collides: bool = False  # its threads may meet at one element, though maybe seldom
    communicates: bool = False  # with other ranks, which would wait forever if it ran twice here
    # Under `inference_mode` it is not decomposed, and hides an unordered op.
    is_wrapper: bool = False
    uses_cudnn: bool = False
    uses_cublas: bool = False
    replacement: str | None = None  # in gpuops
    writes: tuple[tuple[int, str], ...] | None = None  # the arguments that it changes; None: any
    scratch: frozenset[int] = frozenset()  # the outputs that it may leave unwritten
    scratch_arguments: tuple[tuple[int, str], ...] = ()  # that its forward op returned as scratch
    parameters: tuple[tuple[str, Any], ...] = ()  # the name and the default of each argument
    is_aten: bool = field(init=False)  # one of PyTorch's own ops. Any other may run any code

    def __post_init__(self) -> None:
        self.is_aten = self.name.startswith("aten.")


# A pattern for whole names, and the fields of `Kind` that it sets. An op may be in several rows.
_TABLE: dict[str, dict[str, Any]] = {
    r"aten\.(.*empty.*|resize_.*|set_|record_stream|_local_scalar_dense|is_.*|sym_.*|_?pin_memory"
    r"|_unsafe_view|lift_fresh|_assert.*|_print)": {"idle": True},
    r"(_?c10d|profiler|prim\.|inductor|streams\.).*": {"idle": True},
    r"(_?c10d.*|symm_mem|_dtensor)\..*": {"communicates": True},
    r"aten\.((_unsafe_)?view|t|transpose|permute|(un)?squeeze)": {"reshapes": True},
    r"aten\.(detach|alias|_reshape_alias)": {"reshapes": True},
    r"aten\.(new_)?empty.*": {"is_empty": True},
    r"aten\.(bernoulli|normal|uniform|random|exponential|fill|zero)_": {"overwrites": True},
    r".*(index|scatter|put|embedding|bincount|histc|cumsum|sampler).*": {"collides": True},
    r"(?!aten\.).*": {"collides": True},
    r"aten\.(cross_entropy_loss|nll_loss(_nd|2d)|conv_transpose\dd)": {"is_wrapper": True},
    r".*(conv|cudnn).*": {"uses_cudnn": True},
    r"aten\.(_cudnn_rnn.*|.*mm)": {"uses_cublas": True},
    r"aten\.(index_add|scatter_add|put|bincount)_?": {
        "replacement": "gpuops.torch.index_add(x, index, values), given a 1-D index of rows,"
    },
    r"aten\.cumsum_?": {"replacement": "gpuops.torch.cumsum"},
    r"aten\._cudnn_rnn": {"replacement": "gpuops.torch's RNN, LSTM or GRU"},
    r"aten\.(mkldnn_rnn_layer|_cudnn_rnn|miopen_rnn)": {"scratch": {3}},
    r"aten\.(cudnn_batch_norm|_batch_norm_with_update)": {"scratch": {3}},
    r"aten\._cudnn_init_dropout_state": {"scratch": {0}},
    r"aten\._embedding_bag(_forward_only)?": {"scratch": {1, 2, 3}},
    r"aten\.(_ctc_loss|log_sigmoid_forward)": {"scratch": {1}},
}
# The names of outputs that are scratch memory, and those under which a backward op takes them back.
_SCRATCH = re.compile(r"philox|rng_state|unused|debug_attn_mask")
_SCRATCH_ARGUMENT = re.compile(
    r"philox_.*|(rng|dropout)_state|unused|reserve(d?Space)?|workspace|buffer|log_alpha"
    r"|offset2bag|bag_size|maximum_indices"
)


def named(name: str) -> Kind:
    """Return what the table says of the op of that name, such as "aten.index_add"."""
    rows = (row for pattern, row in _TABLE.items() if re.fullmatch(pattern, name))
    return Kind(name, **{key: value for row in rows for key, value in row.items()})


def kind_of(op: Any) -> Kind:
    """Return what the table and the op's schema say of it."""
    import torch  # here, since `named` is also used in processes that do not load PyTorch

    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if (schema := getattr(op, "_schema", None)) is None:  # a higher-order op, such as `cond`
        return Kind(str(op), idle=True)
    kind, arguments = named(schema.name.replace("::", ".")), list(enumerate(schema.arguments))
    scratch = {n for n, each in enumerate(schema.returns) if _SCRATCH.search(each.name)}
    is_backward = re.search("backward|bwd", kind.name)
    return replace(
        kind,
        idle=kind.idle or op.is_view or torch.Tag.inplace_view in op.tags,
        is_view=op.is_view,
        is_wrapper=kind.is_wrapper and op.has_kernel_for_dispatch_key(composite),
        elementwise=torch.Tag.pointwise in op.tags and kind.is_aten,
        draws=torch.Tag.nondeterministic_seeded in op.tags,
        writes=tuple((n, x.name) for n, x in arguments if x.alias_info and x.alias_info.is_write),
        scratch=frozenset(scratch.union(kind.scratch)),
        scratch_arguments=tuple(
            (n, x.name) for n, x in arguments if is_backward and _SCRATCH_ARGUMENT.fullmatch(x.name)
        ),
        parameters=tuple((each.name, each.default_value) for each in schema.arguments),
    )

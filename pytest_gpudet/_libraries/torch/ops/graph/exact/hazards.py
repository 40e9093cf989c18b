"""Keep integers that we have changed from ending the process's use of its GPU.

An exact value, or one that an experiment gives, may be an index that is out of range. The CPU then
raises an exception. A GPU fails an assertion, and so does every later call in the process.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from pytest_gpudet._libraries.torch.ops.calls import Call
from pytest_gpudet._libraries.torch.ops.graph.memories import Memories
from pytest_gpudet._libraries.torch.ops.graph.shadows import is_float, widened


def integers_on_gpu(call: Call) -> list[Any]:
    """Return the tensors that a GPU's op may use as indices, masks or lengths."""
    if call.kind.elementwise or call.kind.draws:
        return []
    return [each for each in call.tensors if not each.is_cpu and not is_float(each.dtype)]


def error_on_host(call: Call, memories: Memories) -> Exception | None:
    """Return what one of PyTorch's own ops raises on the CPU, given copies of its exact inputs."""

    def on_host(tensor: Any) -> Any:
        exact = memories.exact(tensor)
        return (tensor if exact is None else exact).to("cpu", widened(tensor.dtype), copy=True)

    args, kwargs = tree_map_only(torch.Tensor, on_host, (tuple(call.args), call.kwargs))
    args, kwargs = tree_map_only(torch.dtype, widened, (args, kwargs))
    try:
        call.function(*args, **kwargs)
    except NotImplementedError:  # the CPU has no such kernel
        return None
    except (IndexError, RuntimeError) as error:
        return error
    return None

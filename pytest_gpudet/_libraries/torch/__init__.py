"""PyTorch's tensors, devices, generators and assertions."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

from pytest_gpudet._libraries.adapter import Library, Parts, Raw, Source, Undo

_SWITCHES = (
    "backends.cuda.matmul.allow_tf32",
    "backends.cudnn.allow_tf32",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.mkldnn.enabled",
    "are_deterministic_algorithms_enabled",
    "get_default_dtype",
    "get_float32_matmul_precision",
    "get_num_threads",
    "is_grad_enabled",
)
_SPARSE_PARTS = {
    "torch.sparse_coo": ("indices", "values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


class Torch(Library):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = _TorchRandom(module)
        self._threads: int = module.get_num_threads()

    def unpack(self, value: Any) -> Raw | Parts | None:
        torch = self.module
        if not isinstance(value, torch.Tensor) or value.is_meta:
            return None
        if value.is_cuda:
            torch.cuda.synchronize(value.device)
        tensor = value.detach()
        if tensor.is_nested:
            return Parts([("", list(tensor.unbind()))])
        if tensor.is_quantized:
            return Parts([(".int_repr", tensor.int_repr()), (".dequantize", tensor.dequantize())])
        if names := _SPARSE_PARTS.get(str(tensor.layout)):
            tensor = tensor.cpu().coalesce() if tensor.is_sparse else tensor
            parts = [(f".{name}", getattr(tensor, name)()) for name in names]
            return Parts([(".shape", tuple(tensor.shape)), *parts])
        tensor = tensor.to_dense().cpu().resolve_conj().resolve_neg().contiguous()
        # As bytes, since NumPy has no bfloat16. A lone element may have any stride.
        flat = tensor.as_strided((tensor.numel(),), (1,))
        data = flat.view(torch.uint8).numpy() if tensor.numel() else b""
        dtype, on_host = str(tensor.dtype).removeprefix("torch."), value.device.type == "cpu"
        return Raw(dtype, tuple(tensor.shape), data, on_host and len(data) > 0, not on_host)

    def keep(self, value: Any) -> Undo | None:
        torch = self.module
        if isinstance(value, torch.nn.Module):
            undos = [self.keep(each) for each in (*value.parameters(), *value.buffers())]
            undos += [partial(setattr, each, "training", each.training) for each in value.modules()]
            return lambda: [undo() for undo in undos if undo]
        if type(value) is torch.Generator and value is not torch.default_generator:
            return partial(value.set_state, value.get_state())
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return None
        if value.is_nested or value.is_inference() or not value.is_leaf or 0 in value.stride():
            return None
        copy, grad = value.detach().clone(), None if value.grad is None else value.grad.clone()
        data, requires_grad = value.data, value.requires_grad  # as they are before `unsqueeze_`

        def restore() -> None:
            if value.is_leaf:
                value.data = data.copy_(copy)
                value.requires_grad_(requires_grad)
                value.grad = None if grad is None else grad.clone()

        return restore

    def assertions(self) -> Iterable[Callable[..., object]]:
        return [self.module.testing.assert_close]

    def entropy_readers(self) -> Iterable[tuple[object, str]]:
        return [(self.module, "seed"), (self.module.random, "seed")]

    def use_gpu(self, index: int) -> Undo | None:
        cuda = self.module.cuda
        if not cuda.is_initialized() and (index == 0 or not cuda.is_available()):
            return None
        previous = cuda.current_device()
        cuda.set_device(index)
        return lambda: cuda.set_device(previous)

    def synchronize(self, gpus: Collection[int]) -> None:
        cuda = self.module.cuda
        if cuda.is_initialized():
            for index in gpus or [cuda.current_device()]:
                cuda.synchronize(index)

    def thread_counts(self) -> tuple[int, int]:
        return self._threads, self.module.get_num_threads()

    def limit_threads(self, count: int) -> Undo:
        previous = self.module.get_num_threads()
        self.module.set_num_threads(count)
        return lambda: self.module.set_num_threads(previous)

    def busywork(self, gpu: int) -> Callable[[], object] | None:
        torch = self.module
        if not torch.cuda.is_initialized():
            return None
        stream = torch.cuda.Stream(gpu)
        with torch.cuda.stream(stream):
            tensor = torch.zeros(2**22, device=f"cuda:{gpu}")

        def work() -> None:
            with torch.cuda.stream(stream):
                tensor.add_(1)
            stream.synchronize()

        return work

    def settings(self) -> dict[str, str]:
        found = {}
        for name in _SWITCHES:
            try:
                value = attrgetter(name)(self.module)
                found[f"torch.{name}"] = str(value() if callable(value) else value)
            except (AttributeError, RuntimeError):  # the old TF32 flags, once the new are used
                continue
        return found


class _TorchRandom(Source):
    """The generators themselves: `torch.manual_seed` formats a stack trace on each call."""

    name = "torch"

    def __init__(self, torch: Any) -> None:
        self._cpu = torch.default_generator
        self._cuda = torch.cuda
        self._has_cuda = torch.backends.cuda.is_built()

    def _gpus(self) -> Any:
        return self._cuda.default_generators if self._cuda.is_initialized() else ()

    def seed(self, seed: int) -> None:
        self._cpu.manual_seed(seed)
        if not self._has_cuda:
            return

        def seed_gpus() -> None:
            for generator in self._cuda.default_generators:
                generator.manual_seed(seed)

        if self._cuda.is_initialized():
            seed_gpus()
        else:  # PyTorch calls it when CUDA starts, if it ever does
            self._cuda._lazy_seed_tracker.queue_seed_all(seed_gpus, [])

    def get_state(self) -> Any:
        if not self._has_cuda:
            return self._cpu.get_state(), (), None
        queued = None if self._cuda.is_initialized() else dict(vars(self._cuda._lazy_seed_tracker))
        return self._cpu.get_state(), [each.get_state() for each in self._gpus()], queued

    def set_state(self, state: Any) -> None:
        cpu, gpus, queued = state
        self._cpu.set_state(cpu)
        if not self._has_cuda:
            return
        for generator, gpu in zip(self._gpus(), gpus, strict=False):
            generator.set_state(gpu)
        if queued is not None:
            vars(self._cuda._lazy_seed_tracker).update(queued)
            if self._cuda.is_initialized():  # it started meanwhile: begin as it would have
                for seed_gpus, _ in filter(None, queued["call_order"]):
                    seed_gpus()

    def position(self) -> object:
        # CUDA starting is no draw, so a GPU counts only once it has moved from its seed.
        offsets = {i: each.get_offset() for i, each in enumerate(self._gpus()) if each.get_offset()}
        state = self._cpu.get_state()
        return bytes(state.numpy()), offsets

    def watch(self, seed: int) -> Callable[[], bool]:
        return lambda: any(each.initial_seed() != seed for each in (self._cpu, *self._gpus()))

"""PyTorch's tensors, devices, generators and assertions."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from pytest_gpudet._libraries.adapter import Byte, Library, Parts, Raw
from pytest_gpudet._libraries.torch.random import TorchRandom, state_bytes
from pytest_gpudet._libraries.training import OptimizerStep, Saver, WorkerWatcher
from pytest_gpudet._patching.attributes import Undo, together

if TYPE_CHECKING:
    from pytest_gpudet._libraries.ops import OpTask
    from pytest_gpudet._libraries.torch.support import Support

ENFORCE = "gpuops.torch.enforce()"
_SETTINGS = (
    "backends.cuda.matmul.allow_tf32",
    "backends.cudnn.allow_tf32",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.mkldnn.enabled",
    # Once any of these is set, reading the older flags for TF32 raises.
    "backends.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.mkldnn.conv.fp32_precision",
    "are_deterministic_algorithms_enabled",
    "get_default_dtype",
    "get_float32_matmul_precision",
    "get_num_threads",
    "is_grad_enabled",
)


class Torch(Library):
    needs = ("Tensor", "default_generator", "_C")
    shows_ops = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = TorchRandom(module)
        self._graphs: set[int] = set()  # those being captured

    def unpack(self, value: Any) -> Raw | Parts | None:
        if not isinstance(value, (self.module.Tensor, self.module.nn.Module)):
            return None
        from pytest_gpudet._libraries.torch.values import unpack

        return unpack(value)

    def hide_ops(self, stack: ExitStack) -> None:
        torch = self.module
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        if torch._C._is_torch_function_mode_enabled():
            stack.enter_context(torch._C.DisableTorchFunction())

    def gradient(self, value: Any) -> object:
        has_one = isinstance(value, self.module.Tensor) and (value.is_leaf or value.retains_grad)
        return value.grad if has_one else None

    def digest(self, value: Any) -> object:
        if not isinstance(value, self.module.Tensor):
            return None
        is_traced = self.module._C._get_tracing_state()  # `torch.jit.trace` would record our work
        return "" if is_traced else self._digest(value)

    @cached_property
    def _digest(self) -> Callable[[Any], object]:
        from pytest_gpudet._libraries.torch.digests import digest

        return digest

    def generator_state(self, value: Any) -> object:
        if type(value) is not self.module.Generator:
            return None
        from pytest_gpudet._libraries.torch.digests import position_on_gpu

        return state_bytes(value) if value.device.type == "cpu" else position_on_gpu(value)

    @cached_property
    def _support(self) -> "Support":
        from pytest_gpudet._libraries.torch.support import Support

        return Support(self.module)

    def watch_ops(self, task: "OpTask") -> Undo | None:
        from pytest_gpudet._libraries.torch.ops.stages import watch

        return watch(task, self._support)

    def apply_setting(self, setting: str) -> Undo:
        """Apply one of the settings that `advice` names, until the result is called."""
        from pytest_gpudet._libraries.torch.ops import switches

        with ExitStack() as stack:
            switches.apply(stack, setting)
            return stack.pop_all().close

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
        if value.is_nested or value.is_inference() or not value.is_leaf:
            return None
        from pytest_gpudet._libraries.torch.values import keep

        return keep(value)

    def assertions(self) -> Iterable[Callable[..., object]]:
        return [self.module.testing.assert_close]

    def watch_checks(self, handler: Callable[..., object]) -> Undo:
        from pytest_gpudet._libraries.torch import checks

        return checks.watch(handler)

    def watch_steps(self, after: Callable[[OptimizerStep], object], named: bool) -> Undo:
        from pytest_gpudet._libraries.torch import optimizers

        # Only a search for its models shows which parameters a rank shares with others.
        return optimizers.watch(after, lambda: named or self.rank() is not None)

    def savers(self) -> Iterable[Saver]:
        return [Saver(self.module.save, "f", ("obj",))]

    def watch_workers(self, watcher: WorkerWatcher) -> Undo:
        from pytest_gpudet._libraries.torch import loaders

        return loaders.watch(watcher)

    def upcoming(self, value: Any) -> Callable[[int], bytes] | None:
        from pytest_gpudet._libraries.torch import loaders

        return loaders.upcoming(self.module.default_generator if value is self.source else value)

    def rank(self) -> int | None:
        distributed = self.module.distributed
        is_member = distributed.is_available() and distributed.is_initialized()
        return int(distributed.get_rank()) if is_member else None

    def timers(self) -> Iterable[tuple[object, str]]:
        return [(self.module.cuda.Event, "elapsed_time")]

    def entropy_readers(self) -> Iterable[tuple[object, str]]:
        return [(self.module, "seed"), (self.module.random, "seed")]

    def self_seeding(self) -> tuple[type, Callable[[Any, int], object]] | None:
        return self.module.Generator, self.module.Generator.manual_seed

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

    def release_memory(self, gpus: Collection[int]) -> None:
        if self.module.cuda.is_initialized():
            self.module.cuda.empty_cache()

    def watch_captures(self) -> Undo | None:
        from pytest_gpudet._patching.functions import patch

        def begin(frame: object, real: Any, graph: object, *args: Any, **kwargs: Any) -> None:
            real(graph, *args, **kwargs)
            self._graphs.add(id(graph))

        def end(frame: object, real: Any, graph: object, *args: Any, **kwargs: Any) -> None:
            self._graphs.discard(id(graph))
            real(graph, *args, **kwargs)

        kind = self.module.cuda.CUDAGraph
        begins, ends = patch(kind, "capture_begin", begin), patch(kind, "capture_end", end)
        return together(self._graphs.clear, begins, ends)

    def capturing(self) -> bool:
        cuda = self.module.cuda
        return bool(self._graphs or (cuda.is_initialized() and cuda.is_current_stream_capturing()))

    def thread_setters(self) -> Iterable[tuple[object, str]]:
        return [(self.module, "set_num_threads")]

    def thread_count(self) -> int:
        return int(self.module.get_num_threads())

    def limit_threads(self, count: int) -> Undo:
        previous = self.module.get_num_threads()
        self.module.set_num_threads(count)
        return lambda: self.module.set_num_threads(previous)

    def fill_gpu_memory(self, byte: Byte) -> None:
        if self.module.cuda.is_initialized():
            # Use the complement, since a first run gets new memory (usually zeros) and the second
            # does not.
            self._fill((byte() if callable(byte) else byte) ^ 0xFF)

    @cached_property
    def _fill(self) -> Callable[[int], None]:
        from pytest_gpudet._libraries.torch.memory import Fill

        return Fill(self._support)

    def busywork(self, gpu: int) -> Callable[[], object] | None:
        if not self.module.cuda.is_initialized():
            return None
        from pytest_gpudet._libraries.torch.streams import busywork

        return busywork(gpu)

    def settings(self) -> dict[str, str]:
        found = {}
        for name in _SETTINGS:
            try:
                value = attrgetter(name)(self.module)
                found[f"torch.{name}"] = str(value() if callable(value) else value)
            except AttributeError:  # in another version
                continue
            except RuntimeError:
                found[f"torch.{name}"] = "see fp32_precision"
        return found

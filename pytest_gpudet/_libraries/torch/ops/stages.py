"""The stages that a task asks for, in their order, and the hooks that bring ops to them."""

import sys
from contextlib import ExitStack
from functools import partial

import torch

from pytest_gpudet._libraries.ops import OpTask
from pytest_gpudet._libraries.torch.ops import mode
from pytest_gpudet._libraries.torch.ops.atomics.stage import Reorder
from pytest_gpudet._libraries.torch.ops.calls import Stage
from pytest_gpudet._libraries.torch.ops.graph.stage import GraphRecorder
from pytest_gpudet._libraries.torch.ops.pipeline import Pipeline
from pytest_gpudet._libraries.torch.ops.replay import Replay
from pytest_gpudet._libraries.torch.ops.stall import Stall
from pytest_gpudet._libraries.torch.ops.steady import Fill, Freeze
from pytest_gpudet._libraries.torch.ops.switches import Switch
from pytest_gpudet._libraries.torch.support import OPS, STALLS, Support
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.functions import patch

_TRITON = {  # the method that launches a kernel, on a GPU and in the interpreter
    "triton.runtime.jit": ("JITFunction", "run"),
    "triton.runtime.interpreter": ("GridExecutor", "__call__"),
}


def watch(task: OpTask, support: Support) -> Undo | None:
    """Do what `task` asks with each op, until the result is called."""
    stages = _stages(task, support)
    if not stages:
        return None
    pipeline = Pipeline(task, stages)
    is_eager = any(stage.needs_eager for stage in stages)
    with ExitStack() as stack:
        if is_eager:
            # On a GPU, backward would run on another thread, where autograd counts its nodes apart.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            mode.run_eagerly(stack, support)
            launchers = stack.enter_context(ExitStack())
            for module in _TRITON:
                mode.once_loaded(
                    module, stack, partial(_watch_launches, module, pipeline, launchers)
                )
            stack.callback(patch(torch.cuda.CUDAGraph, "replay", pipeline.replay_graph))
        if pipeline.places is not None:
            stack.callback(pipeline.places.follow_functions())
        for stage in stages:
            stage.start(stack)
        chosen = mode.Mode if is_eager else mode.ModeThatCompiles
        chosen(pipeline, beside_line_tracer=task.nodes is not None).start(stack)
        return stack.pop_all().close


def _watch_launches(module: str, pipeline: Pipeline, stack: ExitStack) -> None:
    name, method = _TRITON[module]
    stack.callback(patch(getattr(sys.modules[module], name), method, pipeline.launch))


def _stages(task: OpTask, support: Support) -> list[Stage]:
    """Return the stages in the order in which they meet a call. Its result goes the other way."""
    stages: list[Stage] = []
    if task.emulation is not None:
        stages.append(Reorder(task, task.emulation))
    if task.switch is not None:
        stages.append(Switch(task, task.switch))
    if task.on_varying is not None:
        stages.append(Replay(task.on_varying, task.extract))
    if task.nodes is not None:
        stages.append(GraphRecorder(task.nodes, task.is_paused))
    if task.frozen:
        stages.append(Freeze(task))
    if task.fill is not None:
        stages.append(Fill(task.fill))
    if stages and not support.has(OPS):
        stages.clear()
    if task.stalls is not None and torch.cuda.is_initialized() and support.has(STALLS):
        stages.insert(0, Stall(task.stalls))
    return stages

"""The messages of --gpudet-shake=atomics, under a failure and in the summary."""

from collections.abc import Iterator, Sequence
from typing import Any

from pytest_gpudet._report.result import Result
from pytest_gpudet._values.phrases import counted, some

_SHOWN = 6


def evidence(result: Result) -> Iterator[str]:
    if result.emulated and result.emulated.reordered:
        yield (
            "--gpudet-shake=atomics emulated CUDA on the CPU, by running "
            f"{some(list(result.emulated.reordered), _SHOWN)} in varying orders."
        )


def summary(results: Sequence[Result], *, verbose: bool) -> Iterator[str]:
    """Say what was emulated and what could not be. If nothing was, say how to ask for it."""
    shaken = [each.emulated for each in results if each.emulated]
    if not shaken:
        if any(each.could_emulate for each in results):
            yield "gpudet: no GPU was used; --gpudet-shake=atomics shows what would vary on one"
        return
    if ops := sorted({op for each in shaken for op in each.reordered}):
        yield f"gpudet: emulated CUDA's varying order for {some(ops, None if verbose else _SHOWN)}"
    else:
        yield "gpudet: with these settings, the emulation found no op that would vary on CUDA"
    if any(each.has_compiled for each in shaken):
        yield "gpudet: torch.compile code was not checked; set TORCHDYNAMO_DISABLE=1 to check it"
    if places := list(dict.fromkeys(x for each in shaken for x in each.left_to_libraries)):
        yield (
            f"gpudet: {counted(len(places), 'op')} may also vary on a GPU, depending on the kernel "
            "that cuDNN or cuSPARSE selects. That cannot be emulated:"
        )
        shown = places if verbose else places[: 2 * _SHOWN]
        for each in shown:
            link = "in the backward pass of" if each.phase == "backward" else "at"
            yield f"  {each.op}, {link} {each.where}" if each.where else f"  {each.op}"
        if len(places) > len(shown):
            yield f"  and {len(places) - len(shown):,} more; -v shows them"


def as_json(result: Result) -> dict[str, Any]:
    """Return the key that a test's entry in the report gains, if its order was emulated."""
    if (emulated := result.emulated) is None:
        return {}
    left = [{"op": x.op, "where": x.where, "phase": x.phase} for x in emulated.left_to_libraries]
    return {"atomics": {"reordered": emulated.reordered, "left_to_libraries": left}}

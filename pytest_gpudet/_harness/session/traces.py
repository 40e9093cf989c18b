"""The folders that --gpudet-trace and --gpudet-against name."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pytest

from pytest_gpudet._harness.config.options import Options
from pytest_gpudet._harness.session.ranks import Ranks

if TYPE_CHECKING:
    from pytest_gpudet._recording.folders import Folder

PROGRAM_TRACE = "__main__"  # every program's has this name, so that any two can be compared


class TraceFolders(NamedTuple):
    to_write: "Folder | None" = None
    against: "Folder | None" = None
    scratch: Path | None = None  # for a trace that is only compared, if not the system's folder
    ranks: Ranks | None = None

    @property
    def base_seed(self) -> int | None:
        folder = self.against or self.to_write
        return folder.base_seed if folder else None


def open_folders(
    config: pytest.Config, options: Options, seed: int | None, *, is_child: bool
) -> TraceFolders:
    """`seed` is the base seed, if something else has settled it."""
    if not options.traces:
        return TraceFolders()
    from pytest_gpudet._recording.folders import Folder
    from pytest_gpudet._recording.store import TraceError

    flag, against = "--gpudet-against", None
    try:
        if options.against:
            against = Folder.open(options.against)
            if seed not in (None, against.base_seed):
                raise TraceError(
                    f"{options.against} was stored at the base seed {against.base_seed}, and not "
                    f"at {seed}. Leave the seed out"
                )
            seed = against.base_seed
        flag = "--gpudet-trace"
        to_write = Folder.claim(options.trace, seed) if options.trace else None
    except TraceError as error:
        raise pytest.UsageError(f"{flag}: {error}") from None
    if (ranks := Ranks(is_child=is_child)).can_meet:
        config.add_cleanup(ranks.leave)
    return TraceFolders(to_write, against, ranks=ranks)

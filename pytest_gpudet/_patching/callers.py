"""Find the line on whose behalf a patched function was called."""

from types import FrameType
from typing import NamedTuple

from pytest_gpudet._patching.ownership import Owner, owner


class Caller(NamedTuple):
    site: str  # file:line, in the user's code if any is on the stack
    route: str  # the functions from there to the call, which do not move when a file is edited
    importing: bool  # a library made the call while it was being imported


def frame_owner(frame: FrameType) -> Owner:
    return owner(frame.f_code.co_filename)


def find_caller(frame: FrameType | None) -> Caller | None:
    """None if the call is the test runner's own business, or the standard library's."""
    route: list[str] = []
    library, importing, route_is_whole = None, False, False
    while frame is not None and (kind := frame_owner(frame)) is not Owner.RUNNER:
        if kind is Owner.IMPORTER:
            importing = True
        elif not route_is_whole:
            route.append(frame.f_code.co_name)
        if kind is Owner.USER:
            return Caller(site_of(frame), " ".join(route), importing)
        if kind is Owner.LIBRARY:
            library = library or site_of(frame)
        elif kind is Owner.GENERATED:  # pinned entropy follows the route, which must not change
            route_is_whole |= owner(frame.f_globals.get("__file__") or "") is Owner.USER
        frame = frame.f_back
    return Caller(library, " ".join(route), importing) if library else None


def site_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def note(sites: list[str], caller: Caller) -> None:
    if not caller.importing and caller.site not in sites:
        sites.append(caller.site)

"""The lines at the end of a session."""

from collections.abc import Iterator, Sequence

from pytest_gpudet._harness.results import annotate
from pytest_gpudet._harness.results.ledger import Ledger
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._report.crash_note import Crumb

_NEW_SHOWN = 10


def header(session: Session) -> str:
    return f"gpudet: --gpudet-seed={session.base_seed}"


def crashes(crumbs: Sequence[Crumb]) -> Iterator[str]:
    for crumb in crumbs:
        during = f", in {crumb.status}" if crumb.status else ""
        yield f"gpudet: an earlier pytest died in {crumb.nodeid}{during}."
        yield from annotate.footer(crumb.seed, crumb.base_seed, crumb.command).splitlines()


def summary(session: Session, ledger: Ledger) -> Iterator[str]:
    config, records = session.config, list(ledger.records.values())
    if records or config.option.verbose < 0:  # -q hides the header
        yield header(session)
    for where, count in ledger.count("_where").items():
        yield f"gpudet: {_tests(count)} ran on {where}"
    if repeated := [each for each in records if each.get("_repeated")]:
        runs = sum(each["runs"] for each in repeated)
        yield f"gpudet: {_tests(len(repeated))} repeated, in {runs:,} run{'s' * (runs != 1)}"
    if empty := sum(not each["_compared"] and each["outcome"] == "passed" for each in repeated):
        yield f"gpudet: {_tests(empty)} had no values, so only outcomes were compared"
    if unswept := sum(each.get("_unswept", 0) for each in records):
        yield (
            f"gpudet: {_tests(unswept)} had numbers from a wider fixture or an import, which only "
            "--gpudet-seed varies"
        )
    if skipped := sum(each.get("_skipped_values", 0) for each in records):
        yield f"gpudet: assertions skipped, as their arguments are not values: {skipped:,}"
    yield from _baseline(session, ledger)
    if config.option.tbstyle in ("no", "line") or config.getoption("showcapture", "all") != "all":
        for each in filter(lambda each: each["reproduce"], records):
            yield f"gpudet: {each['nodeid']}" + (f" ({each['cause']})" if each["cause"] else "")
            yield from annotate.footer(each["seed"], session.base_seed, each["reproduce"]).split(
                "\n"
            )
    if config.option.verbose > 0 and not config.option.collectonly:
        yield from _audit(ledger)


def _baseline(session: Session, ledger: Ledger) -> Iterator[str]:
    if session.options.baseline is None:
        return
    count, updating = ledger.count("_baseline"), session.options.baseline_update
    title = "baseline updated" if updating and not ledger.problems else "baseline"
    yield (
        f"gpudet: {title}: {count['same']:,} same, "
        f"{count['changed']:,} changed, {count['new']:,} new, {count['empty']:,} without values"
    )
    if not updating:
        new = [each["nodeid"] for each in ledger.records.values() if each.get("_baseline") == "new"]
        yield from (f"  new: {nodeid}" for nodeid in new[:_NEW_SHOWN])
        yield from [f"  and {len(new) - _NEW_SHOWN:,} more"] * (len(new) > _NEW_SHOWN)


def _audit(ledger: Ledger) -> Iterator[str]:
    import textwrap

    from pytest_gpudet._devices import environment as audit

    environment = ledger.environment()
    groups = {name: environment.pop(name) for name in ("packages", "settings")}
    for title, group in {"environment": environment, **groups}.items():
        # Bound with no-break spaces, so that a line never ends within an entry.
        entries = (
            f"{name}={value}".replace(" ", "\xa0") for name, value in audit.flat(group).items()
        )
        lines = textwrap.wrap(
            f"gpudet {title}: {', '.join(entries)}",
            100,
            subsequent_indent="  ",
            break_on_hyphens=False,
        )
        yield from (line.replace("\xa0", " ") for line in lines)


def _tests(count: int) -> str:
    return f"{count:,} test{'s' * (count != 1)}"

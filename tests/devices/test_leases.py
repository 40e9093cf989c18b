"""Leases, with a thread for each contender: their locks are as separate as two processes'."""

import threading
import time

import pytest

from pytest_gpudet._devices import leases
from pytest_gpudet._devices.leases import LeaseError, Leases
from pytest_gpudet._devices.lockfile import LockFile


@pytest.fixture(autouse=True)
def _strangers(monkeypatch):
    """Threads share an environment, through which they would borrow from each other."""
    monkeypatch.setattr(leases, "replace_variable", lambda name, value: lambda: None)


def hold(folder, keys, timeout=60, waiting=lambda status: None):
    return Leases(folder, timeout).hold({key: key for key in keys}, "a test", waiting)


def test_a_request_for_two_devices_is_not_starved_by_busy_holders_of_one(tmp_path):
    served = threading.Event()

    def hog(key, started):
        own = Leases(tmp_path, 60)
        while not served.is_set():
            with own.hold({key: key}, "hog", lambda status: None):
                started.set()
                time.sleep(0.005)

    starts = {"a": threading.Event(), "b": threading.Event()}
    hogs = [threading.Thread(target=hog, args=each) for each in starts.items()]
    for thread, started in zip(hogs, starts.values(), strict=True):
        thread.start()
        started.wait()
    with hold(tmp_path, "ba"):
        both_held = not any(LockFile(tmp_path / f"{key}.lock").try_lock() for key in "ab")
        served.set()
    for thread in hogs:
        thread.join()
    assert both_held


def test_a_time_out_releases_what_was_taken(tmp_path):
    with hold(tmp_path, "b"):
        with pytest.raises(LeaseError, match="waiting for b"), hold(tmp_path, "ab", timeout=0):
            pass
        assert LockFile(tmp_path / "a.lock").try_lock()
        assert LockFile(tmp_path / "b.gate").try_lock()


def test_the_clock_restarts_whenever_the_holder_changes(tmp_path, monkeypatch):
    holder, now = LockFile(tmp_path / "a.lock"), [0]
    assert holder.try_lock()
    monkeypatch.setattr(leases.time, "monotonic", lambda: now[0])

    def waiting(status):
        now[0] += 6
        holder.write_note(f"{now[0]} another test") if now[0] < 60 else holder.unlock()

    with hold(tmp_path, "a", timeout=10, waiting=waiting):
        assert now == [60]


def test_a_deleted_lock_file_is_not_trusted(tmp_path):
    first, second = LockFile(tmp_path / "a"), LockFile(tmp_path / "a")
    first.read_note()
    (tmp_path / "a").unlink()
    assert second.try_lock()
    assert not first.try_lock()


def test_every_user_can_use_the_files(tmp_path):
    with hold(tmp_path / "new", "a"):
        modes = [(tmp_path / name).stat().st_mode & 0o7777 for name in ("new", "new/a.lock")]
    assert modes == [0o1777, 0o666]

"""Reading compute-sanitizer's reports. Those in sanitizer/ are its own, from an H200."""

from pathlib import Path

from pytest_gpudet._devices import sanitizer

REPORTS = Path(__file__).with_name("sanitizer")
SOURCE = r"""
extern "C" __global__ void rotate(const float* x, float* y, int barrier) {
  __shared__ float tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  if (barrier) __syncthreads();
  y[threadIdx.x] = tile[(threadIdx.x + 1) % 64];
}
extern "C" __global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
"""


def report(name):
    return (REPORTS / f"{name}.xml").read_bytes()


def test_a_race_has_both_of_its_lines():
    other = "__global__ void other() {}\n" * 9
    [race] = sanitizer.read(report("racecheck-missing_barrier"), "racecheck", [other, SOURCE])
    assert [(each.kernel, each.direction, each.line, each.text) for each in race.accesses] == [
        ("rotate", "write", 4, "tile[threadIdx.x] = x[threadIdx.x];"),
        ("rotate", "read", 6, "y[threadIdx.x] = tile[(threadIdx.x + 1) % 64];"),
    ]


def test_an_overrun_is_one_finding_without_the_errors_that_follow_it():
    [overrun] = sanitizer.read(report("memcheck-overrun"), "memcheck")
    assert overrun.is_out_of_bounds
    assert [(each.kernel, each.line, each.text) for each in overrun.accesses] == [("twice", 8, "")]


def test_a_sound_kernel_has_none():
    assert sanitizer.read(report("racecheck-sound"), "racecheck") == []


def test_a_report_that_was_cut_off_gives_what_it_has():
    whole = report("memcheck-overrun")
    assert len(sanitizer.read(whole[: whole.index(b"</record>") + 40], "memcheck")) == 1
    assert sanitizer.read(b"", "memcheck") == sanitizer.read(b"\0no xml", "memcheck") == []


def test_the_sanitizers_own_error_is_no_finding_and_no_pass(tmp_path):
    file, log = tmp_path / "report.xml", tmp_path / "report.log"
    assert str(log) in sanitizer.command("program", "memcheck", file)
    assert sanitizer.failure(file) == "It wrote no report."
    file.write_bytes(report("racecheck-sound"))
    log.write_text("========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\n")
    assert sanitizer.failure(file) is None
    log.write_text("========= Error: Device not supported. See the list\n========= \n")
    assert sanitizer.failure(file) == "Device not supported. See the list."
    log.unlink()
    file.write_text("<a><record><level>Error</level><what><text>No GPU</text></what></record></a>")
    assert sanitizer.read(file.read_bytes(), "memcheck") == []
    assert sanitizer.failure(file) == "No GPU."


def test_no_line_is_quoted_from_one_of_two_kernels_with_the_same_name():
    twin = SOURCE.replace("2 *", "3 *")
    [overrun] = sanitizer.read(report("memcheck-overrun"), "memcheck", [SOURCE, twin])
    assert overrun.accesses[0].text == ""

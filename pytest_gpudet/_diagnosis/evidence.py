"""What an experiment can show. Evidence is a kind of fact and its numbers, until it is printed."""

import enum
from collections.abc import Mapping
from typing import NamedTuple


class Evidence(NamedTuple):
    fact: "Fact"
    data: Mapping[str, object]

    def __str__(self) -> str:
        return self.fact.value.format_map(self.data)


class Fact(enum.Enum):
    """Each value is the sentence for that fact. Call a member with its data to get evidence."""

    def __call__(self, **data: object) -> Evidence:
        return Evidence(self, data)

    # In this process
    FOLLOWS = (
        "The result follows {what}: two choices gave two results, {times} runs out of {times} each."
    )
    CURED = (
        "With {what}, {runs:,} runs agree. Without, the result changed {changes:,} times in "
        "{control:,} runs."
    )
    NEEDS_CONTENTION = (
        "Under contention, the result changed {changes:,} times in {runs:,} runs. Without, "
        "{control:,} runs agree."
    )
    CHANGES_FIXTURE = (
        "Each run changes the value of the fixture {name}, which the next run then gets."
    )

    DRAWS_IN_THREAD = "It draws from the global generator of {name}, in another thread."
    DRAWS_BESIDE_THREAD = "It draws from the global generator of {name} while that thread runs."

    # Op by op
    REPLAYED = "{replays} replays on equal inputs gave {results} results."
    HELD = (
        "With what is named below held steady, {runs:,} runs agree. Without, the result changed "
        "{changes:,} times in {control:,} runs."
    )
    TWO_CAUSES = "It has two causes, {one} and {other}. With the ops that vary held steady:"
    ONLY_COMPILED = (
        "Tracing turns torch.compile off, and the runs then agree. So the op is in compiled code, "
        "where it cannot be seen."
    )
    IN_GRAPH = "The test launches a CUDA graph, whose ops cannot be seen. Run it without the graph."

    # With a GPU's order on a CPU
    EMULATED = "Its order was emulated; that CUDA leaves it open was {basis}."
    PASSES_IN_OWN_ORDER = "With nothing of CUDA emulated, {runs:,} runs pass and agree."
    CURES_ON_CUDA = "On CUDA, {setting} cures it: emulated, {runs:,} runs agree."
    IGNORED_ON_CUDA = "On CUDA, {setting} does not cure it: emulated, and it still varies."
    REFUSED_ON_CUDA = (
        "On CUDA, PyTorch has no deterministic form of this op, and "
        "torch.use_deterministic_algorithms(True) refuses it: emulated."
    )

    # Line by line
    UNPAIRED = "Two traced runs took other paths: {steps:,} steps have no twin to be compared with."
    REORDERS = "It gives the same items in another order."
    GOES_THROUGH_SET = "It uses a set, and gives another result from equal inputs."
    SET_OF_OBJECTS = "It goes through a set of objects, whose order follows their addresses."
    FIRST_SHOWS = "The difference first shows here. It may begin in what this line uses."

    # With streams held back
    STALLED = (
        "With {side} held back, {times} runs out of {times} give another result than when each "
        "line waits for the GPU."
    )
    STALLED_INSIDE = (
        "With {side} held back, {times} runs out of {times} give another result. No wait between "
        "lines cures it, so the race is within one call."
    )
    TOO_EARLY = "It runs too early: a wait for the GPU before it cures the test, and one after not."
    FREED = "It frees an array that queued work has yet to use: keeping that cures the test."
    WAIT = "Have it wait for the other stream, or for the copy."
    KEEP = "Keep the array until that stream has finished, or call record_stream on it."

    # Under compute-sanitizer
    SANITIZED = "compute-sanitizer's {tool} saw it."
    KERNEL_LINE = "{direction} at {line}{text}"
    BAD_ACCESS = "Check how the kernel works out that address."

    # In fresh processes
    SAME_AS_HERE = (
        "A fresh process gave {runs:,} different results, beginning with the same two as this one."
    )
    FOLLOWS_MALLOC = (
        "The result follows the byte that malloc's blocks are filled with, in {runs} runs."
    )
    CURED_IN_FRESH = (
        "With {setting}, {runs:,} runs agree in each of two fresh processes. Without, they vary "
        "in both."
    )
    PASSES_WITH = "It passes with {setting} in 5 fresh processes, and fails without in 6."
    FOLLOWS_READING = (
        "The result follows {what} as the process reads it once: two choices gave two results, in "
        "{times} fresh processes each."
    )
    SAME_SEQUENCE = "Two fresh processes gave the same sequence of {runs:,} results."
    ONLY_FIRST = "In each of two fresh processes, only the first of {runs:,} runs was different."
    FOLLOWS_HASH = "PYTHONHASHSEED={one} and {other} gave two results, in {times} processes each."
    PROCESSES_DIFFER = (
        "{runs} runs agree within each process, but two fresh processes differ at one hash seed."
    )
    OTHER_BASE_SEEDS = "It fails at {seeds} other base seeds too."
    LUCKY_BASE_SEED = "It passes at --gpudet-seed={seed}, which changes what {consumers} drew."
    ONLY_HERE = "It fails in this process, and passes alone in two fresh ones."

    # After other tests
    PASSES_ALONE = "In fresh processes, it passed {times} of {times} times alone, and never after:"
    EARLIER_TEST = "  {name}"
    EARLIER_IMPORT = "  the import of {name}"
    LEFT_CHANGED = "Left changed: {change}"

    # Remedies for one source
    CURES = "{setting} cures it: tried, {runs:,} runs agree."
    CURES_WITH_OTHER = "{setting} cures it: tried with the other cause held, {runs:,} runs agree."
    STEADIES = "{setting} makes this op steady, but is no cure: with it, the test still {fails}."
    OVERRIDDEN = "{setting} makes this op steady, but only if the test does not turn it off again."
    UNTRIED = "{setting} makes this op steady, but could not be tried on a whole run."
    LINES = "Before any op runs, add {lines}."
    COST = "With it, a run took {cured:.3g} s here, against {plain:.3g} s without."
    CURES_PROCESSES = "{setting} cures it: tried, {processes} fresh processes agree."
    IGNORED = "{setting} does not cure it: tried, and it still varies."
    REFUSED = "PyTorch has no deterministic form of this op."
    REFUSES_OTHERS = "{setting} is no cure, since it refuses {ops}."
    ALSO_PASSES = "The test also passes under {setting}, which lets the refused ops vary."
    NEEDS_VARIABLE = "Under {setting}, this PyTorch raises unless the environment has {variables}."
    RAISES = "{setting} could not be tried: the test raises {error} under it."
    REPLACEMENT = "{name} gives the same bits every time."
    OWN_COPY = "Give the test a copy of the fixture's value, or the fixture function scope."
    OWN_GENERATOR = (
        "Give that thread a seeded generator of its own. A lock would not fix the order of the "
        "draws."
    )
    MAY_STAY = "It needs no change once that thread has its own."
    SEED_WORKER = (
        "Python's random module reseeds itself from OS entropy in each forked process. Call "
        "random.seed in the worker."
    )
    KEEP_ORDER = (
        "Use a list, or dict.fromkeys to drop duplicates. PYTHONHASHSEED does not fix this order."
    )
    FIX_ORDER = "Put the items in a fixed order, by a key that is the same in every run."
    ADVICE = "{text}"

    # A script for one op
    SCRIPT_VARIES = "{script} reproduces it alone: tried."
    SCRIPT_STEADY = "{script} runs the op alone, but did not vary when it was tried."
    SCRIPT_FOR_GPU = "{script} runs the op alone. It needs a GPU to vary, and did not vary here."
    SCRIPT_FAILS = "{script} was written, but failed when it was tried: {error}"
    NO_SCRIPT = "No script was written: {why}."

    # After a like failure
    CONFIRMED = "A few runs confirm that it fails as {test} does."
    TRIED_THERE = "Remedies were tried there."

    # By elimination
    ROUNDING = "The differences are of rounding size."
    LARGE_ON_GPU = "The difference is too large for rounding, and it arises on the GPU."
    LARGE_WITH_THREADS = "The difference is too large for rounding, and the test starts threads."
    RULED_OUT = "Memory fill, OS entropy, the clock and fresh processes explain nothing."
    UNEXPLAINED = "No experiment showed why."
    UNCHANGED = "No experiment changed the outcome."

    # When the experiments ended early
    STEADY_HERE = (
        "In this process {runs:,} runs agree. Only a fresh process, with PYTHONHASHSEED={seed}, "
        "gave another result."
    )
    VARIES_HERE = "In this process, the result changed {changes:,} times in {runs:,} runs."
    CLEARED = "Experiments in this process found no sign of: {what}."

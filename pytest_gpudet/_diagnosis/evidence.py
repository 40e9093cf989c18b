"""The sentences that report what an experiment showed, and what to do about it."""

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
        "Changing only {what} changed the result, and each of the two settings repeated its result "
        "in {times} runs."
    )
    CURED = (
        "With {what}, {runs:,} runs agree. Without that, the result changed {changes:,} times in "
        "{control:,} runs."
    )
    NEEDS_CONTENTION = (
        "With other work running beside it, the result changed {changes:,} times in {runs:,} runs. "
        "Without that, {control:,} runs agree."
    )
    CHANGES_FIXTURE = "Each run modifies the fixture {name}, and the next run sees the change."

    DRAWS_IN_THREAD = "This line draws from the global generator of {name} in another thread."
    DRAWS_BESIDE_THREAD = (
        "This line draws from the global generator of {name} while that thread runs."
    )

    # Op by op
    REPLAYED = "Run {replays} times on identical inputs, this op gave {results} different results."
    HELD = (
        "With the outputs of the ops that vary held constant, {runs:,} runs agree. Without that, "
        "the result changed {changes:,} times in {control:,} runs."
    )
    TWO_CAUSES = (
        "There are two causes, {one} and {other}. The evidence below was gathered with the ops "
        "that vary held constant."
    )
    ONLY_COMPILED = (
        "The runs agree when tracing turns torch.compile off. So the op that varies is in compiled "
        "code, where gpudet cannot see it."
    )
    IN_GRAPH = (
        "The code launches a CUDA graph, whose ops gpudet cannot see. Run it without the graph to "
        "find the op."
    )

    # With CUDA's order emulated on the CPU
    EMULATED = "On CUDA, this op has no fixed order ({basis})."
    PASSES_IN_OWN_ORDER = "When CUDA is not emulated, {runs:,} runs pass and agree."
    CURES_ON_CUDA = "On CUDA, {setting} cures it: with that setting, {runs:,} emulated runs agree."
    IGNORED_ON_CUDA = "On CUDA, {setting} does not cure it: the emulated op still varies."
    REFUSED_ON_CUDA = (
        "On CUDA, PyTorch has no deterministic implementation of this op, so "
        "torch.use_deterministic_algorithms(True) raises an error (emulated)."
    )

    # Line by line
    UNPAIRED = "The two traced runs took different paths, so {steps:,} steps could not be compared."
    REORDERS = "This line gives the same items in a different order."
    GOES_THROUGH_SET = "This line uses a set, and gives a different result from the same inputs."
    CALLS_HASH = "This line calls hash(), and gives a different result from the same inputs."
    SET_OF_OBJECTS = "This line iterates over a set of objects, which is ordered by memory address."
    FIRST_SHOWS = "The difference first shows here. Check what this line reads and calls."

    # With streams delayed
    STALLED = (
        "With {side} delayed, {times} of {times} runs give a different result than with a GPU "
        "synchronization before each line."
    )
    STALLED_INSIDE = (
        "With {side} delayed, {times} of {times} runs give a different result. Synchronizing "
        "between lines does not help, so the race is inside a single call."
    )
    TOO_EARLY = (
        "This line runs too early: synchronizing before it removes the failure, and synchronizing "
        "after it does not."
    )
    FREED = (
        "This line frees an array that queued GPU work still needs. Keeping the array alive "
        "removes the failure."
    )
    WAIT = "Make this line wait for the other stream or for the copy, for example with wait_stream."
    KEEP = "Keep the array alive until that stream has finished, or call record_stream on it."

    # Under compute-sanitizer
    SANITIZED = "compute-sanitizer's {tool} reported it."
    KERNEL_LINE = "{direction} at {line}{text}"
    BAD_ACCESS = "Check how the kernel computes that address."

    # In fresh processes
    SAME_AS_HERE = (
        "A fresh process gave {runs:,} different results in a row, and its first two were the same "
        "as in this process."
    )
    FOLLOWS_MALLOC = (
        "In {runs} runs, the result depended on the byte that malloc's blocks were filled with."
    )
    CURED_IN_FRESH = (
        "With {setting}, {runs:,} runs agree in each of two fresh processes. Without it, they vary "
        "in both."
    )
    PASSES_WITH = "With {setting}, it passed in 5 fresh processes. Without it, it failed in 6."
    FOLLOWS_READING = (
        "The process reads {what} once. Changing only that changed the result, and each of the two "
        "settings repeated its result in {times} fresh processes."
    )
    SAME_SEQUENCE = "Two fresh processes gave the same sequence of {runs:,} results."
    ONLY_FIRST = "In each of two fresh processes, only the first of {runs:,} runs was different."
    FOLLOWS_HASH = (
        "PYTHONHASHSEED={one} and {other} gave different results, and each repeated its result in "
        "{times} processes."
    )
    PROCESSES_DIFFER = (
        "{runs} runs agree within each process, but two fresh processes differ even with the same "
        "PYTHONHASHSEED."
    )
    OTHER_BASE_SEEDS = "It fails at {seeds} other base seeds too."
    LUCKY_BASE_SEED = "It passes at --gpudet-seed={seed}, which changes what {consumers} drew."
    ONLY_HERE = "It fails in this process, but passes alone in two fresh processes."

    # After other tests
    PASSES_ALONE = (
        "In fresh processes, it passed {times} of {times} times alone, and always failed after:"
    )
    EARLIER_TEST = "  {name}"
    EARLIER_IMPORT = "  the import of {name}"
    LEFT_CHANGED = "This setting was left changed: {change}"

    # Remedies for one source
    CURES = "{setting} cures it: with that setting, {runs:,} runs agree."
    CURES_WITH_OTHER = (
        "{setting} cures it: with that setting and the other cause held constant, {runs:,} runs "
        "agree."
    )
    STEADIES = (
        "{setting} makes this op deterministic, but is not enough: with it, the run still {fails}."
    )
    OVERRIDDEN = (
        "{setting} makes this op deterministic, but only if your code does not turn it off again."
    )
    UNTRIED = "{setting} makes this op deterministic, but could not be tried on a whole run."
    LINES = "To turn it on, {lines}."
    COST = "A run took {cured:.3g} s with it, and {plain:.3g} s without."
    COST_ON_CPU = "On the CPU, a run took {cured:.3g} s with it, and {plain:.3g} s without."
    CURES_PROCESSES = "{setting} cures it: with that setting, {processes} fresh processes agree."
    IGNORED = "{setting} does not cure it: the result still varies."
    REFUSED = "PyTorch has no deterministic implementation of this op."
    REFUSES_OTHERS = "{setting} is not enough, since it raises an error for {ops}."
    ALSO_PASSES = "The run also passes with {setting}, which lets unsupported ops vary."
    NEEDS_VARIABLE = (
        "With {setting}, this version of PyTorch raises an error unless the environment has "
        "{variables}."
    )
    RAISES = "{setting} could not be tried, since the run raises {error} with it."
    REPLACEMENT = "{name} is a deterministic replacement for this op."
    OWN_COPY = "Copy the fixture's value in the test, or give the fixture function scope."
    OWN_GENERATOR = (
        "Give that thread a seeded generator of its own. A lock would not fix the order of the "
        "draws."
    )
    MAY_STAY = "This line needs no change once that thread has its own generator."
    SEED_WORKER = (
        "Call random.seed in the worker. Python's random module reseeds itself from OS entropy in "
        "each forked process."
    )
    KEEP_ORDER = (
        "Use a list, or dict.fromkeys to drop duplicates. Setting PYTHONHASHSEED does not fix this "
        "order."
    )
    FIX_ORDER = "Sort the items by a key that is the same in every run."
    ADVICE = "{text}"

    # A script for one op
    SCRIPT_VARIES = "{script} runs the op alone, and reproduced the variation."
    SCRIPT_STEADY = "{script} runs the op alone, but its result did not vary when gpudet ran it."
    SCRIPT_FOR_GPU = "{script} runs the op alone. It needs a GPU to vary, and did not vary here."
    SCRIPT_FAILS = "{script} was written, but failed when gpudet ran it: {error}"
    NO_SCRIPT = "No script was written: {why}."

    # After a similar failure
    CONFIRMED = "A few runs confirm that it has the same cause as {test}."
    TRIED_THERE = "The fixes were tried on that test."

    # By elimination
    ROUNDING = "The differences are small enough to be rounding errors."
    LARGE_ON_GPU = "The difference is too large for rounding, and it arises on the GPU."
    LARGE_WITH_THREADS = "The difference is too large for rounding, and the code starts threads."
    RULED_OUT = (
        "Experiments ruled out uninitialized memory, OS entropy, the clock and differences between "
        "processes."
    )
    UNEXPLAINED = "No experiment found the reason."
    UNCHANGED = "No other factor that was tried changed the outcome."

    # When the experiments ended early
    STEADY_HERE = (
        "In this process, {runs:,} runs agree. Only a fresh process with PYTHONHASHSEED={seed} "
        "gave a different result."
    )
    VARIES_HERE = "In this process, the result changed {changes:,} times in {runs:,} runs."
    CLEARED = "Experiments in this process ruled out these causes: {what}."

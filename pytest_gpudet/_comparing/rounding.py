"""Say how far rounding alone may move each array of a run.

Noise is the distance that rounding is expected to have made, as a share of the array's length.
"""

import enum
import math
import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from pytest_gpudet._comparing.graph import Graph
from pytest_gpudet._comparing.sketches import significand_bits
from pytest_gpudet._libraries.nodes import Site

BLURRED = 0.25  # at this noise, rounding explains any distance
HALF = 1e-4  # less than the rounding of any half precision
_ZERO = 1e-150  # the scale of an array of zeros
_CANCELS = 4  # a result so many times smaller than its terms has lost digits
_SWAMPS = 1e3  # a result so many times larger than an input hides it, as a mask of -1e9 does


class Effect(enum.Enum):
    """What an op does to the errors of its inputs."""

    KEEPS = ""
    COPIES = "_to_copy|clone|copy|lift_fresh_copy|(alias|detach|view)_copy"
    ADDS = "add|r?sub|cat|stack|lerp"
    SUMS = r"(nan)?sum|trace|(convolution|\w+_norm|embedding_dense)_backward"
    AVERAGES = "(nan)?mean"
    MULTIPLIES = r"(add|badd)?b?mm|(add)?mv|v?dot|convolution|_softmax_backward_data"
    EXPONENTIATES = r"exp|_(safe_)?softmax|sin|cos"
    NORMALIZES = r"addcdiv|_fused_(adam|adagrad)w?"  # what was mere noise becomes a whole step
    UNKNOWN = "a line"


# Those that rounding can move by any amount: they choose, divide, or solve.
_SENSITIVE = re.compile(
    r"arg|max|min|sort|topk|median|mode|kthvalue|sign|sgn|floor|ceil|round|trunc|frac|mod|remain"
    r"|div|recipro|sqrt|log|pow|tan$|atan|acos|asin|angle|linalg|chol|inverse|solve|where|mask|index"
    r"|gather|scatter|threshold|relu|hard|clamp|abs|l1|heavi|quant|_fused|norm|var|std|sampler|eig"
)
# Their numbers are only bounds or fillers, which may well have no effect.
_SELECTS = re.compile(r"clamp|clip|masked_fill|where|nan_to_num|threshold|full|fill|scalar_tensor")
_SOFTMAX = re.compile(r"_(safe_|log_)?softmax|_scaled_dot_product_\w+_attention(_for_cpu)?")
_ACTIVATION = re.compile(
    r"gelu|silu|mish|relu6?|leaky_relu|[cs]?elu|hardswish|softplus|tanh|sigmoid"
)


class Traits(NamedTuple):
    """What the comparison knows of a site."""

    name: object  # equal for two sites that compute the same from the same inputs
    spot: object  # equal for two sites that stand at about the same place in their programs
    effect: Effect
    is_sensitive: bool
    selects: bool
    is_activation: bool = False
    takes_angles: bool = False
    has_softmax: bool = False
    rescales: bool = False  # it may ignore a scale or a shift of its input


def _traits(site: Site) -> Traits:
    place, role = site.place, site.role
    op = (place.op or "").removeprefix("aten.").removesuffix("_") if role == "op" else role
    file = os.path.basename(place.stack[-1].rpartition(":")[0]) if place.stack else ""
    spot = place.module or site.on or file, place.phase
    if role == "line":
        return Traits((role, site.form, site.output), spot, Effect.UNKNOWN, True, False)
    bare = op.removeprefix("_foreach_")
    effect = next((each for each in Effect if re.fullmatch(each.value, bare)), Effect.KEEPS)
    effect = {"number": Effect.COPIES, "write": Effect.ADDS}.get(role, effect)
    is_sensitive = role != "op" or bool(_SENSITIVE.search(op.replace("softmax", "")))
    flags = is_sensitive, bool(_SELECTS.search(op)), bool(_ACTIVATION.fullmatch(op))
    takes_angles, has_softmax = op in ("sin", "cos", "polar"), bool(_SOFTMAX.fullmatch(op))
    rescales = has_softmax or op == "div" or op.endswith("_norm")
    return Traits((op, site.output), spot, effect, *flags, takes_angles, has_softmax, rescales)


def unit(bits: int) -> float:
    """Returns the typical error of one rounding to so many bits, and 0 for whole numbers."""
    return 0.4 * 2.0**-bits if bits else 0.0


def allowed(noise: float) -> float:
    """Returns the largest distance that rounding explains: the loss of a quarter of the digits."""
    return math.inf if noise >= BLURRED else max(4 * noise, 2 * float(noise**0.75))


class Rounding:
    """Knows each node's precision, which nodes are mere copies, and how errors pass through."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        by_site = [_traits(each) for each in graph.sites]
        self.traits = [by_site[each] for each in graph.site]
        units = [unit(significand_bits(each.dtype)) for each in graph.details]
        self.unit = [units[each] for each in graph.detail]
        self.source = list(range(len(graph)))
        """For a copy or a cast, the node that it was made from. For any other, itself."""
        lowered = [unit(each.bits) for each in graph.sites]
        special = {n for n, x in enumerate(by_site) if x.effect is Effect.COPIES or lowered[n]}
        for node in (n for n, site in enumerate(graph.site) if site in special):
            if self._is_copy(node):
                self.source[node] = self.source[made_from := graph.edges[graph.starts[node]]]
                self.unit[node] = max(self.unit[node], self.unit[made_from])
            self.unit[node] = max(self.unit[node], lowered[graph.site[node]])

    def _is_copy(self, node: int) -> bool:
        graph = self.graph
        if not self.copies_view(node) or graph.views_of(node) != [0]:
            return False
        [other] = graph.inputs(node)
        is_read = graph.detail_of(node).dtype and graph.detail_of(other).dtype
        return graph.size[node] == graph.size[other] or not is_read

    def copies_view(self, node: int) -> bool:
        """Tells whether a node only copies or casts some view of its input."""
        inputs = self.graph.inputs(node)
        if self.traits[node].effect is not Effect.COPIES or len(inputs) != 1:
            return False
        dtypes = {self.graph.detail_of(each).dtype for each in (node, *inputs)}
        # With no dtype, it is a copy to the host that had not yet arrived.
        return "" in dtypes or len(dtypes) == 1 or all(map(significand_bits, dtypes))

    @cached_property
    def origin(self) -> list[int]:
        """Is as `source`, but also looks through the copies of a view."""
        found = list(self.source)
        for node, traits in enumerate(self.traits):
            if traits.effect is Effect.COPIES and self.copies_view(node):
                found[node] = found[self.graph.inputs(node)[0]]
        return found

    def call(self, node: int) -> object:
        """Returns a node's op, spot and arguments."""
        return *self.traits[node][:2], self.graph.detail_of(node).arguments

    def use(self, reader: int, node: int) -> object:
        """Returns a reader's call, and which of its inputs are the node."""
        return self.call(reader), *(each == node for each in self.graph.inputs(reader))

    def uses(self, node: int) -> set[object]:
        return {self.use(each, node) for each in self.graph.readers(node)}

    @cached_property
    def calls(self) -> set[object]:
        return set(map(self.call, range(len(self.graph))))

    def is_swamped(self, node: int) -> bool:
        scale = self.graph.scale
        return scale[node] > _SWAMPS and any(
            scale[node] > _SWAMPS * scale[each] for each in self.graph.inputs(node)
        )

    def is_all_noise(self, node: int | None) -> bool:
        """Tells whether a node's terms cancel so far that its own op leaves no digit of it."""
        if node is None:
            return False
        node = self.source[node]
        if self.traits[node].effect is Effect.UNKNOWN:  # a line may merely scale its input down
            return False
        return self.unit[node] < HALF and self.estimate(node, self.unit) > BLURRED / 8

    def estimate_unseen(self, node: int, noise: Sequence[float]) -> float:
        """Works out the noise of a node that has no twin, and so will never be measured.

        A loop would multiply that at each turn, until it excused any distance. So later turns may
        lose only a third of the digits.
        """
        found = self.estimate(node, noise)
        if node in self.graph.first_turns:
            return found
        given = [noise[x] for x in self.graph.inputs(node) if self.graph.scale[x] > _ZERO]
        own = self.unit[node]
        return min(found, max(float(own ** (2 / 3)), math.hypot(max(given, default=0.0), own)))

    def estimate(self, node: int, noise: Sequence[float]) -> float:
        """Works out a node's noise from that of its inputs."""
        graph, own = self.graph, self.unit[node]
        if not (inputs := graph.inputs(node)):
            return own
        effect, scale, size = self.traits[node].effect, graph.scale, graph.size
        if effect is Effect.UNKNOWN:  # zeros have no digits to lose, whatever made them
            inputs = [each for each in inputs if scale[each] > _ZERO] or inputs
        worst = min(max([noise[each] for each in inputs]), 1.0)
        if effect is Effect.KEEPS or effect is Effect.COPIES or self.is_swamped(node):
            return math.hypot(worst, own)
        first, count = inputs[0], max(size[node], 1)
        if effect is Effect.ADDS:
            errors = [noise[each] * scale[each] for each in inputs]
            arguments = dict(graph.detail_of(node).arguments)
            if isinstance(factor := arguments.get("alpha", arguments.get("weight")), float):
                errors[-1] *= abs(factor)
            summed = max(errors) if len(errors) > 2 else math.hypot(*errors)
            is_lossy = summed > _CANCELS * worst * scale[node] or summed < worst * scale[node]
            return math.hypot(summed / scale[node] if is_lossy else worst, own)
        if effect is Effect.NORMALIZES and len(inputs) == 3:  # x + value * (y / z)
            value = dict(graph.detail_of(node).arguments).get("value")
            step = (
                abs(value if isinstance(value, float) else 1) * scale[inputs[1]] / scale[inputs[2]]
            )
            error = min(30 * max(noise[inputs[1]], noise[inputs[2]]), 1.0) * step
            return math.hypot(noise[first] * scale[first] / scale[node], error / scale[node], own)
        terms, gain = max(size[first] / count, 1.0), 1.0
        if effect is Effect.SUMS or effect is Effect.AVERAGES:
            gain = scale[first] / scale[node] * terms ** (0.5 if effect is Effect.SUMS else -0.5)
        elif effect is Effect.MULTIPLIES and len(inputs) > 1:
            is_conv = self.traits[node].name == ("convolution", 0)
            left, right = inputs[:2] if is_conv else inputs[-2:]
            worst, terms = min(max(noise[left], noise[right]), 1.0), 1.0
            if len(inputs) == 3:  # with a bias
                bias = inputs[2 if is_conv else 0]
                worst = max(worst, noise[bias] * scale[bias] / scale[node])
            gain = scale[left] * scale[right] / scale[node] * min(size[left], size[right]) ** 0.25
        elif effect is Effect.EXPONENTIATES:
            gain, terms = scale[first] if scale[first] < _SWAMPS else 1.0, 1.0
        elif effect is Effect.NORMALIZES:
            gain = 30.0 if worst > 2 * own else 1.0
        elif effect is Effect.UNKNOWN:
            gain = max([scale[each] for each in inputs if noise[each]], default=0) / scale[node]
            terms = max([size[each] for each in inputs]) / count
            if (
                count >= 16 and worst * gain < 0.1
            ):  # it is more than noise, and may be merely scaled
                gain = min(gain, 100.0)
        if terms > 64:  # a long sum, which half precision makes in float32
            own = max(own, min(own, unit(24)) * math.sqrt(terms) / 8)
        return math.hypot(worst * gain if gain > _CANCELS else worst, own)

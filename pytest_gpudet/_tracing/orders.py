"""Trace a difference back to the line that took its order from a set, or from addresses.

Such a line gives strings or objects, and the first array to differ may be made much later.
"""

from pytest_gpudet._tracing.origins import Flow


class Orders:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._pairs = flow, flow.pairs

    def behind(self, node: int) -> list[int]:
        """Return the nodes whose order reaches this one, the earliest first."""
        found, waiting, seen = [], [node], {node}
        while waiting:
            if self._begins(node := waiting.pop()):
                found.append(node)
            else:
                waiting += (new := [x for x in self._flow.causes(node) if x not in seen])
                seen.update(new)
        return sorted(found)

    def within(self, node: int) -> list[int]:
        """Return the earlier nodes that took an order from a set, in calls from this node's line.

        A callback may change what a trace cannot see, such as a layer's flags.
        """
        pairs, line = self._pairs, self._pairs.site(node).place.where
        earlier = (x for x in pairs.differing if x < node and "set" in pairs.traits(x))
        return [x for x in earlier if line in pairs.site(x).place.stack[:-1] and self._begins(x)]

    def _begins(self, node: int) -> bool:
        """Tell whether a node's statement made a difference of order out of equal inputs."""
        flow, pairs = self._flow, self._pairs
        has_set, role = "set" in pairs.traits(node), pairs.site(node).role
        if not (has_set or self.is_reordered(node) or pairs.dtype(node) == "native"):
            return False
        if role == "returned" or (role == "variable" and not flow.has_changed(node)):
            return False
        if pairs.is_source(node):
            return False
        # A line that goes through a set may only look its items up in a reordered dict.
        return all(has_set and self._is_table(each) for each in flow.inputs(node))

    def is_reordered(self, node: int) -> bool:
        """Tell whether a container has the same items in both runs."""
        mine = self._pairs.a.graph.detail_of(node).arguments
        theirs = self._pairs.b.graph.detail_of(self._pairs.in_b[node]).arguments
        return mine == theirs and dict(mine).get("members") is not None

    def _is_table(self, node: int) -> bool:
        is_large = not any(x for _, x in self._pairs.a.graph.detail_of(node).arguments)
        return self._pairs.dtype(node) == "dict" and (is_large or self.is_reordered(node))

"""Say which input is at fault where one op gives other rows, though its inputs have the same ones.

The rows are then combined in another way: by another mask, at other positions, or from a cache that
lacks some of them. The cause is where that input was made.
"""

from itertools import product

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.locating import rows
from pytest_gpudet._comparing.locating.findings import Finding, Relation, lines_of, relation
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH, Suspects
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._values.limits import MARGIN


def is_same_code(search: Search, finding: Finding) -> bool:
    """Tells whether both runs apply the same formula there, so that an input must be at fault."""
    if not finding.is_cut or finding.ends is None or finding.shows or search.is_certain(finding):
        return False
    if search.is_total(finding):
        return False
    a, b, (node, other) = search.a, search.b, finding.ends
    if a.spot(node) == b.spot(other):  # beside which a run may only join or store arrays
        sides = (a, finding.here, b), (b, finding.there, a)
        own = [(run, x) for run, nodes, y in sides for x in nodes if run.spot(x) not in y.spots]
        is_all_wrong = not (a.rows.shared[node] or b.rows.shared[other])
        if is_all_wrong and any(_combines_data(run, x) for run, x in own):
            return False
        return all(len(run.graph.inputs(x)) > 1 and len(run.call(x)) == 1 for run, x in own)
    return _is_often_right(search, finding.ends) and len(finding.here) == 1


def _combines_data(run: Suspects, node: int) -> bool:
    """Tells an op such as a product from one that applies a mask, or that starts a cache."""
    inputs = run.graph.inputs(node)
    is_data = all(run.graph.size[x] and not run.side.is_constant[x] for x in inputs)
    return is_data and not run.rows.is_rearranged(node)


def _is_often_right(search: Search, ends: tuple[int, int]) -> bool:
    """Two formulas are the same if they give the same rows for much of the data."""
    run, end = max(
        zip((search.a, search.b), ends, strict=True), key=lambda x: x[0].graph.size[x[1]]
    )
    return MARGIN * run.rows.shared[end] > run.rows.missing[end] > 0


def data(search: Search, finding: Finding) -> list[tuple[int, int]]:
    """Returns the pairs of inputs that hold data and are not equal."""
    a, b = search.a, search.b
    mine, theirs = (
        [x for x in run.given_to(nodes) if not run.side.is_constant[x]]
        for run, nodes in ((a, finding.here), (b, finding.there))
    )
    pairs = list(zip(mine, theirs, strict=False))
    if len(mine) != len(theirs) or max(map(len, finding[:2])) > 1:
        pairs = [
            (x, y)
            for x in mine
            for y in [y for y in theirs if rows.have_common(a.graph, x, b.graph, y)][:1]
        ]
    return [(x, y) for x, y in pairs if relation(a, x, b, y) is not Relation.EQUAL]


def selector(search: Search, finding: Finding) -> tuple[int, int] | None:
    """Returns the one input that is a mask, positions or a count. Either run may lack it."""
    a, b = search.a, search.b

    def constants(run: Suspects, nodes: tuple[int, ...], other: Suspects) -> list[int]:
        shared = [each for each in nodes if run.spot(each) in other.spots or each == nodes[-1]]
        return [each for each in run.given_to(shared) if run.side.is_constant[each]]

    def is_alike(node: int, other: int) -> bool:
        are_zeros = not (a.graph.exact[node].any() or b.graph.exact[other].any())  # of any size
        return are_zeros or relation(a, node, b, other) is Relation.EQUAL

    mine, theirs = constants(a, finding.here, b), constants(b, finding.there, a)
    unequal = [x for x in mine if not any(is_alike(x, y) for y in theirs)]
    others = [y for y in theirs if not any(is_alike(x, y) for x in mine)]
    # Where sizes differ, so must the values. Where they do not, that is evidence.
    for node, other in product(unequal, others):
        if a.graph.size[node] == b.graph.size[other] and a.spot(node) == b.spot(other):
            return node, other
    # So are rows that the other run lacks. Integers, such as labels, have none to compare.
    unequal.sort(key=lambda each: bool(a.rows.missing[each]))
    others.sort(key=lambda each: bool(b.rows.missing[each]))
    return (unequal[-1], others[-1] if others else NONE) if unequal else None


def guessed(search: Search, finding: Finding) -> Finding:
    """Blames an input of a single op where no experiment is needed to choose it."""
    if finding.is_cut and finding.shows and finding.here:
        origin = _in_own_code(search.a, finding.here[-1])
        return finding if origin == finding.here[-1] else finding._replace(here=(origin,))
    if not is_same_code(search, finding):
        return _of_own_lines(search, finding) if finding.is_cut else finding
    if len(finding.here) > 1:
        return finding
    a, b, pairs = search.a.graph, search.b.graph, data(search, finding)
    unrelated = [(x, y) for x, y in pairs if not rows.have_common(a, x, b, y)]
    is_comparable = all(
        rows.width(a, x) == rows.width(b, y) and rows.is_complete(a, x) and rows.is_complete(b, y)
        for x, y in unrelated
    )
    if len(unrelated) == 1 < len(pairs) and is_comparable:
        return blamed(search, finding, unrelated[0])
    if len(pairs) == 1 and a.detail_of(finding.here[0])[2] == b.detail_of(finding.there[-1])[2]:
        return blamed(search, finding, selector(search, finding) or pairs[0])
    positions = [each for each in pairs if _is_of_positions(search.a, each[0], finding.here[0])]
    if len(pairs) == 2 == len(a.inputs(finding.here[0])) and len(positions) == 1:
        return blamed(search, finding, positions[0])
    return finding


def _is_of_positions(run: Suspects, node: int, reader: int) -> bool:
    """Tells whether an array is shared between samples or heads, or owes nothing to the tokens."""
    graph = run.graph
    if graph.size[node] < graph.size[reader]:
        is_broadcast = rows.width(graph, node) in ((), (1,), rows.width(graph, reader))
        return is_broadcast and not run.weights(reader)
    return all(graph.site_of(each).role != "given" for each in graph.ancestors([node]))


def _of_own_lines(search: Search, finding: Finding) -> Finding:
    """Keeps the ops that only this run has, or the count that divides a total if that differs."""
    a, b = search.a, search.b
    if finding.ends is not None and a.graph.size[finding.ends[0]] == 1:
        given = (x for x in a.given_to(finding.here) if a.side.is_constant[x])
        counts = [x for x in given if a.graph.size[x] == 1 and not a.is_matched[x]]
        if counts and not a.side.is_input[counts[0]]:
            return blamed(search, finding, (counts[0], NONE))
    # Of the ops that only this run has, one that passes on wrong rows has not made them.
    here = finding.here
    if not finding.there:
        here = tuple(each for each in here if not a.rows.has_moved(each)) or here
    own = tuple(each for each in here if a.spot(each) not in b.spots)
    lacking = tuple(each for each in finding.there if not a.executes(b.spot(each)))
    if not own and lacking and all(_combines_data(b, each) for each in lacking):
        return Finding((), lacking, is_guess=True)
    own = own or here
    if (ends := finding.ends) is None or _is_often_right(search, ends):
        return finding._replace(here=own)
    # A formula that is wrong for all its rows is a change like any other, however they are batched.
    is_joined = a.graph.size[ends[0]] == b.graph.size[ends[1]]
    return finding._replace(here=own, is_cut=is_joined or len(own) == 1, is_guess=True)


def may_lack_rows(search: Search, finding: Finding, node: int) -> bool:
    """Tells a cache or a table of positions from the rows that are being computed."""
    a, size = search.a, search.a.graph.size[finding.here[-1]]
    if a.graph.size[node] > size:
        return a.rows.is_rearranged(a.source(node))
    return a.graph.size[node] < size and node in a.given_to(finding.here[-1:])


def blamed(search: Search, finding: Finding, given: tuple[int, int] | None) -> Finding:
    """Moves a finding to where an input was made: the last op that the runs do not share."""
    if given is None:
        return finding
    a, b, (node, other) = search.a, search.b, given
    lines, has_right_rows = lines_of(finding, a.graph, b.graph)[0], False
    for _ in range(LONGEST_STRETCH):
        node, other = a.source(node), other if other == NONE else b.source(other)
        if other != NONE and a.line(node) == b.line(other):
            has_right_rows |= a.is_matched[node] and not a.rows.is_rearranged(node)
            unequal = _unequal_inputs(a, node, b, other)
        elif other != NONE and (count := _one_count(a, node, b, other)):
            unequal = [count]
        elif deepest_line(a.graph.site_of(node).place) in lines:  # the op has only prepared it
            unequal = [(x, NONE) for x in a.graph.inputs(node)[:1]]
        else:
            break
        if not unequal:
            break
        node, other = max(unequal, key=lambda each: a.side.is_constant[each[0]])
    if has_right_rows and not a.side.is_constant[node]:
        return finding  # both runs compute those rows, so the op has been given the wrong ones
    node = _in_own_code(a, node)
    if (a.side.is_constant[node] or a.side.is_input[node]) and not is_own(a, node):
        return _of_given(a, finding, given[0])
    name = a.graph.input_name(finding.here[-1], given[0])
    there = () if other == NONE else (_in_own_code(b, other),)
    return Finding((node,), there, shows=finding.ends, through=name, is_cut=True)


def _unequal_inputs(a: Suspects, node: int, b: Suspects, other: int) -> list[tuple[int, int]]:
    pairs = zip(a.graph.inputs(node), b.graph.inputs(other), strict=False)
    return [(x, y) for x, y in pairs if relation(a, x, b, y) is not Relation.EQUAL]


def _one_count(a: Suspects, node: int, b: Suspects, other: int) -> tuple[int, int] | None:
    """Returns the inputs of the same op on two lines, if they differ only in a single number."""
    if not a.side.is_constant[node] or a.side.op[node] != b.side.op[other]:
        return None
    unequal = _unequal_inputs(a, node, b, other)
    return unequal[0] if len(unequal) == 1 == a.graph.size[unequal[0][0]] else None


def of_edges(search: Search, mine: tuple[int, int], theirs: tuple[int, int | None]) -> Finding:
    """Blames an input that is known to be at fault, by each run's op and its position there."""
    graph, (node, position), (other, its_position) = search.a.graph, mine, theirs
    given = graph.inputs(node)[position]
    its = NONE if its_position is None else search.b.graph.inputs(other)[its_position]
    finding = Finding((node,), (other,), position, (node, other), is_cut=True)
    if graph.site_of(source := search.a.source(given)).role == "write":
        if (write := _last_write(search, source, its)) is None:
            return finding
        found = Finding((write,), (), shows=finding.ends, is_cut=True)
    elif not (found := blamed(search, finding, (given, its))).shows:
        return finding
    return found._replace(through=graph.site_of(node).names[position])


def _last_write(search: Search, buffer: int, other: int) -> int | None:
    """One buffer may hold both keys and values, so this looks for rows like the other run's.

    Slices of a wider array, as values often are, have no rows in common with anything.
    """
    a, written = search.a, search.a.written(buffer) if other != NONE else []
    alike = [x for x in written if rows.have_common(a.graph, x, search.b.graph, other)]
    return max(alike or [x for x in written if not a.rows.shared[x]], default=None)


def _of_given(run: Suspects, finding: Finding, node: int) -> Finding:
    """Names an input that no line of the run has made, if it comes from an array that was given."""
    graph, inputs = run.graph, run.graph.inputs(finding.here[-1])
    is_given = any(graph.site_of(each).role == "given" for each in graph.ancestors([node]))
    if is_given and len(finding.here) == 1 and node in inputs:
        return finding._replace(input=inputs.index(node))
    return finding


def is_own(run: Suspects, node: int) -> bool:
    """Tells whether one of the user's own lines made a node, and did not merely read it first."""
    site = run.graph.site_of(node)
    is_made = site.role == "op" or site.place.op == "torch.tensor"
    return is_made and site.place.stack[-1:] == (site.place.where,)


def _in_own_code(run: Suspects, node: int) -> int:
    """A library often reworks a mask or positions that it is given. Returns the one given."""
    made_from = run.graph.ancestors([node]) if run.side.is_constant[node] else ()
    return max((each for each in made_from if is_own(run, each)), default=node)

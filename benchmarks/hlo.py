"""Count what a compiled program asks of a GPU, from the text of its optimised HLO."""

import re
from collections import Counter
from collections.abc import Sequence

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_OPERATION = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_COLLECTIVE = re.compile(r"all-|collective-|ragged-all|reduce-scatter|send|recv")
# These only name a buffer. Everything else counts, be it a kernel, a copy or a library call.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}


def count_work(hlo: str, calls: int = 1, iterations: Sequence[int] = ()) -> Counter[str]:
    """The "launches", "waits" of the host and "collectives" in so many calls of a program.

    `iterations` has the totals of its nested loops of run-time length, from the outermost in.
    """
    found = _COMPUTATION.findall(hlo)
    computations = {name: body.splitlines() for _, name, body in found}
    work: Counter[str] = Counter()
    met = []

    def visit(name: str, times: int, depth: int) -> None:
        for line in computations[name]:
            operation = _OPERATION.search(line)[1]
            if operation == "while":
                visit_loop(line, times, depth)
            elif operation in ("conditional", "call"):
                raise ValueError(f"{name} has a {operation}, whose work is not counted")
            elif operation not in _FREE and not operation.endswith("-done"):
                work["launches"] += times
                work["collectives"] += times * bool(_COLLECTIVE.match(operation))

    def visit_loop(line: str, times: int, depth: int) -> None:
        body, condition = (
            re.search(rf"{part}=%([\w.-]+)", line)[1] for part in ("body", "condition")
        )
        if static := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
            visit(body, times * int(static[1]), depth)  # The host counts, and skips the condition.
            return
        met.append(depth)
        if met != list(range(len(iterations)))[: len(met)]:
            raise ValueError("the program has a loop of run-time length that was not expected")
        tests = iterations[depth] + times
        work["waits"] += tests
        visit(condition, tests, depth)
        visit(body, iterations[depth], depth + 1)

    visit(next(name for entry, name, _ in found if entry), calls, 0)
    return work

"""The programs that a public call would run on a card, caught in JAX while it runs on a CPU."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax import lax
from jax._src import pjit
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.stages import Compiled, Lowered, Traced

from sgd_vce.codegen.launch import list_sources
from sgd_vce.codegen.writer import count_scan_operands
from sgd_vce.core.jax_internals import evaluate, walk_equations

from .h100 import compile_for_h100

# The loops and branches around a computation, from the outside in. "while" is a loop's body, and
# a number is that branch of a `cond`. Loops of a fixed length are left out.
Place = tuple[str | int, ...]

_CARD_SPEED = 1000  # about how many times as fast as one core of a CPU

# Its value is a part of every cache's key, so what was compiled outside it is traced again.
_fresh_caches = jax.make_user_context()


class Program(NamedTuple):
    """A traced program, which of its arguments it may overwrite, and JAX's mode for it."""

    jaxpr: ClosedJaxpr
    donated: tuple[bool, ...]
    x64: bool

    @classmethod
    def from_traced(cls, traced: Traced) -> "Program":
        donated = tuple(argument.donated for argument in jax.tree.leaves(traced.args_info))
        return cls(traced.jaxpr, donated, jax.config.jax_enable_x64)

    def has_kernel(self) -> bool:
        return bool(list_sources(self.jaxpr))

    def has_loop(self) -> bool:
        """Whether it has a loop whose length depends on its numbers."""
        return any(x.primitive.name == "while" for x in walk_equations(self.jaxpr.jaxpr))

    def compile(self) -> Compiled:
        """The program for an H100."""
        donated = np.flatnonzero(self.donated).tolist()
        jitted = jax.jit(jaxpr_as_fun(self.jaxpr), donate_argnums=donated)
        with jax.enable_x64(self.x64):
            return compile_for_h100(jitted, *self.jaxpr.in_avals)


class Call(NamedTuple):
    """One run of a program."""

    program: Program
    arguments: list[Any]

    def count_visits(self) -> Counter[Place]:
        """How often each place in the program runs, found by running it on the CPU."""
        visits: Counter[Place] = Counter({(): 1})
        if _has_control_flow(self.program.jaxpr):
            run = partial(_run_counting, visits, (), self.program.jaxpr)
            with jax.enable_x64(self.program.x64), jax.default_device("cpu"):
                jax.block_until_ready(jax.jit(run)(*self.arguments))
                jax.effects_barrier()
        return visits


class _Caught(BaseException):
    """It stops a call, and passes through the engine's own handlers."""


def catch_programs(call: Callable[[], Any], is_last: Callable[[Program], bool]) -> list[Program]:
    """The programs that `call` lowers ahead of time. It stops at the last, which never runs."""
    programs: list[Program] = []
    lower = Traced.lower

    def catch(traced: Traced, **options: Any) -> Lowered:
        programs.append(Program.from_traced(traced))
        if is_last(programs[-1]):
            raise _Caught
        return lower(traced, **options)

    try:
        with _fresh_caches(object()), mock.patch.object(Traced, "lower", catch):
            call()
    except _Caught:
        return programs
    raise RuntimeError("the call ended, and had not lowered the program that was wanted")


def record_calls(call: Callable[[], Any]) -> list[Call]:
    """Every program that a second, warm `call` would run on a card, with its arguments."""
    calls: list[Call] = []

    def record(program: Program, arguments: Any) -> None:
        if jax.config.jax_default_device != "cpu":  # which is how `on_host` keeps work off a card
            # A donated argument is about to be overwritten.
            pairs = zip(arguments, program.donated, strict=True)
            calls.append(Call(program, [np.array(x) if donated else x for x, donated in pairs]))

    with _imitate_card(), _watch_jitted(record), _watch_compiled(record), _fresh_caches(object()):
        call()
        calls.clear()
        call()
    return calls


@contextmanager
def _imitate_card() -> Iterator[None]:
    """Make the engine cut a run into the calls that it would make on a card."""
    clock = time.perf_counter
    with (
        jax.default_device(jax.local_devices(backend="cpu")[0]),
        # The engine sizes each call by the time that the last one took.
        mock.patch.object(time, "perf_counter", lambda: clock() / _CARD_SPEED),
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
    ):
        yield


@contextmanager
def _watch_jitted(record: Callable[[Program, Any], None]) -> Iterator[None]:
    """Report each call of a jitted function, which includes each operation outside `jit`."""
    run = pjit._pjit_call_impl_python

    def watch(*arguments: Any, **params: Any) -> Any:
        program = Program(params["jaxpr"], params["donated_invars"], jax.config.jax_enable_x64)
        record(program, arguments)
        return run(*arguments, **params)

    jax.clear_caches()  # A call that JAX remembers never reaches Python.
    with (
        mock.patch.object(pjit, "_pjit_call_impl_python", watch),
        mock.patch.object(pjit, "_get_fastpath_data", return_value=None),
    ):
        yield


@contextmanager
def _watch_compiled(record: Callable[[Program, Any], None]) -> Iterator[None]:
    """Report each call of a program that is compiled ahead of time."""
    programs: dict[Lowered | Compiled, Program] = {}
    lower, compile_lowered, run = Traced.lower, Lowered.compile, Compiled.__call__

    def watch_lower(traced: Traced, **options: Any) -> Lowered:
        lowered = lower(traced, **options)
        programs[lowered] = Program.from_traced(traced)
        return lowered

    def watch_compile(lowered: Lowered, *arguments: Any, **options: Any) -> Compiled:
        compiled = compile_lowered(lowered, *arguments, **options)
        programs[compiled] = programs[lowered]
        return compiled

    def watch_run(compiled: Compiled, *arguments: Any, **named: Any) -> Any:
        record(programs[compiled], jax.tree.leaves((arguments, named)))
        return run(compiled, *arguments, **named)

    with (
        mock.patch.object(Traced, "lower", watch_lower),
        mock.patch.object(Lowered, "compile", watch_compile),
        mock.patch.object(Compiled, "__call__", watch_run),
    ):
        yield


def _has_control_flow(closed: ClosedJaxpr) -> bool:
    """Whether the trace has a branch, or a loop whose length depends on its numbers."""
    return any(x.primitive.name in ("while", "cond") for x in walk_equations(closed.jaxpr))


def _run_counting(visits: Counter[Place], place: Place, closed: ClosedJaxpr, *inputs: Any) -> list:
    """The trace's results. Each turn of a loop and each branch taken is added to `visits`."""

    def enter(step: str | int, inner: ClosedJaxpr, *operands: Any) -> list:
        jax.debug.callback(partial(visits.update, [(*place, step)]), ordered=True)
        return _run_counting(visits, (*place, step), inner, *operands)

    def run_while(operands: list, params: dict) -> list:
        m = params["cond_nconsts"]
        n = m + params["body_nconsts"]
        return lax.while_loop(
            lambda state: jaxpr_as_fun(params["cond_jaxpr"])(*operands[:m], *state)[0],
            lambda state: enter("while", params["body_jaxpr"], *operands[m:n], *state),
            operands[n:],
        )

    def run_scan(operands: list, params: dict, fixed: int, carried: int) -> list:
        def turn(state: list, rows: list) -> tuple[list, list]:
            results = _run_counting(
                visits, place, params["jaxpr"], *operands[:fixed], *state, *rows
            )
            return results[:carried], results[carried:]

        state, rows = operands[fixed : fixed + carried], operands[fixed + carried :]
        state, stacks = lax.scan(turn, state, rows, params["length"], params["reverse"])
        return [*state, *stacks]

    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        operands = evaluate([], known, equation.invars)
        if name == "while":
            results = run_while(operands, params)
        elif name == "cond":
            branches = [partial(enter, k, branch) for k, branch in enumerate(params["branches"])]
            results = lax.switch(operands[0], branches, *operands[1:])
        elif name == "jit":
            results = _run_counting(visits, place, params["jaxpr"], *operands)
        elif name == "scan":
            results = run_scan(operands, params, *count_scan_operands(equation))
        else:
            results = evaluate([equation], known, equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return evaluate([], known, jaxpr.outvars)

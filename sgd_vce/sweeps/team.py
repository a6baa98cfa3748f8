"""Processes that run one sweep together, through the key-value store of `jax.distributed`.

They exchange little, and seldom, so they need no collectives and no shared file system.
"""

import atexit
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import NoReturn, TypeVar

import jax

from ..core import inputs
from ..core.unstable import distributed_client

Value = TypeVar("Value")

_FOREVER_MS = 2**31 - 1  # The watch on the other processes ends a wait, not a timeout.
_RESUME = "start all the processes again, and they resume from the stored blocks"
_ENDED = b"sgd_vce: this process has ended"
_exchanges = count()


class SweepError(RuntimeError):
    """A sweep had to stop, although its input was valid. The work that it stored is intact."""


_ERRORS = (ValueError, SweepError)


@dataclass(frozen=True)
class Team:
    """The processes that share a sweep. `connect` makes one, and `Team()` is this process alone.

    Only process 0 reads and writes the sweep's folder.

    Attributes:
        size: how many processes there are.
        rank: this process's number, from 0.
        timeout: the seconds of silence after which a process counts as lost.
        leads: whether this is process 0.
    """

    size: int = 1
    rank: int = 0
    timeout: float = 30

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: range, rank: int | None = None) -> range:
        rank = self.rank if rank is None else rank
        return items[len(items) * rank // self.size : len(items) * (rank + 1) // self.size]

    def each(self, action: Callable[[], bytes | None]) -> list[bytes]:
        """Run the action on every process, and give all every result, or the first error."""
        if self.size == 1:
            return [action() or b""]
        try:
            outcome = bytes([len(_ERRORS)]) + (action() or b"")
        except _ERRORS as error:
            outcome = bytes([isinstance(error, SweepError)]) + str(error).encode()
        outcomes = self.gather(outcome, to_all=True)
        for rank, outcome in enumerate(outcomes):
            if outcome[0] < len(_ERRORS):
                origin = "" if rank == self.rank else f"on process {rank}, "
                raise _ERRORS[outcome[0]](origin + outcome[1:].decode())
        return [outcome[1:] for outcome in outcomes]

    def agree(self, action: Callable[[], Value]) -> Value:
        """This process's own result, unless the action fails on any."""
        own: list[Value] = []
        self.each(lambda: own.append(action()))
        return own[0]

    def leader(self, action: Callable[[], bytes | None]) -> bytes:
        """Run the action on process 0, and give every process its result or its error."""
        return self.each(action if self.leads else bytes)[0]

    def gather(self, value: bytes, to_all: bool = False) -> list[bytes]:
        """Every process's value, on process 0 or on all."""
        if self.size == 1:
            return [value]
        client, tag = distributed_client(), f"sgd_vce/{next(_exchanges)}"
        senders = range(self.size if to_all or self.leads else 0)
        try:
            client.key_value_set_bytes(f"{tag}/{self.rank}", value)
            values = [
                client.blocking_key_value_get_bytes(f"{tag}/{rank}", _FOREVER_MS)
                for rank in senders
            ]
            if _ENDED in values:
                _leave(f"process {values.index(_ENDED)} has ended before the others")
            client.wait_at_barrier(tag, _FOREVER_MS)
            client.key_value_delete(f"{tag}/{self.rank}")
        except jax.errors.JaxRuntimeError:
            _leave("process 0 has stopped, or cannot be reached")
        return values

    def _end_together(self) -> None:
        """Wait for the others, however long they work on. JAX would abort them after 5 minutes."""
        if jax.distributed.is_initialized():
            client, tag = distributed_client(), f"sgd_vce/{next(_exchanges)}"
            with suppress(jax.errors.JaxRuntimeError):
                client.key_value_set_bytes(f"{tag}/{self.rank}", _ENDED)
                while len(client.key_value_dir_get_bytes(tag)) < self.size:
                    time.sleep(0.2)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """End this process with one clear line if another stops, before JAX aborts it."""
        if self.size == 1:
            yield
            return
        self.gather(b"")
        finished = threading.Event()
        watch = threading.Thread(target=self._watch, args=(finished,), daemon=True)
        watch.start()
        try:
            yield
        finally:
            finished.set()
            watch.join()

    def _watch(self, finished: threading.Event) -> None:
        """Process 0 listens for the others' pulses, and they for its."""
        client, pulses = distributed_client(), dict[str, str]()
        heard = dict.fromkeys(range(1, self.size) if self.leads else [0], time.monotonic())
        while not finished.wait(self.timeout / 10):
            try:
                client.key_value_set(f"sgd_vce/pulse/{self.rank}", str(time.monotonic()), True)
                latest = dict(client.key_value_dir_get("sgd_vce/pulse"))
            except jax.errors.JaxRuntimeError:
                _leave("process 0 has stopped, or cannot be reached")
            for rank in heard:
                if latest.get(key := f"sgd_vce/pulse/{rank}") != pulses.get(key):
                    heard[rank] = time.monotonic()
                if time.monotonic() - heard[rank] > self.timeout:
                    _leave(f"process {rank} has stopped: it was silent for {self.timeout:g} s")
            pulses = latest


def _leave(reason: str) -> NoReturn:
    """An orderly exit would wait for the process that is gone."""
    os.write(2, f"sgd-vce: {reason}; {_RESUME}\n".encode())
    os._exit(1)


def connect(
    coordinator: str,
    processes: int,
    process_id: int,
    *,
    bind: str | None = None,
    timeout: float = 30,
    wait: float = 300,
) -> Team:
    """Join the other processes of a sweep. Call it once, before JAX computes anything.

    Args:
        coordinator: "host:port" of process 0.
        processes: how many there are.
        process_id: this one's number, from 0.
        bind: the "host:port" on which process 0 listens. By default, `coordinator`.
        timeout: the seconds of silence after which a process counts as lost.
        wait: the seconds that the others have to start. If one is still missing then, or on Ctrl-C,
            this process exits, because JAX cannot cancel a connection.

    Returns:
        The `Team` to pass to `sweep`.

    Raises:
        ValueError: if an address or a number is malformed.
        SweepError: if the connection fails, as when the port is in use.
    """
    bind = coordinator if bind is None else bind
    for name, address in ("coordinator", coordinator), ("bind", bind):
        match = re.fullmatch(r"\S+:(\d+)", str(address))
        if not match or not 0 < int(match[1]) < 2**16:
            raise ValueError(f"{name} is {inputs.brief(address)}; give host:port")
    processes = inputs.whole_number("processes", processes, 1, 2**16)
    process_id = inputs.whole_number("process_id", process_id, 0, processes - 1)
    timeout = float(inputs.scalar("timeout", timeout, least=1))
    wait = float(inputs.scalar("wait", wait, least=1))
    # The first would open more ports, and the second would swallow SIGTERM.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.config.update("jax_enable_preemption_service", False)

    def join() -> None:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=bind,
            heartbeat_timeout_seconds=int(3 * timeout),
            initialization_timeout=int(wait) + 60,  # At this one, JAX aborts.
        )

    try:
        _in_background(join).result(wait)
    except TimeoutError:
        _leave(f"not all {processes} processes came to {coordinator} within {wait:g} s")
    except KeyboardInterrupt:
        _leave("interrupted while waiting for the other processes")
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise SweepError(f"cannot join at {coordinator}: {reason}; is its port free?") from None
    jax.local_devices()  # The processes start their back ends together.
    team = Team(processes, process_id, timeout)
    atexit.register(team._end_together)
    return team


def _in_background(action: Callable[[], None]) -> Future:
    """Python handles no signal while its main thread is in a call to JAX."""
    outcome: Future = Future()

    def run() -> None:
        try:
            action()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome

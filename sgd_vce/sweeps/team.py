"""Processes that run one sweep together, through the key-value store of `jax.distributed`.

They exchange little, and seldom, so they need no collectives and no shared file system.
"""

import atexit
import json
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax

from ..core import inputs
from ..core.jax_internals import get_distributed_client
from ..store.blocks import Arrays, pack, unpack
from ..store.folder import SweepError

Value = TypeVar("Value")

_FOREVER_MS = 2**31 - 1  # The watch on the other processes ends a wait, not a timeout.
_RESUME = "start all the processes again, and they resume from the stored blocks"
_LEADER_LOST = "process 0 has stopped, or cannot be reached"
_ENDED = b"sgd_vce: this process has ended"
_ERRORS = {"ValueError": ValueError, "SweepError": SweepError}
_DONE = "done"
# Every process makes its exchanges in the same order, so these counts give them the same tags.
_exchanges, _orders = count(), count()


class Message(NamedTuple):
    header: dict[str, Any]  # plain JSON
    arrays: Arrays


Perform = Callable[[str, Message], Message]


@dataclass(frozen=True)
class Team:
    """The processes that share a sweep. `connect` makes one, and `Team()` is this process alone.

    Process 0 plans the sweep, and it alone reads and writes the folder.

    Attributes:
        size: how many processes there are.
        rank: this process's number, from 0.
        timeout: the seconds of silence after which a process counts as lost.
        devices: this process's share of its machine's cards, or None if it has them all.
        leads: whether this is process 0.
    """

    size: int = 1
    rank: int = 0
    timeout: float = 30
    devices: tuple[jax.Device, ...] | None = None

    @property
    def leads(self) -> bool:
        """Whether this is process 0, which plans the sweep and stores it."""
        return self.rank == 0

    def share(self, items: range, rank: int) -> range:
        """Return one process's equal share of the items."""
        return items[len(items) * rank // self.size : len(items) * (rank + 1) // self.size]

    def agree(self, action: Callable[[], Value]) -> Value:
        """Run the action on every process, and return its result here unless it fails on any."""
        if self.size == 1:
            return action()
        values = []
        outcome = _attempt(lambda: values.append(action()))
        self._read(self.gather(outcome, to_all=True))
        return values[0]

    def order(self, task: str, orders: list[Message], perform: Perform) -> list[Message]:
        """On process 0: have each process perform the task with its order, and return replies."""
        if self.size == 1:
            return [perform(task, orders[0])]
        self._scatter([_encode(task, order) for order in orders[1:]])
        return self._read(self.gather(_attempt(partial(perform, task, orders[0]))))

    def dismiss(self, last: Message) -> None:
        """On process 0: end the others' `follow`, which returns this."""
        self._scatter([_encode(_DONE, last)] * (self.size - 1))

    def follow(self, perform: Perform) -> Message:
        """On the others: perform process 0's orders, until it dismisses them or fails."""
        while True:
            task, order = _decode(self._scatter([]))
            if task == _DONE:
                return order
            if task in _ERRORS:
                text = order.header["text"]
                origin = "" if text.startswith("on process") else "on process 0, "
                raise _ERRORS[task](origin + text)
            self.gather(_attempt(partial(perform, task, order)))

    @contextmanager
    def passing_on_errors(self) -> Iterator[None]:
        """On process 0: make the others' `follow` raise what the body raises."""
        try:
            yield
        except (ValueError, SweepError) as error:
            if self.size > 1:
                self._scatter([_encode_error(error)] * (self.size - 1))
            raise

    def _read(self, outcomes: list[bytes]) -> list[Message]:
        """Return each process's reply, or raise the first error among them."""
        replies = []
        for rank, (kind, reply) in enumerate(map(_decode, outcomes)):
            if kind in _ERRORS:
                origin = "" if rank == self.rank else f"on process {rank}, "
                raise _ERRORS[kind](origin + reply.header["text"])
            replies.append(reply)
        return replies

    def _scatter(self, values: list[bytes]) -> bytes:
        """Send process 0's values, one to each of the others, and there return that one."""
        client, tag = get_distributed_client(), f"sgd_vce/order/{next(_orders)}"
        try:
            for rank, value in enumerate(values, 1):
                client.key_value_set_bytes(f"{tag}/{rank}", value)
            self.gather(b"", to_all=True)  # It notices a process that has ended.
            if self.leads:
                return b""
            value = client.blocking_key_value_get_bytes(f"{tag}/{self.rank}", _FOREVER_MS)
            client.key_value_delete(f"{tag}/{self.rank}")
        except jax.errors.JaxRuntimeError:
            _leave(_LEADER_LOST)
        return value

    def gather(self, value: bytes, to_all: bool = False) -> list[bytes]:
        """Return every process's value, on process 0 or on all."""
        if self.size == 1:
            return [value]
        client, tag = get_distributed_client(), f"sgd_vce/{next(_exchanges)}"
        senders = range(self.size if to_all or self.leads else 0)
        try:
            client.key_value_set_bytes(f"{tag}/{self.rank}", value)
            values = [
                client.blocking_key_value_get_bytes(f"{tag}/{rank}", _FOREVER_MS)
                for rank in senders
            ]
            if _ENDED in values:
                _leave(f"process {values.index(_ENDED)} has ended before the others")
            # A value is deleted only once all have read it.
            client.wait_at_barrier(tag, _FOREVER_MS)
            client.key_value_delete(f"{tag}/{self.rank}")
        except jax.errors.JaxRuntimeError:
            _leave(_LEADER_LOST)
        return values

    def _end_together(self) -> None:
        """Wait at exit for the others, however long they work on."""
        # JAX would abort them after 5 minutes.
        if jax.distributed.is_initialized():
            client, tag = get_distributed_client(), f"sgd_vce/{next(_exchanges)}"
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
        """Send this process's pulse, and leave if one that it listens for stops."""
        client = get_distributed_client()
        pulses: dict[str, str] = {}
        # Process 0 listens for all the others, and they only for it.
        watched = range(1, self.size) if self.leads else [0]
        heard = dict.fromkeys(watched, time.monotonic())
        while not finished.wait(self.timeout / 10):
            try:
                client.key_value_set(f"sgd_vce/pulse/{self.rank}", str(time.monotonic()), True)
                latest = dict(client.key_value_dir_get("sgd_vce/pulse"))
            except jax.errors.JaxRuntimeError:
                _leave(_LEADER_LOST)
            for rank in heard:
                key = f"sgd_vce/pulse/{rank}"
                if latest.get(key) != pulses.get(key):
                    heard[rank] = time.monotonic()
                if time.monotonic() - heard[rank] > self.timeout:
                    _leave(f"process {rank} has stopped: it was silent for {self.timeout:g} s")
            pulses = latest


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
            raise ValueError(f"{name} is {inputs.abridge(address)}; give host:port")
    processes = inputs.as_whole_number("processes", processes, 1, 2**16)
    process_id = inputs.as_whole_number("process_id", process_id, 0, processes - 1)
    timeout = float(inputs.as_scalar("timeout", timeout, least=1))
    wait = float(inputs.as_scalar("wait", wait, least=1))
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
        _run_in_background(join).result(wait)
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
    visible = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")
    views = team.gather(repr(visible).encode(), to_all=True)
    devices = share_cards(jax.local_devices(), views, process_id)
    if devices:  # JAX claims most of a card's memory with the first array that it puts there.
        jax.config.update("jax_default_device", devices[0])
    return replace(team, devices=devices)


def share_cards(devices: list, views: list[bytes], rank: int) -> tuple | None:
    """Return one process's share of the cards that others see too, or None if none does.

    Two processes see the same cards if their `views` are equal.
    """
    sharing = [k for k, view in enumerate(views) if view == views[rank]]
    if devices[0].platform != "gpu" or len(sharing) == 1:
        return None
    if len(sharing) > len(devices):
        raise SweepError(
            f"{len(sharing)} processes share a machine with {len(devices)} of its cards; "
            "start one process for each card at most"
        )
    return tuple(devices[sharing.index(rank) :: len(sharing)])


def _run_in_background(action: Callable[[], None]) -> Future:
    """Start the action on a thread that cannot hold up an exit, and return its future."""
    # Python handles no signal while its main thread is in a call to JAX.
    outcome: Future = Future()

    def run() -> None:
        try:
            action()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _encode(kind: str, message: Message) -> bytes:
    """Return a message as bytes. Its kind is a task's name, an error's name or `_DONE`."""
    return json.dumps([kind, message.header]).encode() + b"\n" + pack(message.arrays)


def _decode(content: bytes) -> tuple[str, Message]:
    line, _, packed = content.partition(b"\n")
    kind, header = json.loads(line)
    return kind, Message(header, unpack(packed))


def _encode_error(error: Exception) -> bytes:
    kind = "SweepError" if isinstance(error, SweepError) else "ValueError"
    return _encode(kind, Message({"text": str(error)}, {}))


def _attempt(action: Callable[[], Message | None]) -> bytes:
    """Run the action, and return its reply or its error for other processes to read."""
    try:
        return _encode(_DONE, action() or Message({}, {}))
    except (ValueError, SweepError) as error:
        return _encode_error(error)


def _leave(reason: str) -> NoReturn:
    """End this process at once, with one line that says why."""
    os.write(2, f"sgd-vce: {reason}; {_RESUME}\n".encode())
    os._exit(1)  # An orderly exit would wait for the process that is gone.

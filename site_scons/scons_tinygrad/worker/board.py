"""What a job's phases tell each other. Each has a pipe to the worker's first process, which keeps what they post."""

import contextlib
import enum
import pickle
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Topic(enum.Enum):
    """Those in the plural are lists, with an item for each variant."""

    PROMISES = enum.auto()  # unlike the rest, by the name of the entry
    INTERFACES = enum.auto()  # as soon as the compile knows them, for the reference is waiting
    USES_WINOGRAD = enum.auto()  # in floats
    CALL_FORMS = enum.auto()
    TWIN = enum.auto()  # what runs on this machine in place of the target's kernels, or None
    PLANS = enum.auto()  # each is the reference's plan, and the known-good cases
    FAILURE = enum.auto()  # its message


class Board:
    """This one serves phases that run one after another in one process."""

    def __init__(self) -> None:
        self.posted: dict[Topic, bytes] = {}
        self._taken: dict[Topic, Any] = {}

    def post(self, topic: Topic, value: object) -> None:
        self.post_pickled(topic, pickle.dumps(value, protocol=5))

    def wait_for(self, topic: Topic) -> Any:
        """If the phase that posts it fails first, the whole job is killed."""
        if topic not in self._taken:
            self._taken[topic] = pickle.loads(self._pickled(topic))
        return self._taken[topic]

    def post_pickled(self, topic: Topic, data: bytes) -> None:
        self.posted[topic] = data

    def has(self, topic: Topic) -> bool:
        return topic in self.posted

    def _pickled(self, topic: Topic) -> bytes:
        return self.posted[topic]


class _Request(enum.Enum):
    POST = enum.auto()
    WAIT = enum.auto()
    LOOK = enum.auto()


class PipedBoard(Board):
    """A phase's end of its pipe."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._lock = pipe, threading.Lock()

    def post_pickled(self, topic: Topic, data: bytes) -> None:
        self._ask(_Request.POST, topic, lambda: self._pipe.send_bytes(data))

    def has(self, topic: Topic) -> bool:
        return self._ask(_Request.LOOK, topic, self._pipe.recv)

    def _pickled(self, topic: Topic) -> bytes:
        return self._ask(_Request.WAIT, topic, self._pipe.recv_bytes)

    def _ask(self, request: _Request, topic: Topic, then: Callable[[], Any]) -> Any:
        with self._lock:
            self._pipe.send((request, topic))
            return then()


class ServedBoard(Board):
    """The first process's end of all the pipes."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[Connection, Topic] = {}

    def serve(self, pipe: Connection) -> None:
        """Answers one request. It raises EOFError once the phase has ended."""
        request, topic = pipe.recv()
        if request is _Request.POST:
            self.post_pickled(topic, pipe.recv_bytes())
        elif request is _Request.LOOK:
            pipe.send(self.has(topic))
        else:
            self._waiting[pipe] = topic
        for waiter in [waiter for waiter, wanted in self._waiting.items() if self.has(wanted)]:
            with contextlib.suppress(OSError):  # it has died, which its exit status will tell
                waiter.send_bytes(self.posted[self._waiting.pop(waiter)])

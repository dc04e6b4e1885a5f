"""Messages between the session's process and the child. The two take turns to speak.

A message is pickled into a file in shared memory that has no name, and so cannot be left behind.
The socket carries only a few bytes that announce it, so a peer that hangs never blocks a sender.
"""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

# Shared memory beyond this, as for a model's weights, is given back once it has been read.
_KEPT_BYTES = 64 << 20


class Channel:
    def __init__(self, socket: int, memory: int) -> None:
        """Takes over both file descriptors."""
        os.set_blocking(socket, True)  # whatever `socket.setdefaulttimeout` says
        self.socket: Connection[Any, Any] = Connection(socket)
        self._memory = io.FileIO(memory, "r+")

    def send(self, message: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        head = pickle.dumps((pickled, [len(view) for view in views]))
        self._memory.seek(0)
        _transfer(self._memory.write, [memoryview(head), *views])
        self.socket.send(len(head))

    def receive(self) -> Any:
        """Raises EOFError or OSError if the other side has gone."""
        head = bytearray(self.socket.recv())
        self._memory.seek(0)
        _transfer(self._memory.readinto, [memoryview(head)])
        pickled, sizes = pickle.loads(head)
        buffers = [np.empty(size, np.uint8) for size in sizes]
        _transfer(self._memory.readinto, [buffer.data for buffer in buffers])
        if len(head) + sum(sizes) > _KEPT_BYTES:
            self._memory.truncate(0)
        return pickle.loads(pickled, buffers=buffers)

    def close(self) -> None:
        self.socket.close()
        self._memory.close()


def _transfer(move: Callable[[memoryview], int], views: Sequence[memoryview]) -> None:
    for view in views:
        while view:  # one system call moves at most 2 GiB
            if not (moved := move(view)):
                raise EOFError
            view = view[moved:]

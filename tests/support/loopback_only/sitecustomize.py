"""On PYTHONPATH, stops a process and its children from listening or connecting beyond loopback."""

import os
import sys

_LOCAL = ("127.0.0.1", "::1", "localhost", b"127.0.0.1", b"localhost")


def _audit(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else _LOCAL[0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in _LOCAL:
        # Written down too, since a library may swallow the error.
        with open(os.environ["ORT_TEST_NETWORK_LOG"], "a") as log:
            print(event, host, file=log)
        raise OSError(f"tests stay on this machine, and {host!r} is not on it")


sys.addaudithook(_audit)

"""The way into the probe's shared library: one function that takes a request as JSON."""

import contextlib
import ctypes
import json
import os


class ProbeError(Exception):
    """The probe cannot work here."""


class Library:
    def __init__(self) -> None:
        self.folder = os.path.dirname(os.path.dirname(__file__))
        self._library = ctypes.CDLL(os.path.join(self.folder, "libdltop_probe.so"))
        self._request = self._library.dltop_request
        self._request.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t]
        self._request.restype = ctypes.c_bool

    def address(self, symbol: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))

    def calibrate(self, name: str, arguments: object) -> None:
        """A request that carries addresses, each of which must be that of a live object."""
        self._send(name, arguments)

    def call(self, name: str, arguments: object) -> None:
        """Any other request."""
        self._send("probe", {name: arguments})

    def tell(self, name: str, arguments: object = None) -> None:
        """A request whose failure must not reach the program."""
        with contextlib.suppress(ProbeError):
            self.call(name, arguments)

    def _send(self, name: str, arguments: object) -> None:
        failure = ctypes.create_string_buffer(512)
        if not self._request(json.dumps({name: arguments}).encode(), failure, len(failure)):
            raise ProbeError(failure.value.decode(errors="replace"))

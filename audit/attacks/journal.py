"""What a search has computed, on disk, so that after a kill it soon gets back to where it was.

A search makes the same moves when it is sent the same results. Whether a patch fools the victim is always asked anew.
"""

import time
import zlib

from audit.results.journals import Entries, Journals

WRITE_EVERY = 15
"""Seconds. A shorter search leaves no file."""
_CHECKSUM_BYTES = 4


class Journal:
    """One search's results in order, each after a checksum of it and of its request. Without `journals`, none."""

    def __init__(self, journals: Journals | None, name: str) -> None:
        self._journals, self._name, self._is_replaying = journals, name, True
        self._offset, self._unwritten, self._written_at = 0, bytearray(), time.monotonic()

    def recall(self, request: bytes, size: int) -> bytes | None:
        """The next result, if it is whole and this request's. From the first that is not, there are no more."""
        if self._journals and self._is_replaying:
            stored = self._journals.read(self._name, self._offset, _CHECKSUM_BYTES + size)
            if stored == _entry(request, result := stored[_CHECKSUM_BYTES:]):
                self._offset += len(stored)
                return result
        self._is_replaying = False
        return None

    def add(self, request: bytes, result: bytes) -> None:
        if not self._journals:
            return
        self._unwritten += _entry(request, result)
        if time.monotonic() - self._written_at >= WRITE_EVERY:
            self._journals.write(Entries(self._name, self._offset, bytes(self._unwritten)))
            self._offset += len(self._unwritten)
            self._unwritten, self._written_at = bytearray(), time.monotonic()


def _entry(request: bytes, result: bytes) -> bytes:
    return zlib.crc32(request + result).to_bytes(_CHECKSUM_BYTES) + result

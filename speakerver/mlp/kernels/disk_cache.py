"""numba's on-disk cache, changed so that a corrupt file or a failed write is only a cache miss."""

import pickle
import zlib
from contextlib import suppress
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps


class _ChecksummedSerializer(CompileResultCacheImpl):
    """Adds a CRC-32 to each entry. Corrupt machine code still unpickles, and would crash the process."""

    def reduce(self, cres: CompileResult) -> tuple[int, bytes]:
        payload = dumps(super().reduce(cres))
        return zlib.crc32(payload), payload

    def rebuild(self, target_context: Any, entry: tuple[int, bytes]) -> CompileResult:
        checksum, payload = entry
        if zlib.crc32(payload) != checksum:
            raise ValueError(f"the cache entry does not match its CRC-32 {checksum:08x}")
        return super().rebuild(target_context, pickle.loads(payload))


class KernelCache(FunctionCache):
    """The compiled overloads of one function. The constructor raises RuntimeError if no directory is writable."""

    _impl_class = _ChecksummedSerializer

    def load_overload(self, sig: tuple[Any, ...], target_context: Any) -> CompileResult | None:
        """Return the overload for the signature `sig`, or None if it is missing or corrupt."""
        try:
            # The base method first imports all that numba can compile, SciPy included, which takes half a second.
            return self._load_overload(sig, target_context)
        except Exception:  # unpickling corrupt data can raise any exception
            with suppress(OSError):
                self.flush()  # resets the index, which `save_overload` reads
            return None

    def save_overload(self, sig: tuple[Any, ...], data: CompileResult) -> None:
        """Store the overload, unless the disk is full or a corrupt index could not be reset."""
        with suppress(Exception):
            super().save_overload(sig, data)

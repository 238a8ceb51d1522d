"""Reads pickles of containers and numeric arrays without running any code from them, NumPy's own included."""

import codecs
import mmap
import pickle
import tempfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from pipeline.utils.errors import FewshardError

BLOCK_BYTES = 2**20  # a longer string is memory-mapped from a temporary file


def _decode_bytes(value: Any) -> Any:
    """Decode `value` if it is binary, since Python 2 pickled its strings as bytes."""
    return str(value, "latin1") if isinstance(value, bytes | mmap.mmap) else value


class _DtypeProxy:
    """Replaces `numpy.dtype`, and accepts only booleans, integers and floats."""

    def __init__(self, code: Any, *_: Any) -> None:
        if not isinstance(code, str | bytes):
            raise pickle.UnpicklingError("it contains an array of records")
        self.value = np.dtype(_decode_bytes(code))
        if self.value.kind not in "biuf":
            raise pickle.UnpicklingError(f"it contains an array of {self.value}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(_decode_bytes(state[1]))


class _ArrayProxy:
    """Replaces `numpy.ndarray`, and builds a view of the pickled bytes."""

    value: np.ndarray

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran_order, data = state[-4:]
        self.value = _create_array(data, dtype, shape, "F" if is_fortran_order else "C")


def _create_array(data: bytes, dtype: _DtypeProxy, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype.value).reshape(shape, order=order)


# The globals that a pickle may reference, by top-level package and name, and what replaces them.
_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _DtypeProxy,
    ("numpy", "ndarray"): _ArrayProxy,
    ("numpy", "_reconstruct"): _ArrayProxy,
    ("numpy", "_frombuffer"): _create_array,
    ("numpy", "scalar"): lambda dtype, data: np.frombuffer(data, dtype.value).item(),
    ("_codecs", "encode"): lambda text, _: text.encode("latin1") if isinstance(text, str) else text,  # protocol 2
    ("__builtin__", "bytes"): lambda: b"",  # an empty array's data, under protocol 2
    ("collections", "OrderedDict"): OrderedDict,
}


class _RestrictedUnpickler(pickle._Unpickler):
    """Extends the pure-Python unpickler, since the C one keeps two or three copies of an array in memory."""

    read: Any
    append: Any
    stack: list[Any]

    def __init__(self, stream: IO[bytes], temporary_directory: Path | None) -> None:
        super().__init__(stream, encoding="bytes")
        self.temporary_directory = temporary_directory

    def _load_string(self, length_bytes: int, is_text: bool) -> None:
        size = int.from_bytes(self.read(length_bytes), "little")
        blocks: Iterable[bytes] = self._read_blocks(size)
        if size <= BLOCK_BYTES:
            data = b"".join(blocks)
            self.append(data.decode(errors="surrogatepass") if is_text else data)
            return
        if is_text:  # protocol 2 writes each byte of an array as one character
            blocks = (text.encode("latin1") for text in codecs.iterdecode(blocks, "utf-8"))
        with tempfile.TemporaryFile(dir=self.temporary_directory) as file:
            file.writelines(blocks)
            file.flush()
            self.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def _read_blocks(self, remaining_bytes: int) -> Iterator[bytes]:
        while remaining_bytes:
            block = self.read(min(remaining_bytes, BLOCK_BYTES))
            if not block:
                raise EOFError("it is truncated")
            remaining_bytes -= len(block)
            yield block

    def _load_tuple(self, opcode: int) -> None:
        """Load a tuple as a list, which is unhashable: hashing tuples with shared elements takes exponential time."""
        pickle._Unpickler.dispatch[opcode](self)  # type: ignore[arg-type]  # the stubs name the wrong class
        self.stack[-1] = list(self.stack[-1])

    dispatch = pickle._Unpickler.dispatch | {
        pickle.TUPLE[0]: partial(_load_tuple, opcode=pickle.TUPLE[0]),
        pickle.TUPLE2[0]: partial(_load_tuple, opcode=pickle.TUPLE2[0]),
        pickle.TUPLE3[0]: partial(_load_tuple, opcode=pickle.TUPLE3[0]),
        pickle.BINUNICODE[0]: partial(_load_string, length_bytes=4, is_text=True),
        pickle.BINSTRING[0]: partial(_load_string, length_bytes=4, is_text=False),
        pickle.BINBYTES[0]: partial(_load_string, length_bytes=4, is_text=False),
        pickle.BINBYTES8[0]: partial(_load_string, length_bytes=8, is_text=False),
        pickle.BYTEARRAY8[0]: partial(_load_string, length_bytes=8, is_text=False),
    }

    def find_class(self, module: str, name: str) -> Any:
        key = (module.partition(".")[0], name)
        if key not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it references {module}.{name}")
        return _ALLOWED_GLOBALS[key]


def _unwrap_proxies(value: Any, memo: dict[int, Any]) -> Any:
    """Convert the proxies and bytes in `value`. `memo` has the results by id, since an object may recur many times."""
    if isinstance(value, _ArrayProxy):
        return value.value
    if not isinstance(value, dict | list | tuple | bytes | mmap.mmap):
        return value
    if id(value) not in memo:
        if isinstance(value, dict):
            memo[id(value)] = {_unwrap_proxies(key, memo): _unwrap_proxies(item, memo) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            memo[id(value)] = [_unwrap_proxies(item, memo) for item in value]
        else:
            memo[id(value)] = _decode_bytes(value)
    return memo[id(value)]


def load_restricted_pickle(stream: IO[bytes], name: str, temporary_directory: Path | None = None) -> Any:
    """Load the dicts, lists, strings, numbers and numeric arrays in `stream`, and reject any other object.

    `name` identifies the file in errors. Large arrays are memory-mapped from files in `temporary_directory`.
    """
    if stream.read(64).lstrip().startswith(b"<"):
        raise FewshardError(f"{name} is an HTML page, which a server sent instead of the pickle. Download it again.")
    stream.seek(0)
    try:
        return _unwrap_proxies(_RestrictedUnpickler(stream, temporary_directory).load(), {})
    except OSError:  # a file system error, not a corrupt pickle
        raise
    except Exception as error:  # a corrupt pickle can raise nearly anything
        cause = str(error) or "it is truncated"
        raise FewshardError(f"{name} is not a valid pickle of numeric arrays: {cause}.") from None

"""Reading and writing `.npz` files. Nothing in one is ever unpickled."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from flashgcg.errors import InputError, first_line
from flashgcg.io.files import writing

Array = NDArray[Any]

MAX_BYTES = 2**30  # of one array, unpacked
_NAME_PAIRS = (("x", "y"), ("x_test", "y_test"), ("images", "labels"), ("arr_0", "arr_1"))
_CHANNELS = (1, 3, 4)
# What zipfile and numpy raise on a file that is cut short, encrypted or something else.
_DAMAGE = (ValueError, EOFError, RuntimeError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error)


def read_arrays(path: Path, *choices: tuple[str, ...]) -> list[Array]:
    """The arrays of the first choice of names that the file has, in upper or lower case."""
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            names = {name.lower(): name for name in archive.files} | {name: name for name in archive.files}
            for choice in choices:
                if all(name in names for name in choice):
                    return [_read_numbers(path, archive, names[name]) for name in choice]
            raise InputError(
                f"{path} holds the arrays {archive.files[:10]}. Name them {' and '.join(choices[0])}."
            )
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not an .npz file of numbers ({first_line(error)}). Write it with numpy.savez."
        ) from error


def _read_numbers(path: Path, archive: NpzFile, name: str) -> Array:
    entries = archive.zip.infolist() if archive.zip else []
    if any(entry.file_size > MAX_BYTES for entry in entries if entry.filename in (name, f"{name}.npy")):
        raise InputError(
            f"{name} in {path} is over the limit of {MAX_BYTES // 2**30} GB. Save fewer examples."
        )
    array = np.asarray(archive[name])
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} in {path} holds {array.dtype} values. Save it as plain numbers.")
    return array


def read_examples(path: Path) -> tuple[Array, Array]:
    """The inputs as stored, and a class number for each. Labels may come as a column, or one-hot."""
    x, y = read_arrays(path, *_NAME_PAIRS)
    if x.ndim < 2 or not x.size:
        raise InputError(f"The inputs in {path} have shape {list(x.shape)}. Save a row for each example.")
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.size and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.shape != x.shape[:1]:
        raise InputError(
            f"{path} has {len(x)} inputs and labels of shape {list(y.shape)}. Save one class number for each."
        )
    return x, y.astype(np.float64)


def has_channels_last(x: Array) -> bool:
    """Whether images are stored as [N, H, W, C]."""
    return x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes an `.npz` file under exactly this name."""
    packed = io.BytesIO()  # given a name, numpy would change its ending
    np.savez(packed, **arrays)
    with writing(path):
        path.write_bytes(packed.getbuffer())

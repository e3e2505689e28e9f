"""Writes an optimizer's state dict as a safetensors file, and reads it back."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from optgen.dtypes import numpy_dtype
from optgen.errors import CheckpointError
from optgen.files import write_atomically
from optgen.runtime.libraries import to_numpy

_METADATA_KEY = "optgen"
_CHECKSUM_KEY = "optgen.crc32"  # absent from the files of release 0.1.0


def _checksum(header: str, arrays: Mapping[str, npt.NDArray[Any]]) -> str:
    total = zlib.crc32(header.encode())
    for key, array in sorted(arrays.items()):
        total = zlib.crc32(f"{key} {array.dtype.name} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def write(path: str | os.PathLike[str], saved: Mapping[str, Any]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    owners = {"model": saved["model_state"], **{str(index): state for index, state in enumerate(saved["state"])}}
    # safetensors writes a strided array's memory as it lies.
    arrays = {
        f"{owner}/{name}": np.asarray(to_numpy(value), order="C")
        for owner, state in owners.items()
        for name, value in state.items()
    }
    header = json.dumps({key: value for key, value in saved.items() if key not in ("state", "model_state")})
    metadata = {_METADATA_KEY: header, _CHECKSUM_KEY: _checksum(header, arrays)}
    try:
        write_atomically(Path(path), lambda target: save_file(arrays, target, metadata))
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"could not write {path}: {error}") from error


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            metadata, keys = file.metadata() or {}, file.keys()
            if _METADATA_KEY not in metadata:
                raise ValueError("it is a safetensors file, but not an optgen checkpoint")
            if any(file.get_slice(key).get_dtype() == "BF16" for key in keys):
                numpy_dtype("bfloat16")  # safetensors asks NumPy for it by name
            arrays = {key: file.get_tensor(key) for key in keys}
        if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != _checksum(metadata[_METADATA_KEY], arrays):
            raise ValueError("it is damaged, as its contents no longer have the checksum that they were saved with")
        saved: dict[str, Any] = json.loads(metadata[_METADATA_KEY])
        saved |= {"state": [{} for _ in saved["tensors"]], "model_state": {}}
        for key, array in arrays.items():
            owner, _, name = key.partition("/")
            (saved["model_state"] if owner == "model" else saved["state"][int(owner)])[name] = array
    except (OSError, SafetensorError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"could not read {path}: {error}") from error
    return saved

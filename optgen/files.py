"""Writes files so that a crash or a full disk cannot leave one half done."""

import errno
import os
import secrets
import stat
from collections.abc import Callable
from pathlib import Path


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Has `write` fill a new file beside the path, and then moves that file into its place."""
    given, path = path, Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.EEXIST, "Not a regular file", str(given))
    partial = path.with_name(f".{secrets.token_hex(8)}.optgen-partial")
    try:
        partial.touch(exist_ok=False)
        mode = (path if path.exists() else partial).stat().st_mode  # the old file's, or else what the umask allows
        write(partial)
        partial.chmod(stat.S_IMODE(mode))  # a writer may have put a private file of its own in its place
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename and str(given)
        raise
    finally:
        partial.unlink(missing_ok=True)

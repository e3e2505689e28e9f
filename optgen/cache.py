"""The disk cache of kernels, templates and the parser. It holds code that gets run, so it must be the user's alone."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from optgen.files import write_atomically

_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_directory() -> Path:
    import platformdirs

    return Path(os.environ.get("OPTGEN_CACHE_DIR") or platformdirs.user_cache_path("optgen"))


@contextlib.contextmanager
def cached(key: Sequence[str], suffix: str, build: Callable[[], bytes]) -> Iterator[Path]:
    """Yields a file that starts with what `build` returns. It is a temporary one if the cache cannot be used."""
    name = hashlib.sha256("\0".join(key).encode()).hexdigest()[:32] + suffix
    try:
        path = _entry(name, build)
    except OSError:
        with tempfile.TemporaryDirectory(prefix="optgen-") as folder:
            path = Path(folder, name)
            path.write_bytes(_sealed(build()))
            yield path
    else:
        yield path


def cached_bytes(key: Sequence[str], suffix: str, build: Callable[[], bytes]) -> bytes:
    with cached(key, suffix, build) as path:
        return path.read_bytes()[:-_DIGEST_SIZE]


def _entry(name: str, build: Callable[[], bytes]) -> Path:
    path = _private_folder() / name
    if not _is_intact(path):
        import filelock

        with contextlib.ExitStack() as locks:
            # The lock only keeps processes from building the same entry, so a file system may do without it.
            with contextlib.suppress(OSError):
                locks.enter_context(filelock.FileLock(f"{path}.lock"))
            if not _is_intact(path):
                content = _sealed(build())
                write_atomically(path, lambda target: target.write_bytes(content))
    return path


def _sealed(content: bytes) -> bytes:
    """Appends a checksum, since a library loader crashes on a binary that is cut short but ignores what follows one."""
    return content + hashlib.sha256(content).digest()


def _private_folder() -> Path:
    folder = cache_directory() / "kernels"
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {folder}")
    return folder


def _is_intact(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return False
    return _sealed(content[:-_DIGEST_SIZE]) == content

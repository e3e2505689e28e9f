"""Lists and reads the spec files of a folder."""

from __future__ import annotations

from importlib.resources.abc import Traversable

from optgen.bundled import bundled
from optgen.errors import Error
from optgen.language.limits import MAX_FILE_SIZE
from optgen.language.syntax import Source

SUFFIX = ".opt"


class SpecFileError(Error, ValueError):
    """A spec's file is missing or unreadable, or its name is not in the catalogue."""


class Folder:
    """A directory of specs, and the path under which diagnostics show it."""

    def __init__(self, directory: Traversable, shown: str, is_bundled: bool = False) -> None:
        self.directory = directory
        self.is_bundled = is_bundled
        self.prefix = "" if shown == "." else shown.removesuffix("/") + "/"

    @staticmethod
    def bundled(*parts: str) -> Folder:
        return Folder(bundled("specs").joinpath(*parts), "/".join(("specs", *parts)), is_bundled=True)

    def names(self) -> tuple[str, ...]:
        try:
            files = [entry.name for entry in self.directory.iterdir()]
        except (OSError, ValueError):
            return ()
        return tuple(sorted(file.removesuffix(SUFFIX) for file in files if file.endswith(SUFFIX)))

    def read(self, file: str) -> Source:
        path = self.prefix + file
        try:
            with (self.directory / file).open("r", encoding="utf-8-sig") as stream:
                text = stream.read(MAX_FILE_SIZE + 1)  # enough for the parser to refuse it
            return Source(path, text, self.is_bundled)
        except UnicodeDecodeError:
            raise SpecFileError(f"`{path}` is not UTF-8 text; save it as UTF-8") from None
        except OSError as error:
            raise SpecFileError(f"cannot read `{path}`: {error.strerror}") from None

"""Every fault in a user's spec, settings, arrays or files is one of these, raised before anything changes."""


class Error(Exception):
    """The base of all of optgen's errors."""


class SettingError(Error, ValueError):
    """A setting has a value that the rule refuses."""


class UsageError(Error, TypeError):
    """An argument is unknown, missing, or of the wrong kind."""


class ArrayError(Error, ValueError):
    """An array has the wrong shape, dtype, device or layout."""


class CheckpointError(Error, ValueError):
    """A checkpoint is unreadable, or belongs to another optimizer or model."""


class ExportError(Error, ValueError):
    """A target cannot do what the rule needs."""


class BackendError(Error, RuntimeError):
    """A compiler, driver or optional package is missing or has failed."""

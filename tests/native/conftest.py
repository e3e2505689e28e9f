import pytest

from optgen.runtime.native import emulated


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that the emulated backend launches from now on."""
    names, build = [], emulated._build

    class Spy:
        def __init__(self, schedule):
            self.module = build(schedule)

        def emulate(self, name, *arguments):
            names.append(name.decode().removeprefix("optgen_"))
            return self.module.emulate(name, *arguments)

    monkeypatch.setattr(emulated, "_build", Spy)
    return names

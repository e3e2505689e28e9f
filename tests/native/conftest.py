import pytest

from optgen.runtime.native import emulated


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that the emulated backend launches from now on."""
    names, emulate = [], emulated.emulate

    def spy(module, name, *arguments):
        names.append(name.removeprefix("optgen_"))
        return emulate(module, name, *arguments)

    monkeypatch.setattr(emulated, "emulate", spy)
    return names

import functools

import pytest
from click.testing import CliRunner

from optgen.cli import main


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Runs `optgen compile` with these arguments, and gives the package's folder."""

    @functools.cache
    def run(*arguments):
        output = tmp_path_factory.mktemp("generated")
        command = ["compile", *map(str, arguments), "--backend=cpu", "--backend=cuda", "-o", str(output)]
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        (header,) = output.glob("*/host.hpp")
        return header.parent

    return run

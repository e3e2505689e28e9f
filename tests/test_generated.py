"""What the repository derives from the catalogue is up to date."""

import pytest

from optgen.export import package_files
from optgen.language.resolve import load_spec
from scripts.pinned import CASES, pinned_files
from scripts.regenerate import CATALOGUE_PAGE, GENERATED, PINNED, ROOT, catalogue_page


@pytest.mark.parametrize("name", GENERATED)
def test_generated_package_is_fresh(name):
    found = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "generated" / name).glob("[!.]*.*")}
    fresh = package_files(load_spec(name))
    stale = sorted(file for file in {*found, *fresh} if found.get(file) != fresh.get(file))
    assert not stale, "run `make generated`"


@pytest.mark.parametrize("name", CASES)
def test_hard_rules_emit_their_pinned_source(name):
    for file, text in pinned_files(name).items():
        assert (PINNED / file).read_text(encoding="utf-8") == text, "run `make generated`, and read the diff"


def test_catalogue_table_is_fresh():
    assert CATALOGUE_PAGE.read_text(encoding="utf-8") == catalogue_page(), "run `make generated`"

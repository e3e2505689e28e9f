"""What the repository derives from the catalogue is up to date."""

import pytest

from optgen.export import package_files
from optgen.language.resolve import load_spec
from scripts.pinned import CASES, pinned_files
from scripts.regenerate import CATALOGUE_PAGE, GENERATED, PINNED, ROOT, catalogue_page
from scripts.stubs import STUBS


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


@pytest.mark.parametrize("adapter", STUBS)
def test_stub_is_fresh(adapter):
    found, fresh = (ROOT / "optgen" / adapter / "__init__.pyi").read_text(encoding="utf-8"), STUBS[adapter]()
    if found.partition("\n")[0] != fresh.partition("\n")[0]:
        pytest.skip(f"the stub has the signatures of another version of {adapter}")
    assert found == fresh, "run `make generated`"


def test_catalogue_table_is_fresh():
    assert CATALOGUE_PAGE.read_text(encoding="utf-8") == catalogue_page(), "run `make generated`"

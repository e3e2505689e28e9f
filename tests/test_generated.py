"""What the repository derives from the catalogue is up to date."""

import pytest

from scripts.pinned import CASES, pinned_files
from scripts.regenerate import CATALOGUE_PAGE, PINNED, ROOT, catalogue_page, write_generated
from scripts.stubs import STUBS


def texts_under(folder):
    paths = (path for path in folder.glob("*/[!.]*.*") if path.parent.name != "__pycache__")
    return {str(path.relative_to(folder)): path.read_text(encoding="utf-8") for path in paths}


def test_generated_packages_are_fresh(tmp_path):
    write_generated(tmp_path)
    found, fresh = texts_under(ROOT / "generated"), texts_under(tmp_path)
    assert not sorted(file for file in {*found, *fresh} if found.get(file) != fresh.get(file)), "run `make generated`"


def test_generated_packages_are_short():
    lines = {file: text.count("\n") for file, text in texts_under(ROOT / "generated").items()}
    assert lines["adamw/kernel.cu"] < 200
    assert lines["adamw/reference.py"] < 100
    assert sum(lines.values()) < 6000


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

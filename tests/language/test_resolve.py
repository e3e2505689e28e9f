import pytest

from optgen.errors import Error
from optgen.language.diagnostics import SpecError
from optgen.language.resolve import catalogue, load_spec, spec_from_text, step_options

RULE = "optimizer rule:\n    param -= grad\n"
USES_F = "from helpers import f\noptimizer rule:\n    param -= f(grad)\n"


def callee_texts(spec):
    return sorted(callee.span.source.text for callee in spec.callees.values())


def rebuilt(spec):
    libraries = {key: source.text for key, source in spec.libraries.items()}
    return spec_from_text(spec.source.text, libraries=libraries, language=spec.language)


@pytest.mark.parametrize("name", catalogue())
def test_catalogue(name):
    spec = load_spec(name)
    assert (spec.name, spec.source.path) == (name, f"specs/{name}.opt")
    assert load_spec(name) is spec
    assert callee_texts(rebuilt(spec)) == callee_texts(spec)


def test_step_options():
    assert step_options().source.path == "specs/lib/step_options.opt"
    assert step_options().settings["maximize"].comment == "ascends the gradient"


def test_a_users_file_is_read_on_every_call(tmp_path):
    path = tmp_path / "my rule.opt"
    path.write_bytes(RULE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_spec(path).source.text == RULE
    path.write_text(RULE.replace("rule", "other"))
    assert load_spec(str(path)).name == "other"


def test_a_library_beside_the_file_hides_a_bundled_one(tmp_path):
    mine = "def limit(x): return x\n"
    (tmp_path / "step_options.opt").write_text(mine)
    (tmp_path / "rule.opt").write_text("from step_options import limit\noptimizer rule:\n    param -= limit(grad)\n")
    spec = load_spec(tmp_path / "rule.opt")
    assert callee_texts(spec) == callee_texts(rebuilt(spec)) == [mine]


def test_a_bundled_library_never_imports_the_users():
    libraries = {
        "inner": "def g(x): return 1\n",
        "lib/inner": "def g(x): return 2\n",
        "lib/helpers": "from inner import g\ndef f(x): return g(x)\n",
    }
    spec = spec_from_text("from inner import g\n" + USES_F + "    x = g(1)\n", libraries=libraries)
    assert callee_texts(spec) == callee_texts(rebuilt(spec)) == sorted(libraries.values())


def test_a_library_imported_twice_is_parsed_once():
    libraries = {"helpers": "from base import g\ndef f(x): return g(x)\n", "base": "def g(x): return x\n"}
    spec = spec_from_text("from base import g\n" + USES_F + "    x = g(1)\n", libraries=libraries)
    assert (len(spec.callees), len(set(spec.callees.values()))) == (3, 2)


def test_a_cycle_through_the_main_file_is_named(tmp_path):
    (tmp_path / "rule.opt").write_text(USES_F)
    (tmp_path / "helpers.opt").write_text("from rule import f\n")
    with pytest.raises(SpecError, match="helpers -> rule -> helpers"):
        load_spec(tmp_path / "rule.opt")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("adamww", "`adamww` is neither in the catalogue nor a file; did you mean `adamw`?"),
        ("adamw.opt", "there is no file `adamw.opt`; did you mean `adamw`?"),
        ("mine", "did you mean `mine.opt`?"),
        ("mien.opt", "there is no file `mien.opt`; did you mean `mine.opt`?"),
        ("absent/zzz.opt", "`optgen list` shows the catalogue"),
        ("", "neither in the catalogue nor a file"),
        ("a\0b/c", "there is no file"),
        ("wide.opt", "`wide.opt` is not UTF-8 text"),
        ("imports_folder.opt", "cannot read `helpers.opt`"),
        (None, "expected a spec's name, path or text, not NoneType"),
    ],
)
def test_files_that_cannot_be_loaded(tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.opt").write_text(RULE)
    (tmp_path / "wide.opt").write_text(RULE, encoding="utf-16")
    (tmp_path / "imports_folder.opt").write_text(USES_F)
    (tmp_path / "helpers.opt").mkdir()
    with pytest.raises(Error) as caught:
        load_spec(given)
    assert message in str(caught.value)

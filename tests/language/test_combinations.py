"""Specs that are named as wrappers over rules, or given as text."""

import pytest

from optgen.errors import Error
from optgen.language.imports import wrappers
from optgen.language.resolve import catalogue, load_spec, spec_from_text

MINE = "from helpers import f\noptimizer mine:\n    hyper lr = 1\n    param -= lr * f(grad)\n"


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, factor in (("one", 1), ("two, (2)", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "my rule.opt").write_text(MINE)
        (tmp_path / folder / "helpers.opt").write_text(f"def f(x): return {factor} * x\n")
    (tmp_path / "twice.opt").write_text("optimizer twice(rule):\n    param += 2 * rule(grad)\n")


def test_the_texts_of_a_combination_rebuild_it_without_its_paths(folders):
    spec = load_spec(" twice.opt( graft(one/my rule.opt , 'two, (2)/my rule.opt'))")
    texts = {key: source.text for key, source in spec.libraries.items()}
    rebuilt = spec_from_text(spec.source.text, spec.source.path, texts, spec.language)
    assert spec.source.text == rebuilt.source.text == "1/twice.opt(graft(2/my_rule.opt, 3/my_rule.opt))"
    assert spec.name == rebuilt.name == "twice_graft_mine_mine"
    helpers = [callee.span.source.text for callee in rebuilt.callees.values() if callee.name.text == "f"]
    assert sorted(helpers) == ["def f(x): return 1 * x\n", "def f(x): return 2 * x\n"]


def test_a_file_with_brackets_in_its_path_is_a_file(folders):
    assert load_spec("two, (2)/my rule.opt").name == "mine"


def test_a_name_is_a_wrapper_with_brackets_and_a_rule_without():
    assert load_spec("lookahead(lookahead)").name == "lookahead_lookahead"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_text_may_be_indented(ending):
    text = "\n    from sgd import sgd\n    optimizer mine:\n        param += sgd(grad)\n    ".replace("\n", ending)
    assert load_spec(text).name == "mine"


def test_the_wrappers_own_settings_are_not_a_rules():
    shared = {"lr", "stacked", "stacked_names", "output_axis"}
    for name, wrapper in wrappers().items():
        own = load_spec(f"{name}({', '.join(['sgd'] * len(wrapper.parameters))})").settings.keys()
        own -= shared | load_spec("sgd").settings.keys()
        related = {"lookahead": ("lookahead", "ranger"), "schedule_free": ("schedule_free",)}.get(name, ())
        assert [
            rule for rule in catalogue() if own & load_spec(rule).settings.keys() and not rule.startswith(related)
        ] == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("cautious", "`cautious` is a wrapper; name it with its rules, as in `cautious(adamw)`"),
        ("twice.opt", "as in `twice.opt(adamw)`"),
        ("cautius(lion)", "did you mean `cautious`?"),
        ("cautious(loin)", "did you mean `lion`?"),
        ("cautious(absent.opt)", "there is no file `absent.opt`"),
        ("cautious(agc)", "`agc` wraps 1 rule, but is given 0"),
        ("graft(adam)", "the form is `graft(magnitude, direction)`"),
        ("adam(lion)", "`adam` is not a wrapper"),
        ("cautious(one/helpers.opt)", "this file defines no optimizer"),
        ("cautious()", "expected a name or a path"),
        ("cautious(lion", "expected `,` or `)`"),
        ("cautious(lion))", "expected nothing more"),
        ("mechanic(" * 17 + "sgd" + ")" * 17, "nested more than 16 deep"),
        ("agc(" * 30_000, "longer than 100,000"),
        ("agc(" + " " * 90_000, "expected a name or a path"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_combinations(folders, given, message):
    with pytest.raises(Error) as caught:
        load_spec(given)
    assert message in str(caught.value)

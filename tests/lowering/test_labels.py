"""The spec's names and lines reach the IR, and stay through its passes."""

import pytest

from optgen.ir.simplify import simplify
from optgen.language.resolve import spec_from_text
from optgen.language.settings import configuration_of
from optgen.lowering.defaults import resolve_settings
from optgen.lowering.lower import lower
from optgen.plan.specialize import Storage, specialize

TEXT = """optimizer rule:
    state m = 0
    m = (0.5 * m +
        grad)  # the momentum
    same = m * 1
    param -= same"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_value_keeps_the_first_statement_that_named_it(newline):
    spec = spec_from_text(TEXT.replace("\n", newline), "rule.opt")
    lowered = lower(spec, configuration_of(spec, resolve_settings(spec, {}), frozenset(), "float32"), lambda _: None)
    labels = simplify(specialize(lowered, Storage("bfloat16")).program).labels
    assert [label[1:] for label in labels.values() if label.path] == [
        ("m", "rule.opt", 2, "state m = 0"),
        ("m", "rule.opt", 3, "m = (0.5 * m + grad)  # the momentum"),
        ("param", "rule.opt", 6, "param -= same"),
    ]

"""Refreshes what the repository derives from the catalogue: generated/, tests/pinned/, the stubs and its table."""

import shutil
from pathlib import Path
from typing import Any

from optgen.cli.listing import families, summary_of
from optgen.explain import explain
from optgen.export import Request, compile_package
from optgen.language.resolve import load_spec
from optgen.language.spec import Spec
from optgen.lowering.defaults import resolve_settings
from optgen.output import write_packages
from scripts.pinned import CASES, pinned_files
from scripts.stubs import STUBS

ROOT = Path(__file__).parent.parent
CATALOGUE_PAGE = ROOT / "docs" / "catalogue.md"
PINNED = ROOT / "tests" / "pinned"
TABLE_MARK = "<!-- `make generated` writes the rest of this page. -->\n"
# Between them these show every path. Each has the exports that show its own path best.
GENERATED: dict[str, dict[str, Any]] = {
    "adamw": {},
    "ort_adamw": {"backends": ["numpy"]},
    "hf_adam_weight_decay": {"settings": {"max_grad_norm": 1.0}, "backends": ["cuda"]},
    "declearn_momentum": {"backends": ["numpy"]},
    "tpu_ftrl": {"settings": {"lazy": True}, "backends": ["numpy"]},
    "adafactor": {"backends": ["xla"]},
    "lion": {"settings": {"state_dtype": "int8"}, "backends": ["numpy"]},
    "muon": {"settings": {"stacked": True}, "backends": ["numpy"]},
}


def write_generated(output: Path) -> None:
    write_packages(output, [compile_package(Request(load_spec(name), **rest)) for name, rest in GENERATED.items()])


def table_row(spec: Spec) -> str:
    (costs,) = explain(spec, resolve_settings(spec, {}), "float32", (4096, 4096))
    passes = sum(each.level == "element" for each in costs.passes)
    summary = summary_of(spec).replace("|", "\\|")
    state = round(costs.state_bytes_per_parameter, 1)
    return (
        f"| [{spec.name}](../specs/{spec.name}.opt) | {summary} | {passes} | {costs.bytes_per_element:g} | {state:g} |"
    )


def catalogue_page() -> str:
    lines = []
    for family, specs in families().items():
        lines += ["", f"### {family}", "", "| Spec | Rule | Passes | Moved | State |"]
        lines += ["| --- | --- | ---: | ---: | ---: |", *map(table_row, specs)]
    introduction = CATALOGUE_PAGE.read_text(encoding="utf-8").partition(TABLE_MARK)[0]
    return introduction + TABLE_MARK + "".join(f"{line}\n" for line in lines)


def main() -> None:
    shutil.rmtree(ROOT / "generated", ignore_errors=True)  # Compiling leaves the support files of earlier packages.
    write_generated(ROOT / "generated")
    for name in CASES:
        for file, text in pinned_files(name).items():
            (PINNED / file).write_text(text, encoding="utf-8")
    for adapter, stub in STUBS.items():
        (ROOT / "optgen" / adapter / "__init__.pyi").write_text(stub(), encoding="utf-8")
    CATALOGUE_PAGE.write_text(catalogue_page(), encoding="utf-8")


if __name__ == "__main__":
    main()

"""`optgen list`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from optgen.cli.output import print_table

if TYPE_CHECKING:
    from optgen.language.spec import Setting, Spec
    from optgen.language.syntax import Optimizer


@click.command("list")
@click.argument("source", metavar="[SPEC]", required=False)
def command(source: str | None) -> None:
    """List the catalogue by family and the wrappers, or one spec's settings."""
    from optgen.language.imports import wrappers
    from optgen.language.resolve import catalogue, load_spec, step_options

    if source is None:
        for family, specs in families().items():
            print_table((family, ""), [(spec.name, summary_of(spec)) for spec in specs])
            click.echo()
        print_table(("Wrappers", ""), [(_form(each), summary_of(each)) for each in wrappers().values()])
        return
    if source in wrappers() and source not in catalogue():
        source = f"{source}({', '.join('adamw' for _ in wrappers()[source].parameters)})"
    spec = load_spec(source)
    click.secho(spec.name, bold=True)
    click.echo(f"{spec.docstring}\n")
    if spec.settings:
        _print_settings("setting", spec.settings.values())
        click.echo()
    _print_settings(
        "step option", [each for each in step_options().settings.values() if each.name not in spec.settings]
    )


def families() -> dict[str, list[Spec]]:
    """Returns the catalogue, grouped by the `# family:` comment on each spec's `optimizer` line."""
    from optgen.language.resolve import catalogue, load_spec

    members: dict[str, list[Spec]] = {}
    for spec in map(load_spec, catalogue()):
        comment = re.search(r"^optimizer .*# family: (.+)", spec.source.text, re.MULTILINE)
        members.setdefault(comment[1] if comment else "Other", []).append(spec)
    return dict(sorted(members.items(), key=lambda item: item[0].lower()))


def _form(wrapper: Optimizer) -> str:
    return f"{wrapper.name.text}({', '.join(rule.text for rule in wrapper.parameters)})"


def summary_of(spec: Spec | Optimizer) -> str:
    """Returns the docstring's first paragraph, on one line."""
    return " ".join(spec.docstring.partition("\n\n")[0].split())


def _print_settings(title: str, settings: Iterable[Setting]) -> None:
    from optgen.language.spec import format_constant

    rows = [
        (
            setting.name,
            f"input per {setting.level}" if setting.kind == "input" else setting.kind,
            "required" if setting.required else format_constant(setting.default),
            str(setting.bounds or ", ".join(map(format_constant, setting.choices or ()))),
            setting.comment,
        )
        for setting in settings
    ]
    print_table((title, "kind", "default", "allowed", "meaning"), rows)

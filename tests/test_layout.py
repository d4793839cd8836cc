"""What the design promises and import-linter cannot see."""

import ast
from collections import Counter

from lpconvert.settings.options import TARGETS
from lpconvert.target import all_targets
from tests.cli.project import ROOT

PACKAGE = ROOT / "lpconvert"
SOURCE = {path: list(ast.walk(ast.parse(path.read_bytes()))) for path in PACKAGE.rglob("*.py")}


def test_a_class_name_means_one_thing():
    classes = (x for nodes in SOURCE.values() for x in nodes if isinstance(x, ast.ClassDef))
    assert [x for x, n in Counter(x.name.lstrip("_") for x in classes).items() if n > 1] == []


def test_the_code_names_no_target():
    """`cpu` and `cuda` also name providers, which only the files that run models need."""
    providers = {target.provider for target in all_targets()}
    runners = {"loading", "target", "options", "inspect"}
    assert not [
        (path.name, x.value)
        for path, nodes in SOURCE.items()
        for x in nodes
        if isinstance(x, ast.Constant) and x.value in TARGETS
        if not (x.value in providers and path.stem in runners)
    ]


def test_no_lowering_reads_a_reason():
    lowerings = [path for path in SOURCE if "lower" in (path.stem, path.parent.name)]
    read = {x.attr for path in lowerings for x in SOURCE[path] if isinstance(x, ast.Attribute)}
    assert "is_lowered" in read and "reason" not in read


def test_the_manual_lists_every_package():
    page = (ROOT / "docs/how-it-works.md").read_text()
    packages = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    assert [name for name in packages if f"`{name}/`" not in page] == []

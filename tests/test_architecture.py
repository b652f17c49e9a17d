"""What the linter of imports does not hold: names, and what the examples may use."""

import ast
import re
from collections import Counter

from processes import ROOT

PUBLIC_MODULES = {"cli", "compat", "export", "extend", "inlining", "nn", "ops", "testing"}
PUBLIC_MODULES |= {"pictures"}


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "mxops").rglob("*.py"))
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
    assert "Graph" in names


def test_other_modules_are_visibly_private():
    paths = (path.relative_to(ROOT / "mxops") for path in (ROOT / "mxops").rglob("*.py"))
    names = (re.sub(r"(/__init__)?\.py$", "", path.as_posix()) for path in paths)
    assert {name for name in names if not re.search(r"(^|/)_|^ops/", name)} == PUBLIC_MODULES


def test_the_examples_use_only_public_names():
    for path in (ROOT / "examples").glob("*.py"):
        assert not re.search(r"mxops(\.\w+)*(\.| import .*\b)(_|ops\b)", path.read_text()), path

"""The scripts in bench/. pytest has all their folders on its path, whereas a script that is run has only its own."""

import re
from pathlib import Path

import pytest

SCRIPTS = {path.stem: path for path in sorted((Path(__file__).parents[2] / "bench").rglob("*.py"))}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_imports_no_script_of_another_folder(name):
    imported = re.findall(r"^\s*(?:from|import) (\w+)", SCRIPTS[name].read_text("utf-8"), re.MULTILINE)
    assert {SCRIPTS[module].parent for module in imported if module in SCRIPTS} <= {SCRIPTS[name].parent}

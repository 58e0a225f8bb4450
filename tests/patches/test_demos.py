"""Each patch's own program: it goes wrong without that patch, and right with it."""

import re
from importlib import import_module
from pathlib import Path

import pytest

from strideguard.activation import selection
from strideguard.base import record
from strideguard.checks.demos import symptom
from strideguard.patches import PATCHES, torch_version


@pytest.mark.short
@pytest.mark.parametrize("name", PATCHES)
def test_the_demo_passes_with_the_patch_alone_which_says_that_it_acted(name, device):
    with record.listening() as actions, record.listening(checks=True) as checks:
        assert symptom(name, device, frozenset([name])) is None
    if device == "cpu" and PATCHES[name].needed_on(torch_version()):
        told = checks if name == "view.exported_inputs" else actions  # a package cannot tell
        assert name in {action.patch for action in told}


def stated(name):
    return import_module(f"strideguard.patches.{name}").SYMPTOM.partition(": ")[::2]


@pytest.mark.parametrize("name", PATCHES)
def test_the_demo_has_its_symptom_without_it_on_the_recorded_versions(name):
    others = frozenset(n for n in selection.DEFAULT if name not in selection.with_needs([n]))
    kind, _, error = (symptom(name, "cpu", others) or "none").partition(": ")
    want, text = stated(name) if PATCHES[name].needed_on(torch_version()) else ("none", "")
    assert kind == want and bool(text) == (kind == "crash"), error
    patterns = (".*".join(map(re.escape, each.split("..."))) for each in text.split(" | "))
    assert re.search("|".join(patterns), error), error


def test_the_index_leads_from_each_error_to_its_patch():
    rows = (Path(__file__).parents[2] / "docs/errors.md").read_text().splitlines()
    for name in PATCHES:
        for text in filter(None, stated(name)[1].split(" | ")):
            assert any(f"`{text}`" in row and f"`{name}`" in row for row in rows), name

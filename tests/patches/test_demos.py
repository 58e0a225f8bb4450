"""Each patch's own program: it goes wrong without that patch, and right with it."""

import pytest

from strideguard.activation import selection
from strideguard.harness.compiled.demos import symptom
from strideguard.patches import PATCHES, torch_version
from strideguard.patches._infra import record

pytestmark = pytest.mark.short


@pytest.mark.parametrize("name", PATCHES)
def test_the_demo_passes_with_the_patch_alone_which_says_that_it_acted(name, device):
    with record.listening() as actions, record.listening(checks=True) as checks:
        assert symptom(name, device, frozenset([name])) is None
    if device == "cpu" and PATCHES[name].needed_on(torch_version()):
        told = checks if name == "view.exported_inputs" else actions  # a package cannot tell
        assert name in {action.patch for action in told}


@pytest.mark.parametrize("name", PATCHES)
def test_the_demo_fails_without_it_on_the_recorded_versions(name):
    others = frozenset(n for n in selection.DEFAULT if name not in selection.with_needs([n]))
    assert (symptom(name, "cpu", others) is not None) == PATCHES[name].needed_on(torch_version())

"""Each patch's own program: it goes wrong without that patch, and right with it."""

import pytest

from strideguard.activation import selection
from strideguard.harness.compiled.demos import symptom
from strideguard.patches import PATCHES, torch_version

pytestmark = pytest.mark.short


@pytest.mark.parametrize("name", PATCHES)
def test_the_demo_passes_with_the_patch_alone(name, device):
    assert symptom(name, device, frozenset([name])) is None


@pytest.mark.parametrize("name", PATCHES)
def test_the_demo_fails_without_it_on_the_recorded_versions(name):
    others = frozenset(n for n in selection.DEFAULT if name not in selection.with_needs([n]))
    assert (symptom(name, "cpu", others) is not None) == PATCHES[name].needed_on(torch_version())

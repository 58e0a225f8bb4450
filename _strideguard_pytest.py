"""The pytest entry point. It stands outside the package, because importing that activates it."""

from __future__ import annotations

from typing import Any

import pytest

_SWITCHES = {
    "strideguard": "apply the patches, and check custom ops and compiled functions against eager",
    "strideguard_interpret": "also run Triton kernels in Triton's interpreter, on CPU tensors",
}
_FILES = {
    "strideguard_known": "a JSON file of known faults, which fail no test",
    "strideguard_json": "where to write the JSON report",
}
_LIMITS = {
    "strideguard_op_calls": "how many distinct calls of each op to check (10)",
    "strideguard_compiled_calls": "how many first calls of each compiled graph to check (3)",
    "strideguard_timeout": "the seconds after which an op counts as hanging (60)",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("strideguard", "tensor layout checks")
    for name, text in _SWITCHES.items():
        group.addoption(f"--{name.replace('_', '-')}", action="store_true", help=text)
        parser.addini(name, text, type="bool", default=False)
    for name, text in _FILES.items():
        group.addoption(f"--{name.replace('_', '-')}", metavar="PATH", help=text)
    for name, text in {**_FILES, **_LIMITS}.items():
        parser.addini(name, text)
    parser.addini("strideguard_layouts", "the layouts to derive for ops (all)", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "strideguard(enabled=True, **options): change or skip this test's layout checks"
    )
    if any(config.getoption(name) or config.getini(name) for name in _SWITCHES):
        from strideguard.harness.session.plugin import Plugin

        config.pluginmanager.register(Plugin(config), "strideguard-checks")


@pytest.fixture
def strideguard(request: pytest.FixtureRequest) -> Any:
    """The package, for `check` and `check_op`. Without --strideguard, the test is skipped."""
    if not request.config.pluginmanager.has_plugin("strideguard-checks"):
        pytest.skip("needs --strideguard")
    import strideguard

    return strideguard

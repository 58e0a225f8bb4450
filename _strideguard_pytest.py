"""The pytest entry point. It stands outside the package, because importing that activates it."""

from __future__ import annotations

from typing import Any

import pytest

_SWITCHES = {
    "strideguard": "apply the patches, and check custom ops and compiled functions against eager",
    "strideguard_interpret": "also run Triton kernels in Triton's interpreter, on CPU tensors",
    "strideguard_emulate_cuda": "also run a suite that was written for CUDA on the CPU",
    "strideguard_strict": "also fail if nothing was checked, a check broke, or an entry is stale",
    "strideguard_int32": "also fail for a kernel's offset that overflows int32 in a large tensor",
}
_FILES = {
    "strideguard_known": "a JSON file of known faults, which fail no test",
    "strideguard_json": "where to write the JSON report",
}
_LIMITS = {
    "strideguard_op_calls": "how many distinct calls of each op to check (10)",
    "strideguard_compiled_calls": "how many first calls of each compiled graph to check (3)",
    "strideguard_timeout": "the seconds after which an op counts as hanging (60)",
    "strideguard_budget": "the seconds that a test may take under emulated CUDA (20)",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("strideguard", "tensor layout checks")
    for name, text in _SWITCHES.items():
        group.addoption(f"--{name.replace('_', '-')}", action="store_true", help=text)
        parser.addini(name, text, type="bool", default=False)
    for name, text in _FILES.items():
        group.addoption(f"--{name.replace('_', '-')}", metavar="PATH", help=text)
    group.addoption(
        "--strideguard-write-known", metavar="PATH", help="add the run's faults to this known file"
    )
    for name, text in {**_FILES, **_LIMITS}.items():
        parser.addini(name, text)
    parser.addini("strideguard_layouts", "the layouts to derive for ops (all)", type="args")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A library asks about its platform when a conftest.py imports it, and keeps the answer."""
    name = "strideguard_emulate_cuda"
    if getattr(early_config.known_args_namespace, name, False) or early_config.getini(name):
        from strideguard.plugin.plugin import emulate_cuda

        emulate_cuda(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "strideguard(enabled=True, **options): change or skip this test's layout checks"
    )
    is_on = any(config.getoption(name) or config.getini(name) for name in _SWITCHES)
    if is_on or config.getoption("strideguard_write_known"):
        from strideguard.plugin.plugin import Plugin

        config.pluginmanager.register(Plugin(config), "strideguard-checks")


@pytest.fixture
def strideguard(request: pytest.FixtureRequest) -> Any:
    """The package, for `check` and `check_op`. Without --strideguard, the test is skipped."""
    if not request.config.pluginmanager.has_plugin("strideguard-checks"):
        pytest.skip("needs --strideguard")
    import strideguard

    return strideguard

"""Options of the test suite: the device, and shards for machines without pytest-xdist."""

import collections
import gc
import importlib.util
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent
# The tests choose their patches, and their subprocesses use this checkout.
os.environ.pop("STRIDEGUARD", None)
os.environ.pop("STRIDEGUARD_WATCH", None)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each process takes seconds to try them
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # the workers share their cores


# The command line needs rich, which a bare GPU machine may lack.
collect_ignore = [] if importlib.util.find_spec("rich") else ["tests/test_cli.py", "tests/search"]
_cases = collections.Counter()  # so far, of each sampled test


class Journal:
    """For a run that may be cut off: tracebacks are printed at once, and no test runs twice."""

    def __init__(self, path, items):
        self.path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self.outcomes = dict(line.rsplit(" ", 1) for line in lines)
        items[:] = [item for item in items if item.nodeid not in self.outcomes]

    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)
        if report.when == "call" or not report.passed:
            with self.path.open("a") as file:
                print(report.nodeid, report.outcome, file=file)

    def pytest_sessionfinish(self, session):
        if "failed" in self.outcomes.values():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif self.outcomes and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", choices=["cpu", "cuda"], help="cuda: only the device tests"
    )
    parser.addoption("--takes-device", action="store_true", help="only the device tests")
    parser.addoption("--shard", default="0/1", metavar="I/N", help="run every Nth test, from I")
    parser.addoption(
        "--journal", type=Path, help="note each result here at once, and go on from it"
    )


def pytest_sessionstart(session):
    import torch._inductor.config

    from strideguard.process.forking import can_fork

    can_fork()  # before the first compile can spoil it
    # Layouts are settled before C++ is generated, and without vector code that compiles faster.
    torch._inductor.config.cpp.simdlen = 1
    if session.config.getoption("device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda was given, but torch sees no CUDA device")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", [metafunc.config.getoption("device")])


def pytest_itemcollected(item):
    if item.get_closest_marker("sampled"):
        _cases[item.function] += 1
        if _cases[item.function] % 3 != 1:
            item.add_marker("long")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("device") == "cuda" or config.getoption("takes_device"):
        items[:] = [item for item in items if "device" in item.fixturenames]
    first, step = map(int, config.getoption("shard").split("/"))
    items[:] = items[first::step]
    if journal := config.getoption("journal"):
        config.pluginmanager.register(Journal(journal, items))


def pytest_collection_finish():
    gc.freeze()  # scanning torch's modules again and again is a tenth of a small compile
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("triton") and not importlib.util.find_spec("triton"):
        pytest.skip("needs triton")
    if item.get_closest_marker("cuda_build") and not torch.version.cuda:
        pytest.skip("needs a CUDA build of torch")


@pytest.fixture(autouse=True)
def _patched_and_seeded():
    import torch

    import strideguard
    from strideguard.activation import registry, selection

    if registry.wanted() != selection.DEFAULT:
        strideguard.deactivate()
        strideguard.activate()
    torch.manual_seed(0)

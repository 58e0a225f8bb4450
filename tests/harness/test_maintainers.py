"""A library's maintainer adopts the plugin: where faults point, the known file, and CI."""

import json
import re
import time
from xml.etree import ElementTree

import pytest
import torch

from strideguard import check_op
from strideguard.plugin import github
from strideguard.report.reasons import Reason
from strideguard.report.report import Fault
from tests.support import define, line_of, python

LIBRARY = """
import torch

torch.library.define("lib::blind", "(Tensor x, Tensor codes) -> Tensor")
torch.library.register_fake("lib::blind", lambda x, codes: x.new_empty(x.shape))

@torch.library.register_kernel("lib::blind", "cpu")
def _(x, codes):
    return x.as_strided(x.shape, (x.size(1), 1)) + codes.as_strided(x.shape, (x.size(1), 1))

@torch.library.custom_op("lib::caller", mutates_args=())
def caller(y: torch.Tensor) -> torch.Tensor:
    return torch.ops.lib.blind(y, torch.ones(y.shape, dtype=torch.uint8)) * 2

caller.register_fake(lambda y: y.new_empty(y.shape))

@torch.library.custom_op("lib::sound", mutates_args=())
def sound(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous() * 2

sound.register_fake(lambda x: x.new_empty(x.shape))

@torch.library.custom_op("lib::uncalled", mutates_args=())
def uncalled(x: torch.Tensor) -> torch.Tensor:
    return x + 1

def test_blind():
    torch.ops.lib.blind(torch.randn(300, 300), torch.randint(9, (300, 300), dtype=torch.uint8))

def test_caller():
    caller(torch.randn(4, 6))

def test_sound():
    sound(torch.randn(4, 6))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "test_it.py").write_text(LIBRARY)

    def run(*flags, **variables):
        options = {"cwd": tmp_path, "check": False, "GITHUB_ACTIONS": "", **variables}
        return python("-m", "pytest", "-p", "no:cacheprovider", *flags, **options)

    return run


@pytest.mark.long
def test_from_the_first_run_to_a_green_one(run, tmp_path):
    in_ci = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(tmp_path)}
    first = run("--strideguard", "--strideguard-json=report.json", **in_ci)
    summary = first.stdout.partition("= strideguard =")[2]
    assert first.returncode == 1 and "\nlib.caller.default" not in summary, first.stdout
    for text in (
        "x, at " + str(tmp_path / "test_it.py:7"),
        "layout: permuted, stepped",
        "also in lib.caller.default, which calls it: y",
        "\n::error file=test_it.py,line=7,title=strideguard%3A lib.blind.default::values: ",
    ):
        assert text in summary
    assert (tmp_path / "report.json").stat().st_size < 23_000  # three repros, and no values
    faults = json.loads((tmp_path / "report.json").read_text())["faults"]
    (tmp_path / "repro.py").write_text(faults[1]["repro"])
    assert "is off by" in python("repro.py", cwd=tmp_path, check=False).stderr

    old = {"op": "lib::blind", "argument": " X ", "reason": "ours\n::error::ü"}
    (tmp_path / "known.json").write_text(json.dumps({"format": 1, "failures": [old]}))
    assert run("--strideguard-write-known=known.json").returncode == 0
    kept, added = json.loads((tmp_path / "known.json").read_bytes())["failures"]
    assert kept == old and (added["op"], added["argument"]) == ("lib.blind.default", "codes")

    flags = "--strideguard-strict", "--strideguard-known=known.json", "--junit-xml=junit.xml"
    green = run(*flags, "-n", "2", **in_ci)
    assert green.returncode == 0 and "\n::error" not in green.stdout, green.stdout
    assert green.stdout.count("\n::notice file=test_it.py") == 3
    case = ElementTree.parse(tmp_path / "junit.xml").find(".//testcase[@name='test_blind']")
    assert [each.get("name") for each in case.iter("property")] == ["strideguard known fault"] * 2


def test_declarations_spare_one_argument_and_stale_entries_are_told(run, tmp_path):
    names = ["sound", "gone", "uncalled"]
    failures = [*({"op": f"lib::{name}"} for name in names), {"op": "lib::old", "torch": "2.1"}]
    failures.append({"op": "lib::blind", "argument": "codes"})
    pairs = [("blind", "x"), ("caller", "y"), ("sound", "typo")]
    declared = [{"op": f"lib::{op}", "argument": argument} for op, argument in pairs]
    known = {"format": 2, "failures": failures, "contiguous": declared}
    (tmp_path / "known.json").write_text(json.dumps(known))
    done = run("--strideguard-strict", "--strideguard-known=known.json", "-n", "1")
    assert re.findall("stale: (.*)", done.stdout) == [
        "entry 1 (lib::sound): it was checked, and has no such fault",
        "entry 2 (lib::gone): there is no op, function or kernel of that name",
        "contiguous entry 3 (lib::sound, typo): its arguments are the incoming gradient, x",
    ], done.stdout
    assert done.returncode == 1 and "3 passed" in done.stdout
    assert "0 faults and 1 known" in done.stdout


def test_a_check_that_breaks_fails_no_test_but_a_strict_run(run, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "from strideguard.compare import compare\ncompare.Evidence = None\n"
    )
    done = run("--strideguard-strict", "-k", "sound")
    assert done.returncode == 1 and "1 passed" in done.stdout, done.stdout
    assert "the check itself failed: TypeError" in done.stdout
    assert "fails this run: nothing was checked; 1 check broke" in done.stdout


def test_an_annotation_keeps_the_users_text_as_text(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    fault = Fault("values", "100%\r\n::stop-commands::x", "a,b", source=f"{tmp_path}/c:d,e.py:3")
    head, _, text = github.annotation(fault, None)[2:].partition("::")
    assert head == "error file=c%3Ad%2Ce.py,line=3,title=strideguard%3A a%2Cb"
    assert text.startswith("values: 100%25%0D%0A::stop") and "\n" not in text


def _faults(op, *args, **options):
    report = check_op(op, args, raise_exception=False, **options)
    assert report.checked, report
    return [(fault.kind, fault.argument) for fault in report.faults]


def _like(x, *_):
    return x.new_empty(x.shape)


def _blind(x):
    return x.as_strided(x.shape, (x.size(1), 1))


def test_a_write_counts_only_if_an_unusual_layout_brings_it_on():
    def rotate(q):
        return q.transpose(1, 2).contiguous().mul_(2).transpose(1, 2)

    q = torch.randn(2, 3, 4, 8)
    (fault,) = check_op(rotate, (q,), raise_exception=False).faults
    assert (fault.kind, fault.seen_with) == ("mutation", ["args[0] heads"])
    assert not _faults(lambda x: x.contiguous().mul_(2), q.requires_grad_())


def test_an_argument_can_be_declared_contiguous():
    op = define("(Tensor x, Tensor y) -> Tensor", lambda x, y: _blind(x) + _blind(y), _like)
    x = torch.randn(4, 6)
    assert _faults(op, x.t().contiguous().t(), x, contiguous="x") == [("values", "y")]
    with pytest.raises(ValueError, match="contiguous='z': this call has x, y"):
        check_op(op, (x, x), contiguous=["z"])


@pytest.mark.parametrize("how", ["hangs", "dies"])
def test_what_our_float64_run_does_is_not_held_against_the_op(how):
    def kernel(x):
        if x.dtype == torch.float64:
            time.sleep(600) if how == "hangs" else __import__("os").abort()
        return _blind(x) * 2

    op = define("(Tensor x) -> Tensor", kernel, _like)
    assert _faults(op, torch.randn(4, 6), timeout=30) == [("values", "x")]


@pytest.mark.parametrize("generator", ["made inside", "kept outside", "passed"])
def test_an_op_is_not_blamed_for_its_own_random_numbers(generator):
    outside = torch.Generator()

    def kernel(x, passed):
        own = {"made inside": torch.Generator().manual_seed(1), "kept outside": outside}
        noise = torch.empty_like(x).uniform_(generator=own.get(generator, passed))
        return (x + noise).contiguous()

    op = define("(Tensor x, Generator? passed) -> Tensor", kernel, _like)
    passed = torch.Generator() if generator == "passed" else None
    report = check_op(op, (torch.randn(4, 6), passed))
    assert [gap.reason for gap in report.not_checked if "result" in gap] == [Reason.INCONCLUSIVE]


def test_a_fault_points_at_the_kernel_of_this_device():
    @torch.library.custom_op("test_maintainers::by_device", mutates_args=())
    def by_device(x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    @by_device.register_kernel("cpu")
    def on_cpu(x):
        return _blind(x) * 2

    (fault,) = check_op(by_device, (torch.randn(4, 6),), raise_exception=False).faults
    assert fault.source == line_of(test_a_fault_points_at_the_kernel_of_this_device, "@by_device")

"""The plugin on a library of plain functions, and the ways in which such libraries find a GPU."""

import json
import math
import shutil
import subprocess
import textwrap
import time
import types
from pathlib import Path

import pytest
import torch

import strideguard
from strideguard.process.budget import OverBudget
from strideguard.replay.wrapper import Wrapper
from strideguard.report.findings import Options
from strideguard.report.report import Report
from strideguard.watching import allowance, sweeps
from strideguard.watching.session import Session
from tests.support import define, line_of, python

pytestmark = pytest.mark.triton
SUITE = """
    import os, torch
    import library
    library.SOUND = "SOUND" in os.environ
    def randn():
        return torch.randn(4, 8, device="cuda")
    def helper(x):
        return library.takes_rows_for_dense(x)
    def test_dense():
        assert torch.equal(helper(x := randn()), -x)
    def test_stride():
        library.shares_a_stride(randn(), out=randn())
    def test_update():
        library.loses_its_update(randn())
    def test_scratch():
        library.uses_a_view_as_scratch(randn())
    def test_dataclass():
        library.gathers(library.Batch([randn()], torch.tensor([3, 0, 1], device="cuda")))
    def test_module():
        (cache := library.Cache())(randn())
        assert cache.length == 4
    def test_alias():
        library.in_place_through_out(x := randn(), x)
    def test_narrow():
        library.narrow(randn())
"""


def run(folder, source, *flags, **variables):
    shutil.copy(Path(__file__).with_name("wrappers.py"), folder / "library.py")
    (folder / "test_library.py").write_text(textwrap.dedent(source))
    flags = "-q", "--strideguard-emulate-cuda", "--strideguard-json=found.json", *flags
    done = python("-m", "pytest", *flags, cwd=folder, check=False, **variables)
    return done, json.loads((folder / "found.json").read_text())


def test_each_fault_is_found_in_the_outermost_function_and_one_line_declares_it(tmp_path):
    from tests.gpu_path import wrappers

    done, found = run(tmp_path, SUITE)
    named = {(fault["op"], fault["argument"]) for fault in found["faults"]}
    assert named == {
        ("takes_rows_for_dense", "x"),
        ("shares_a_stride", "x"),
        ("shares_a_stride", "out"),
        ("loses_its_update", "state"),
        ("uses_a_view_as_scratch", "x"),
        ("gathers", "batch.rows[0]"),
        ("Cache.forward", "self.keys"),
    }, done.stdout
    assert "its update of state is lost" in done.stdout
    assert found["faults"][0]["layout"] == "half"
    (advice,) = found["advice"]
    assert advice["source"].endswith(
        line_of(wrappers.negate_kernel.fn, "tl.store").split("wrappers")[-1]
    )
    assert "stride of 8, once dimension 0 is longer than 268,435,456" in advice["message"]
    declared = [{"op": op} for op in sorted({op for op, _ in named})]
    (tmp_path / "known.json").write_text(
        json.dumps({"format": 2, "failures": [], "contiguous": declared})
    )
    done, found = run(tmp_path, SUITE, "--strideguard-known=known.json", "--strideguard-int32")
    assert [fault["op"] for fault in found["faults"]] == ["negate_kernel"], done.stdout
    assert not found["stale"]


RUNS_REPROS = """
import json, os, sys, torch
os.environ["TRITON_INTERPRET"] = "1"
import library
def passes(script, sound):
    if pid := os.fork():  # a faulty kernel may write anywhere
        return os.waitpid(pid, 0)[1] == 0
    library.SOUND = sound
    exec(script, {})
    os._exit("strideguard" in sys.modules)
for fault in json.load(open("found.json"))["faults"]:
    if passes(fault["repro"], sound=True) and not passes(fault["repro"], sound=False):
        print(fault["op"], fault["argument"], flush=True)
"""


@pytest.mark.long
def test_each_fault_has_a_script_that_fails_until_it_is_repaired(tmp_path):
    source = (
        SUITE
        + """
    def test_mock():
        class Mock:
            def __init__(self):
                self.rows, self.order = [randn()], torch.tensor([1, 0], device="cuda")
        library.gathers(Mock())
    def test_attributes():
        weight = torch.nn.Parameter(randn())
        weight.grad, weight.rate, weight.loader = randn(), 0.5, lambda: None
        library.steps([weight])
    def test_gradient():
        library.Negate.apply(randn().requires_grad_()).sum().backward()
    """
    )
    _, found = run(tmp_path, source, "-k", "not dataclass")
    shown = python(RUNS_REPROS, cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stdout.splitlines()
    assert shown == [f"{fault['op']} {fault['argument']}" for fault in found["faults"]]
    some = {"Negate the incoming gradient", "Cache.forward self.keys", "steps weights[0].grad"}
    assert some < set(shown)


def test_a_function_that_no_script_could_import_has_none():
    def local(x):
        return x.as_strided((4, 8), (8, 1)) + 1

    wrapper = Wrapper(local, local)
    options = {"layouts": ["half"], "isolate": False, "raise_exception": False}
    (fault,) = strideguard.check_op(wrapper, (), {"x": torch.randn(4, 8)}, **options).faults
    assert fault.repro is None


def test_the_sound_library_is_tried_and_passes(tmp_path):
    done, found = run(tmp_path, SUITE, "--strideguard-strict", SOUND="1")
    assert done.returncode == 0 and not found["advice"], done.stdout
    assert len(found["checked"]["wrappers"]) == 8 and found["checked"]["tried"] == ["negate_kernel"]


def test_a_gpu_is_found_and_a_run_without_layouts_is_no_pass(tmp_path):
    source = """
        import ctypes, subprocess, torch, triton.testing
        from library import negate_kernel
        def test_found():
            nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
            assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)) == 0
            query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
            assert (count.value, subprocess.check_output(query)) == (1, b"8.0\\n")
            assert torch.version.cuda
            assert triton.testing.do_bench(list, warmup=0, rep=0) >= 0
        def test_a_seed_and_an_offset():
            generator = torch.cuda.default_generators[0]
            def take():
                seed, offset = (state := generator.get_state()).view(torch.int64).tolist()
                state.view(torch.int64)[1] += 8
                generator.set_state(state)
                return seed, offset
            torch.manual_seed(7)
            before, first, second = generator.get_state(), take(), take()
            generator.set_state(before)
            assert first == take() != second and first[0] == 7 and first[1] % 4 == 0
        def test_an_override_runs_on_the_gpu_only():
            x, host = torch.ones(2, device="cuda"), torch.ones(2)
            with torch.library._scoped_library("aten", "IMPL") as library:
                library.impl("mul.Tensor", lambda a, b: torch.full_like(a, 7), "CUDA")
                library.impl("_fused_dropout", lambda a, *_: (a, a), "CUDA")  # none for a CPU
                assert torch._fused_dropout(x, 0.5)[0].tolist() == [1, 1]
                assert ((x * 2).tolist(), (host * 2.5).tolist()) == ([7, 7], [2.5, 2.5])
            assert (x * 2).tolist() == [2, 2]
        def test_a_kept_kernel_is_launched_again():
            x, y = torch.ones(2, 2, 4, device="cuda")
            kernel = negate_kernel[(1,)](x, y, 4, 4, True, 4)
            kernel[(2, 1, 1)](x, y, 4, 4)
            assert torch.equal(y, -x)
    """
    done, _ = run(tmp_path, source, "--strideguard-strict")
    assert done.returncode == 1 and "4 passed" in done.stdout, done.stdout
    assert "fails this run: kernels were launched, but no layout was tried" in done.stdout


def test_an_argument_may_be_or_hold_what_cannot_be_copied(tmp_path):
    (tmp_path / "holders.py").write_text(
        textwrap.dedent("""
        import functools, logging, threading, torch, triton, triton.language as tl
        TABLE = torch.arange(4)
        @triton.jit
        def kernel(x, y):
            tl.store(y + tl.arange(0, 32), -tl.load(x + tl.arange(0, 32)))
        def launch(kernel, x):
            kernel[(1,)](x, y := x.new_empty(x.shape))
            return y
        class Holder(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.launch, self.library = functools.partial(launch, kernel), torch
                self.lock, self.log = threading.Lock(), logging.getLogger("holders")
                self.run, self.weight = self.negated, torch.randn(4, 8, device="cuda")
            def negated(self):
                with self.lock:
                    return self.launch(self.weight)
            def forward(self):
                return self.run()
        """)
    )
    source = """
        import torch, holders
        def test_both():
            holders.launch(holders.kernel, torch.randn(4, 8, device="cuda"))
            holders.Holder()()
    """
    done, found = run(tmp_path, source)
    named = {(fault["op"], fault["argument"]) for fault in found["faults"]}
    assert named == {("launch", "x"), ("Holder.forward", "self.weight")}, done.stdout


def test_a_fixtures_call_is_tried_and_slots_count(tmp_path):
    source = """
        import pytest, torch, library
        class Batch:
            __slots__ = ("rows", "order", "unset")
        @pytest.fixture
        def gathered():
            batch = Batch()
            batch.rows = [torch.randn(4, 8, device="cuda")]
            batch.order = torch.tensor([1, 0], device="cuda")
            return library.gathers(batch)
        def test_nothing_more(request):
            assert len(request.getfixturevalue("gathered")) == 2
        def test_a_web_of_objects_is_given_up():
            web = [library.Batch([torch.ones(4, 8, device="cuda")], [0]) for _ in range(12)]
            for each in web:
                each.rows += web
            library.gathers(web[0])
    """
    done, found = run(tmp_path, source)
    assert "lead to over 10,000 values" in done.stdout and "profiler" not in done.stdout
    named = [(fault["op"], fault["argument"]) for fault in found["faults"]]
    assert named == [("gathers", "batch.rows[0]")], done.stdout


@pytest.mark.parametrize("is_sound", [True, False])
@pytest.mark.parametrize("as_op", [True, False])
@pytest.mark.parametrize("scale", [1, 1e30])
def test_rows_that_are_left_unwritten_are_no_fault_and_hide_none(is_sound, as_op, scale):
    def padded(x):
        stale = torch.full((64, 8), float(x.storage_offset() + x.stride(0)) * scale)
        del stale  # whose memory the allocator tends to hand out next
        y = x.new_empty(64, 8)
        y[:4] = x if is_sound else x.as_strided((4, 8), (8, 1))
        return y

    op = define("(Tensor x) -> Tensor", padded, lambda x: x.new_empty(64, 8)) if as_op else padded
    options = {"layouts": ["half", "padded"], "raise_exception": False}
    report = strideguard.check_op(op, (torch.randn(4, 8),), **options)
    assert len(report.faults) == (not is_sound) and not report.not_checked, report


def test_a_tensor_keeps_the_strides_that_the_caller_passes_beside_it():
    def told(x, y, row_stride, columns):
        return x.as_strided((4, 8), (row_stride, 1)) + y.as_strided((4, 1), (columns, 1))

    wrapper = Wrapper(told, told)
    call = wrapper.named((torch.randn(4, 8), torch.randn(4, 2), 8, 2), {})
    report = strideguard.check_op(wrapper, *call, isolate=False, raise_exception=False)
    assert [fault.argument for fault in report.faults] == ["y"] and "x offset" in report.checked
    assert "other strides of x" in str(report)


def test_a_call_that_raises_is_not_made_again(tmp_path):
    source = """
        import pytest, torch, triton, triton.language as tl
        @triton.jit
        def kernel(x):
            tl.store(x, 0.0)
        def fails(x):
            with open("calls", "a") as calls:
                calls.write("x")
            kernel[(1,)](x)
            raise ValueError
        def test_it():
            with pytest.raises(ValueError):
                fails(torch.randn(4, 8, device="cuda"))
    """
    done, _ = run(tmp_path, source)
    assert (tmp_path / "calls").read_text() == "x" and "1 passed" in done.stdout, done.stdout


def test_a_librarys_own_tuner_times_nothing(tmp_path):
    source = """
        import torch, triton, triton.language as tl
        @triton.jit
        def count(x, STEP: tl.constexpr):
            tl.store(x, tl.load(x) + STEP)
        class Tuner(triton.runtime.Autotuner):
            def run(self, *args, **kwargs):
                self.nargs = dict(zip(self.arg_names, args))
                best = min(self.configs, key=lambda c: self._bench(*args, config=c, **kwargs))
                return self.fn.run(*args, **kwargs, **best.all_kwargs())
        def test_once():
            configs = [triton.Config({"STEP": step}) for step in (1, 100)]
            tuned = Tuner(count, count.arg_names, configs, [], None, None, warmup=1, rep=1)
            tuned[(1,)](x := torch.zeros(1, device="cuda"))
            assert x.item() == 1
    """
    done, _ = run(tmp_path, source)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout


def test_helpers_that_get_contiguous_tensors_from_a_function_are_not_tried(tmp_path):
    source = """
        import torch, library, triton, triton.language as tl
        @triton.jit
        def kernel(x, y):
            tl.store(y + tl.arange(0, 32), -tl.load(x + tl.arange(0, 32)))
        def blind(x):
            kernel[(1,)](x, y := x.new_empty(x.shape))
            return y
        def alone(x):
            kernel[(1,)](x, y := x.new_empty(x.shape))
            return y
        class Negate(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: blind(x.contiguous()))
            backward = staticmethod(lambda ctx, g: library.takes_rows_for_dense(g.contiguous()))
        def test_function():
            x = torch.randn(4, 8, device="cuda", requires_grad=True)
            Negate.apply(x).sum().backward()
        def test_helpers():
            x = torch.randn(4, 8, device="cuda")
            assert torch.equal(blind(x), -x) and torch.equal(alone(x), -x)
    """
    done, found = run(tmp_path, source)
    assert {fault["op"] for fault in found["faults"]} == {"alone"}, done.stdout
    assert found["checked"]["functions"] == ["Negate"]


def test_a_fault_with_no_time_left_to_find_its_argument_names_the_layout_of_each():
    def add(x, y):
        if x.storage_offset() and y.is_contiguous():  # in the step after the first that fails
            raise OverBudget("no time is left")
        return x + y.as_strided(y.shape, (8, 1))

    wrapper = Wrapper(add, add)
    call = wrapper.named((torch.randn(4, 8), torch.randn(4, 8)), {})
    options = {"layouts": ["offset", "half"], "isolate": False, "raise_exception": False}
    (fault,) = strideguard.check_op(wrapper, *call, **options).faults
    assert fault.seen_with == ["x offset with y half"]


def test_a_guilty_argument_does_not_spoil_the_calls_for_the_others():
    calls = []

    def total(*rows):
        calls.append(rows)
        return sum(rows[1:], rows[0].as_strided((4, 8), (8, 1)))

    wrapper = Wrapper(total, total)
    call = wrapper.named(torch.randn(12, 4, 8).unbind(), {})
    layouts = ["half", "padded", "offset", "permuted", "stepped"]
    report = strideguard.check_op(
        wrapper, *call, layouts=layouts, isolate=False, raise_exception=False
    )
    assert [(fault.argument, fault.layout) for fault in report.faults] == [("rows[0]", "half")]
    assert len(report.checked) == 1 + 12 * len(layouts) > len(calls)


def test_later_sweeps_take_half_as_long_as_the_suite(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(allowance, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    given = allowance.Allowance()
    assert given.seconds_for({"a"}, call=7.5, budget=20) == 60
    given.tried.add("a")
    with given.spending():
        now[0] += 60
    assert given.seconds_for({"a"}, call=1, budget=20) == 0
    assert given.seconds_for({"a", "b"}, call=1, budget=20) == 20
    now[0] += 140
    assert given.seconds_for({"a"}, call=1, budget=20) == 10
    assert given.seconds_for({"a"}, call=1e6, budget=math.inf) == math.inf


EXTENSION = """
int cuDriverGetVersion(int *);
int asks(void) { int version; return cuDriverGetVersion(&version); }
"""


def test_a_library_with_compiled_parts_runs(tmp_path):
    (tmp_path / "part.c").write_text(EXTENSION)
    (tmp_path / "stub.c").write_text("int cuDriverGetVersion;")
    for command in (
        "cc -shared -fPIC -Wl,-soname,libcuda.so.1 stub.c -o stub.so",
        "cc -shared -fPIC part.c stub.so -o part.so",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True)
    source = """
        import ctypes, os, torch
        part = ctypes.CDLL("./part.so")
        def define(name, kernel):
            torch.library.define(f"asks::{name}", "(int device) -> int")
            torch.library.impl(f"asks::{name}", "default", kernel)
        define("get_max_shared_memory_per_block_device_attribute", lambda device: os._exit(1))
        define("ends", lambda device: os._exit(1))
        define("answers", lambda device: device + 7)
        def test_ends():
            torch.ops.asks.ends(0)
        def test_answers():
            assert part.asks() != 0 and torch.ops.asks.answers(1) == 8
            assert torch.ops.asks.get_max_shared_memory_per_block_device_attribute(0) > 2**16
            with torch.accelerator.device_index(0):
                start, end = (torch.Event(enable_timing=True) for _ in range(2))
            assert start.elapsed_time(end) >= 0
    """
    done, _ = run(tmp_path, source, "-rs")
    assert "1 passed, 1 skipped" in done.stdout, done.stdout + done.stderr
    assert "asks.ends.default ends the process without a real GPU" in done.stdout


def test_the_kernels_of_a_backward_count_as_tried(tmp_path):
    source = """
        import torch, library, triton, triton.language as tl
        @triton.jit
        def backward_kernel(x, y):
            tl.store(y + tl.arange(0, 32), -tl.load(x + tl.arange(0, 32)))
        class Negate(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: library.takes_rows_for_dense(x.contiguous()))
            @staticmethod
            def backward(ctx, grad):
                backward_kernel[(1,)](grad.contiguous(), result := grad.new_empty(grad.shape))
                return result
        def test_function():
            x = torch.randn(4, 8, device="cuda", requires_grad=True)
            Negate.apply(x).sum().backward()
    """
    done, found = run(tmp_path, source)
    assert found["checked"]["tried"] == ["backward_kernel", "negate_kernel"], done.stdout


def test_an_update_that_changes_nothing_in_the_suites_call_is_no_false_alarm():
    def put(out, values):
        out[1:] = values
        return out

    def by_strides(out, values):
        flat = out.as_strided((1 + 3 * out.stride(0) + 7 * out.stride(1),), (1,))
        rows, columns = torch.arange(1, 4)[:, None], torch.arange(8)
        flat[rows * out.stride(0) + columns * out.stride(1)] = values
        return out

    values, wrapper = torch.randn(3, 8), Wrapper(by_strides, by_strides)
    call = wrapper.named((put(torch.randn(4, 8), values), values), {})
    assert strideguard.check_op(wrapper, *call, layouts=["broadcast", "expanded"], isolate=False).ok


def test_another_layout_is_as_lazily_conjugated_as_the_suites():
    def stored(x):
        return x.conj() + 0 if x.is_conj() else x + 0

    wrapper, x = Wrapper(stored, stored), torch.randn(4, 8, dtype=torch.cfloat).conj()
    report = strideguard.check_op(wrapper, (), {"x": x}, layouts=["half"], isolate=False)
    assert "x half" in report.checked


def test_a_first_sweep_that_is_within_its_time_is_no_hang():
    def slow(x):
        time.sleep(0 if x.is_contiguous() else 1.5)
        return -x

    session = Session(Options(layouts=("half",), timeout=0.5, budget=1), sweeps=True)
    report = Report("slow")
    sweeps.sweep(session, Wrapper(slow, slow), ((), {"x": torch.randn(4, 8)}), report, seconds=60)
    assert "x half" in report.checked and not report.faults


def test_a_gather_may_leave_a_view_by_the_stride_that_it_is_told(tmp_path):
    source = """
        import torch, triton, triton.language as tl
        @triton.jit
        def told(x, y, row, column, step):
            tl.store(y + tl.arange(0, 8), tl.load(x + row + 2 * step + tl.arange(0, 8) * column))
        @triton.jit
        def blind(x, y):
            tl.store(y + tl.arange(0, 8), tl.load(x + 16 + tl.arange(0, 8)))
        def test_both():
            x, y = torch.randn(4, 8, device="cuda"), torch.empty(8, device="cuda")
            told[(1,)](x.as_strided((4, 8), (0, 1)), y, 0, 1, 8)
            blind[(1,)](x.as_strided((4, 8), (0, 1)), y)
    """
    done, found = run(tmp_path, source)
    assert [fault["op"] for fault in found["faults"]] == ["blind"], done.stdout

"""`watch("fallback")`: the program gets eager's results, from the call with the fault on."""

import copy
import logging
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import strideguard
from strideguard import LayoutError
from strideguard.blame import diagnosis
from strideguard.patches._infra.demo import rand
from strideguard.replay.graph import Reference
from strideguard.watching import session
from tests.harness import miscompiled
from tests.harness.miscompiled import gain, wrong_backward
from tests.support import line_of, python


def after_blame():
    for each in session.SESSIONS[-1].diagnoses:
        assert each.wait(600)


@pytest.mark.short
def test_results_updates_and_random_numbers_are_eagers(device, no_blame, capsys):
    def fn(x, count):
        count.add_(gain(x.sin()).sum())
        return x.mul_(2) + count, gain(x.cos()) * torch.rand_like(x)

    def run(fn):
        torch.manual_seed(1)
        x, count = rand(device, 4, 6), torch.zeros((), device=device)
        return [copy.deepcopy((fn(x, count), x, count)) for _ in range(5)]

    with strideguard.watch() as watch:
        got = run(torch.compile(fn))
    assert_close(got, run(fn), rtol=0, atol=0)
    assert [fault.kind for fault in watch.faults] == ["values"]
    assert "now runs wholly in eager; its forward takes" in capsys.readouterr().err


class Block(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.linear, self.norm = op, nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6)

    def forward(self, x):
        return self.op(self.norm(self.linear(x))).tanh()


def trained(op, device, wrap, call=lambda block, x: block(x), between=lambda: None):
    """Five blocks share one graph, so that some of their calls come after its first three."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(op) for _ in range(5))).to(device)
    blocks, optimizer = list(map(wrap, model)), torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(4):
        x = rand(device, 8, 6, grad=True)
        for block in blocks:
            x = call(block, x)
        x.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        between()
    return model.state_dict()


@pytest.mark.short
@pytest.mark.parametrize("op", [gain, wrong_backward], ids=["forward", "backward"])
def test_training_ends_with_eagers_weights_before_and_after_the_repair(op, device, capsys):
    want = trained(op, device, lambda block: block)
    with strideguard.watch() as watch:
        got = trained(op, device, torch.compile, between=after_blame)
    assert_close(got, want, rtol=1e-4, atol=1e-4)
    ((name, source),) = [(fault.op, fault.source) for fault in watch.faults]
    assert (name, source) == (str(op._opoverload), line_of(Block.forward, "self.op"))
    repaired = f"now runs recompiled, in 2 pieces, with 1 call of {name} left to eager; its forward"
    assert repaired in capsys.readouterr().err


@pytest.mark.parametrize("op", [gain, wrong_backward], ids=["forward", "backward"])
def test_a_recompute_runs_what_its_forward_ran(op, device, no_blame):
    def call(block, x):
        return checkpoint(block, x, use_reentrant=False)

    want = trained(op, device, lambda block: block, call)
    with strideguard.watch():
        got = trained(op, device, torch.compile, call)
    weights = [name for name in want if "running" not in name and "batches" not in name]
    assert_close([got[n] for n in weights], [want[n] for n in weights], rtol=1e-4, atol=1e-4)


def test_a_repair_that_is_wrong_too_is_not_used(capsys):
    def fn(x):
        return miscompiled.slightly(gain(x.sin()).cos()) + 1

    step, x = torch.compile(fn), torch.randn(4, 6)
    with strideguard.watch():
        step(x)
        after_blame()
        assert_close([step(x), step(x)], [fn(x)] * 2)
    assert_close(step(x), fn(x))
    assert "stays in eager: recompiled with 1 call of miscompiled.gain" in capsys.readouterr().err


def test_an_updated_input_keeps_its_gradient(device, no_blame):
    def grad(wrap):
        leaf = torch.linspace(0, 1, 6, device=device, requires_grad=True)
        wrap(lambda x, w: x.add_(gain(w.sin())) * 1)(y := leaf + 1, leaf)
        return y, torch.autograd.grad(y.square().sum(), leaf)

    with strideguard.watch():
        assert_close(grad(torch.compile), grad(lambda fn: fn))


def test_every_backward_through_a_kept_graph_is_corrected(device, no_blame):
    x = rand(device, 6, grad=True)
    with strideguard.watch():
        loss = torch.compile(lambda x: wrong_backward(x.sin()))(x).sum()
        grads = [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)]
    assert_close(grads, [2 * x.cos()] * 2)


def test_a_crash_of_compiled_code_gives_eagers_result(no_blame):
    def backend(gm, inputs):
        return lambda x: x.zero_() / "nothing"

    with strideguard.watch() as watch:
        assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2)).tolist() == [2, 2]
    assert watch.faults[0].kind == "crash"


def test_an_effect_is_not_repeated_and_one_that_got_a_wrong_value_raises(no_blame):
    calls = []
    tock = miscompiled.op("tock", lambda x: calls.append(1) or x.contiguous() + len(calls))
    tock.register_effect(torch.library.EffectType.ORDERED)
    step = torch.compile(lambda x: gain(tock(x).abs()))
    with strideguard.watch():
        assert [step(torch.zeros(1)).item() for _ in range(2)] == [2, 4] and len(calls) == 2
        with pytest.raises(LayoutError, match="cannot be given: the x of miscompiled::tock"):
            torch.compile(lambda x: tock(gain(x.sin())))(torch.ones(3))
    assert len(calls) == 3


def _late_fault(share, monkeypatch):
    monkeypatch.setattr(session, "SAMPLING_SHARE", share)
    step = torch.compile(lambda x: gain(x.relu()))
    with strideguard.watch() as watch:
        results = [step(torch.full((4,), n - 40.0))[0].item() for n in range(120)]
    return watch.faults, results[-1]


def test_a_sample_finds_a_fault_of_later_values_within_its_budget(no_blame, monkeypatch):
    assert _late_fault(0, monkeypatch) == ([], 79)
    torch._dynamo.reset()
    faults, last = _late_fault(1, monkeypatch)
    assert len(faults) == 1 and last == 158


def test_findings_and_skips_go_to_the_logger_once(no_blame, capsys):
    records, log = [], logging.getLogger("strideguard")
    handler = type("Handler", (logging.Handler,), {"emit": lambda _, r: records.append(r)})()
    log.addHandler(handler)
    try:
        with strideguard.watch("warn") as watch:
            for n in range(2):
                seen = []
                torch.compile(lambda x, n=n, seen=seen: seen.append(n) or gain(x.sin()))(
                    torch.ones(2)
                )
            told = [record.getMessage() for record in records]
    finally:
        log.removeHandler(handler)
    assert sum("it has side effects" in text for text in told) == 1 == len(watch.not_checked)
    assert any(text.startswith("a fault in the graph") for text in told)
    assert {r.levelname for r in records} == {"WARNING"} and not capsys.readouterr().err


@pytest.mark.parametrize("has_room", [True, False], ids=["beside_the_job", "after_it"])
def test_without_a_fork_blame_does_not_hold_the_job(has_room, monkeypatch):
    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return gain(x @ x) + 1

    monkeypatch.setattr(diagnosis, "can_fork", lambda: False)
    monkeypatch.setattr(Reference, "has_room_beside", lambda _: has_room)
    with strideguard.watch() as watch:
        torch.compile(fn)(torch.randn(4, 4))
        assert watch.faults[0].op is None
        after_blame()
        assert bool(watch.faults[0].op) == has_room
    assert (watch.faults[0].op, watch.faults[0].source) == (
        "miscompiled.gain.default",
        line_of(fn, "gain"),
    )


def test_a_progress_bar_is_no_thread_of_the_program():
    pytest.importorskip("tqdm")
    python("""
        import threading, tqdm
        from strideguard.process import threads
        bar = tqdm.tqdm(total=1)
        assert threading.active_count() == 2 and threads.is_alone()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        assert not threads.is_alone()
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_killed_job_leaves_no_worker():
    source = """if True:
        import os, time
        from strideguard.process.isolate import beside
        results = beside(lambda _: print(os.getpid(), flush=True) or time.sleep(600), 1, 600)
        next(results)
    """
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as job:
        assert int(job.stdout.readline()) != job.pid
        job.kill()
        assert job.communicate(timeout=60)[0] == b""  # the pipe closes with its last writer

"""`watch`, in this process."""

import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import strideguard
from strideguard import LayoutError
from strideguard.blame import diagnosis
from strideguard.patches._infra.demo import ops, rand
from strideguard.process import gpu, memory, threads
from strideguard.process.budget import OverBudget
from strideguard.process.errors import OutOfTime
from strideguard.replay import graph
from strideguard.watching import novelty
from tests.harness import miscompiled
from tests.support import line_of


def said(capsys):
    return capsys.readouterr().err


def small_model(device):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(128, 5)).to(device)


def train(model, device, autocast=False, steps=5):
    torch.manual_seed(1)
    torch._dynamo.reset()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    step = torch.compile(lambda x, y: F.cross_entropy(model(x), y))
    losses = []
    for _ in range(steps):
        with torch.autocast(device, torch.bfloat16, autocast):
            loss = step(rand(device, 6, 3, 6, 6), torch.randint(5, (6,), device=device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses, model.state_dict(), torch.get_rng_state()


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
def test_training_is_the_same_bit_for_bit_and_costs_no_compile(autocast, capsys):
    model = small_model("cpu")
    want = train(copy.deepcopy(model), "cpu", autocast)
    before = counters["stats"]["unique_graphs"]
    with strideguard.watch("raise"):
        got = train(model, "cpu", autocast)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert counters["stats"]["unique_graphs"] == before + 1
    assert said(capsys) == (
        "strideguard: 0 faults; checked 3 calls of compiled graphs (3 with backward); "
        "none was skipped\n"
    )


def test_training_raises_no_alarm(device):
    with strideguard.watch("raise"):
        losses, *_ = train(small_model(device), device, autocast=True)
    assert len(losses) == 5


@pytest.mark.short
def test_a_fault_is_told_with_its_line_before_blame_names_its_op(device, capsys):
    def fn(x):
        y = miscompiled.gain(x.sin())
        return y + 1

    step = torch.compile(fn)
    with strideguard.watch("warn"):
        step(rand(device, 4, 6))
        step(rand(device, 4, 6))
    text = said(capsys)
    parts = [
        f"a fault in the graph at {line_of(fn, 'gain')}\nvalues: output[0] differs",
        line_of(fn, "y + 1"),
        "looking for the guilty op, which takes compiles: at most 300 s",
        f"the guilty op is miscompiled.gain.default, at {line_of(fn, 'gain')}",
        "1 fault; checked 2 calls",
    ]
    places = [text.index(part) for part in parts]
    assert places == sorted(places) and text.count("a fault in") == 1


@pytest.mark.long
def test_blame_sees_through_dropout_also_where_it_may_switch_nothing(monkeypatch):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)

    def fn(x):
        return miscompiled.gain(checkpoint(attend, F.dropout(x, 0.2), use_reentrant=False)) + 1

    monkeypatch.setattr(diagnosis, "can_fork", lambda: False)
    monkeypatch.setattr(threads, "is_alone", lambda: False)
    guilty = "op: +miscompiled.gain"
    with pytest.raises(LayoutError, match=guilty), strideguard.watch("raise"):
        torch.compile(fn)(rand("cpu", 2, 2, 4, 8).requires_grad_())


@pytest.mark.parametrize("forks", [True, False], ids=["in_a_fork", "in_process"])
def test_blame_ends_at_its_time_limit(forks, no_blame, monkeypatch, capsys):
    monkeypatch.setattr(diagnosis, "can_fork", lambda could=diagnosis.can_fork: forks and could())
    monkeypatch.setitem(
        torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False
    )
    with strideguard.watch("warn"):
        torch.compile(lambda x: miscompiled.gain(x.sin()))(torch.randn(4, 6))
    assert "no op was found: 0 s were not enough" in said(capsys)


def test_without_a_fork_no_patch_is_switched_under_another_thread(monkeypatch):
    monkeypatch.setattr(diagnosis, "can_fork", lambda: False)
    strideguard.deactivate()
    seen, done = set(), threading.Event()

    def look():
        while not done.wait(0.005):
            seen.update(strideguard.activation.registry.wanted())

    threading.Thread(target=look, daemon=True).start()
    with pytest.raises(LayoutError) as caught, strideguard.watch("raise"):
        torch.compile(lambda x: x[1:].sin().t().argmax() + miscompiled.gain(x))(torch.randn(4, 6))
    done.set()
    (fault,) = caught.value.report.faults
    assert fault.op and not seen and fault.cured_by is None and "could not be tried" in fault.fix


def test_with_raise_no_call_gives_a_wrong_result_or_leaves_one_in_an_input(device, no_blame):
    step = torch.compile(lambda x: x.copy_(miscompiled.gain(x.sin())))
    x = rand(device, 4, 6)
    before = x.clone()
    with strideguard.watch("raise"):
        for _ in range(5):
            with pytest.raises(LayoutError, match="values"):
                step(x)
    assert torch.equal(x, before)


@pytest.mark.short
def test_a_wrong_gradient_is_raised_from_backward(device, no_blame):
    weight = nn.Parameter(rand(device, 4, 6))
    with strideguard.watch("raise"):
        loss = torch.compile(lambda x: miscompiled.wrong_backward(x * weight))(weight + 1).sum()
        with pytest.raises(LayoutError, match="gradient: the gradient of "):
            loss.backward()
    assert weight.grad is None


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_a_small_fault_is_found_in_bfloat16(dropout, device, monkeypatch):
    monkeypatch.setattr(diagnosis, "blame_graph", lambda *_: iter(()))
    first, norm = nn.Linear(16, 16).to(device), nn.LayerNorm(16).to(device)

    def fn(x):
        return norm(F.dropout(miscompiled.slightly(first(x)), dropout) + x).square().sum(0)

    with pytest.raises(LayoutError, match="values"), strideguard.watch("raise"):  # noqa: SIM117
        with torch.autocast(device, torch.bfloat16):
            torch.compile(fn)(rand(device, 32, 16))


@pytest.mark.parametrize("seed", [0, 1])
def test_numbers_that_cannot_be_repeated_are_no_fault_and_no_pass(seed, device, capsys):
    x = rand(device, 4, 6)
    torch.manual_seed(seed)
    with strideguard.watch("raise"):  # compiled code takes no seed for the unused draw
        torch.compile(lambda x: (torch.rand(2, device=device), x + torch.randn_like(x))[1])(x)
    line = said(capsys).splitlines()[-1]
    assert "nothing was checked" in line and "a deterministic recompile agrees" in line


def test_a_fault_under_dropout_is_named_though_the_whole_recompile_is_too_slow(device, monkeypatch):
    def model(x):
        x = miscompiled.gain(F.dropout(x, 0.5))
        for _ in range(40):
            x = x + 1
        return x

    def only_of_short_graphs(gm, *args, **kwargs):
        if len(gm.graph.nodes) > 40:
            raise OutOfTime
        return trial(gm, *args, **kwargs)

    trial = diagnosis.trial
    monkeypatch.setattr(diagnosis, "trial", only_of_short_graphs)
    with strideguard.watch("raise"), pytest.raises(LayoutError) as raised:
        torch.compile(model)(rand(device, 4, 6))
    assert [fault.op for fault in raised.value.report.faults] == ["miscompiled.gain.default"]


def _overlapping(device):
    pool = rand(device, 9)
    return pool[:6], pool[3:]


def test_a_call_whose_overlap_is_new_is_checked(device, no_blame):
    strideguard.deactivate()
    step = torch.compile(lambda a, b: a.add_(5) * b)
    with strideguard.watch("raise"):
        for _ in range(5):
            step(rand(device, 6), rand(device, 9)[3:])
        with pytest.raises(LayoutError):
            step(*_overlapping(device))


def test_new_offsets_are_checked_up_to_a_limit_that_is_told(device, capsys):
    step, pool = torch.compile(lambda x: x.sin(), backend="aot_eager"), rand(device, 40, 4)
    with strideguard.watch("warn"):
        for row in [*pool[:20], *pool[:20]]:
            step(row)
    line = said(capsys)
    assert f"checked {novelty.MOST} calls" in line and "other offsets than its first 8" in line


def clone_of_a_saved_value(x):
    y = (x @ x).clone()
    return y.sin(), y[None]


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (lambda x: F.channel_shuffle(x.view(2, 2, 3, 3), 2), "aliasing: output"),
        (lambda x: torch.xlogy(x, x.t().abs() + 1), "strides: output"),
        (clone_of_a_saved_value, "backward has overwritten output"),
    ],
)
def test_faults_of_stock_torch_that_are_not_in_the_values(fn, text, no_blame):
    strideguard.deactivate()
    with pytest.raises(LayoutError, match=text), strideguard.watch("raise"):
        x = torch.randn(6, 6, requires_grad=fn is clone_of_a_saved_value)
        results = torch.compile(fn)(x)
        results[0].sum().backward()


def test_views_updates_and_partial_gradients_are_followed(device, capsys):
    def fn(x, w, state):
        y = x @ w
        state.add_(y.sum(0))
        return y, y[1:].t(), x[0], state * w[0]

    step = torch.compile(fn, backend="aot_eager")
    x, w = rand(device, 3, 4, grad=True), rand(device, 4, 4, grad=True)
    with strideguard.watch("raise"):
        sum(t.square().sum() for t in step(x, w, w[1] * 2)).backward()
        torch.autograd.grad(step(x, w, w[1] * 2)[1].sum(), w)
        step(x, w, w[1] * 2)
    line = said(capsys)
    assert "checked 3 calls" in line and "(0 with" not in line
    assert line.endswith("not checked: the gradients of 1 call, whose backward did not run\n")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_and_a_kept_graph_work_as_unwatched(reentrant, device, capsys):
    block = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).to(device)
    compiled, x = torch.compile(block, backend="aot_eager"), rand(device, 4, 8, grad=True)
    (want,) = torch.autograd.grad(block(x).sum(), x)
    with strideguard.watch("raise"):
        loss = checkpoint(compiled, x, use_reentrant=reentrant).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    torch.testing.assert_close(x.grad, 2 * want)
    assert "(0 with" not in said(capsys)


def test_an_op_with_effects_runs_once_and_its_argument_is_compared(no_blame):
    calls = []
    tick = miscompiled.op("tick", lambda x: calls.append(1) or x.contiguous() + len(calls))
    tick.register_effect(torch.library.EffectType.ORDERED)
    with strideguard.watch("raise"):
        result = torch.compile(lambda x: tick(tick(x) * 0) * 2)(torch.zeros(3))
        assert calls == [1, 1] and result.tolist() == [4, 4, 4]
        with pytest.raises(LayoutError, match="the x of miscompiled::tick"):
            torch.compile(lambda x: tick(miscompiled.gain(x.sin())))(torch.ones(3))
    assert len(calls) == 3


def test_the_fakes_of_real_calls_are_compared_and_no_other_layout_is_tried(device, capsys):
    x = rand(device, 4, 6)
    with strideguard.watch("raise"):
        miscompiled.wrong_fake(x)
        with pytest.raises(LayoutError, match="your fake"):
            torch.ops.miscompiled.wrong_fake(x.t())
    assert "1 fault; checked the fakes of 2 calls of 1 custom op" in said(capsys)


@pytest.mark.short
def test_an_op_is_left_as_it_was_once_it_brings_nothing_new_or_the_watch_ends():
    op, x = torch.ops.miscompiled.sound.default, torch.ones(2)
    real, table = op._op, {op: 1}
    with strideguard.watch("warn"):
        assert op._op is not real and op in table
        if hasattr(torch.jit, "script"):
            assert "miscompiled::sound" in str(torch.jit.script(_scripted).graph)
        for _ in range(110):
            op(x)
        assert op._op is real
    assert torch.ops.miscompiled.gain.default._op.__class__ is real.__class__


@pytest.mark.short
def test_an_op_that_is_defined_during_the_watch_is_seen():
    with strideguard.watch("raise"), pytest.raises(LayoutError, match="late"):
        miscompiled.op("late", miscompiled.double, torch.empty_like)(torch.ones(3, 4).t())


@pytest.mark.short
@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="not in this torch")
def test_a_subclass_that_redispatches_an_op_is_asked_once():
    op, seen = torch.ops.miscompiled.sound.default, []

    class Logging(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return torch.overrides.redispatch_function(func, types, args, kwargs)

    with strideguard.watch("raise"):
        assert op(torch.ones(2).as_subclass(Logging)).tolist() == [2, 2]
    assert sum(func is op for func in seen) == 1


def _scripted(x):
    return torch.ops.miscompiled.sound(x)


def _raise(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "reason"),
    [
        (memory, "_free_bytes", lambda device: 0, "memory is short: MemoryError"),
        (graph.Reference, "run", _raise(torch.OutOfMemoryError("full")), "memory is short"),
        (graph.Reference, "facts", _raise(KeyError("ours")), "the check itself failed"),
    ],
)
def test_trouble_in_a_check_stays_out_of_the_job(
    owner, name, stand_in, reason, monkeypatch, capsys
):
    monkeypatch.setattr(owner, name, stand_in)
    x = torch.ones(2**23)
    with strideguard.watch("raise"):
        assert torch.equal(torch.compile(lambda x: x + 1, backend="aot_eager")(x), x + 1)
    line = said(capsys).splitlines()[-1]
    assert line.startswith("strideguard: nothing was checked; not checked") and reason in line


def test_a_call_in_a_capture_is_left_alone(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "is_capturing", lambda: True)
    sense = ops().sense
    with strideguard.watch("raise"):
        torch.compile(lambda x: sense(x), backend="aot_eager")(torch.ones(2, 2))
    assert "while a CUDA graph is captured" in said(capsys)


def test_a_bad_choice_is_named():
    with pytest.raises(
        ValueError, match=r"on_fault='stop': give one of \['fallback', 'warn', 'raise'\]"
    ):
        strideguard.watch("stop")


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
def test_a_check_keeps_no_memory_and_needs_no_garbage_collection(autocast):
    weight, x = nn.Parameter(torch.randn(300, 300)), torch.randn(64, 300)
    step = torch.compile(torch.autocast("cpu", enabled=autocast)(lambda x: (x @ weight).sin()))

    def bytes_left():
        with torch.profiler.profile(profile_memory=True) as profile:
            torch.autograd.grad(step(x).sum(), weight)
        events = profile.profiler.kineto_results.events()
        return sum(event.nbytes() for event in events if event.name() == "[memory]")

    with strideguard.watch("raise") as watch:
        torch.autograd.grad(step(x).sum(), weight)
        gc.disable()
        try:
            assert bytes_left() < x.nbytes / 2
        finally:
            gc.enable()
    assert "(2 with backward)" in repr(watch)


def test_what_a_check_adds_to_the_cuda_allocators_cache_is_given_back(monkeypatch):
    reserved, emptied = [5], []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(gpu, "is_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: reserved[-1])
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(reserved[-1]))
    for after in (5, 9):
        with memory.given_back():
            reserved.append(after)
    assert emptied == [9]


def test_a_limit_of_ours_inside_compiled_code_is_no_fault():
    def over_budget(*_):
        raise OverBudget("it would overrun")

    with strideguard.watch() as watch, pytest.raises(OverBudget):
        torch.compile(lambda x: x + 1, backend=lambda *_: over_budget)(torch.ones(2))
    assert not watch.faults


def test_an_input_that_backward_overwrites_is_restored(device, no_blame):
    def step(cache, weight):
        cache[1:] = cache[1:].cumsum(1)
        return cache * weight

    strideguard.deactivate()
    compiled, weight = torch.compile(step), rand(device, 4, 4, grad=True)
    with strideguard.watch() as seen:
        for _ in range(2):
            ours = rand(device, 4, 4)
            theirs = ours.clone()
            got = torch.autograd.grad(compiled(ours, weight).square().sum(), weight)
            want = torch.autograd.grad(step(theirs, weight).square().sum(), weight)
            torch.testing.assert_close((got, ours), (want, theirs))
    assert ["backward has overwritten cache" in str(fault) for fault in seen.faults] == [True]


class Counts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.count = count
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.count.add_(1)
        return grad * 2, None


def test_backward_may_update_what_eagers_does(device):
    x, count = rand(device, 4, grad=True), torch.zeros(2, device=device)
    with strideguard.watch("raise") as seen:
        torch.compile(Counts.apply, fullgraph=True)(x, count).sum().backward()
    assert count.tolist() == [1, 1] and not seen.faults

"""`explain` and the log: what the patches did, and at which line."""

import json
import logging
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import fresh_cache

import strideguard
from strideguard import explain
from strideguard.activation import log, registry
from strideguard.activation.selection import DEFAULT
from strideguard.patches import PATCHES, torch_version
from strideguard.patches._infra.demo import masks, ops, rand
from tests.support import line_of, python


def window(x):
    y = x + 1
    return y[:, 2:].as_strided((2, 2), (6, 1)) * 2


@pytest.mark.parametrize("export", [False, True])
def test_it_names_the_patch_the_op_and_the_line(export, device):
    told = explain(window, (rand(device, 4, 6),), export=export)
    (action,) = told.actions
    assert action[:3] == ("view.as_strided", "aten.as_strided.default", line_of(window, "y[:, 2:]"))
    assert action.what.endswith("no copy")
    assert str(told).splitlines() == ["window: 1 action", f"  {action}"]
    assert json.loads(told.to_json())["actions"] == [action._asdict()]


HEALTHY = {
    "matmul": lambda: (lambda x: (x @ x.T).relu(), rand("cpu", 4, 6)),
    "returned_view": lambda: (lambda x: x.sin().view(2, 12).t(), rand("cpu", 4, 6)),
    "cache_step": lambda: (lambda x: x[:, 1:2].mul_(2).sum(), rand("cpu", 4, 6)),
    "convolutions": lambda: (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)),
        rand("cpu", 2, 3, 8, 8),
    ),
    "transformer": lambda: (nn.TransformerEncoderLayer(16, 2, 32, 0.0), rand("cpu", 5, 2, 16)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_program_that_needs_nothing_gets_one_line(name):
    fn, x = HEALTHY[name]()
    told = explain(fn, (x,))
    assert not told.actions, told
    assert "needs no strideguard" in str(told) and "\n" not in str(told)


MASKED = {
    "no_question": (lambda y: y.sin().mean(2), False, False),
    "channels_last": (lambda y: F.avg_pool2d(y, 2), True, True),
    "short_cut_in_backward": (lambda y: y.cumsum(0), False, True),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_guess_at_a_masked_batch_is_told_only_if_one_is_made(name):
    layer, last, is_told = MASKED[name]
    x, (keep,) = rand("cpu", 5, 4, 6, 6, last=last, grad=True), masks("cpu", 5, 3)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        told = explain(lambda x, keep: layer(x[keep]), (x, keep))
    assert ("conv.followers" in {action.patch for action in told.actions}) == is_told, told


def test_with_the_patches_off_it_does_not_say_that_none_is_needed():
    with strideguard.disabled():
        assert "no patch is active" in str(explain(window, (rand("cpu", 4, 6),)))


@pytest.mark.filterwarnings("ignore:strideguard. .* but its fake promised")
@pytest.mark.parametrize("export", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_check_in_generated_code_counts_only_if_it_copies(export):
    op = ops().wrong_fake

    def fn(x):
        return op(x).sum(0)

    assert not explain(fn, (rand("cpu", 6, 4),), export=export).actions
    (action,) = explain(fn, (rand("cpu", 4, 6).t(),), export=export).actions
    assert (action.patch, action.source) == ("ops.wrong_fake", line_of(fn, "op(x)"))
    assert action.what.endswith("costs a copy")


def test_a_corrected_fake_is_told_again_though_torch_caches_fakes():
    x = rand("cpu", 2, 4, 3, 3, last=True)
    first, second = (
        explain(lambda x: ops().sense(F.logsigmoid(x)), (x,)).actions for _ in range(2)
    )
    assert first == second and "aten.rules" in {action.patch for action in first}


def test_backward_counts_and_the_arguments_and_the_module_are_left_alone(device):
    norm, x = nn.BatchNorm1d(4, device=device), rand(device, 3, 4)
    before = x.clone()
    told = explain(lambda x: norm(x.mul_(2)).unfold(1, 2, 1), (x,))
    assert "view.tangents" in {a.patch for a in told.actions} or torch.__version__ < "2.12"
    assert torch.equal(x, before) and not norm.running_mean.any() and norm.weight.grad is None


def test_what_cannot_be_explained_is_an_error_that_says_why():
    with pytest.raises(ValueError, match="made no graph"):
        explain(lambda x: 3, (torch.ones(2),))
    with pytest.raises(TypeError, match="args must be a tuple"):
        explain(window, 3)


SOURCE = """
def fn(x, weight, keep):
    y = torch.conv2d(x[keep], weight)
    return sense(F.logsigmoid(y)), (x + 1)[1:].as_strided((2,), (3,))
"""


def test_a_warm_cache_tells_the_same_at_the_lines_where_the_code_now_is(tmp_path):
    def logged(blank_lines):
        scope = {"torch": torch, "F": F, "sense": ops().sense}
        exec(compile("\n" * blank_lines + SOURCE, str(tmp_path / "model.py"), "exec"), scope)
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        heard.clear()
        torch.compile(scope["fn"], fullgraph=True)(*args)
        hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
        return hits, {
            (a.patch, a.op, a.what, int(a.source.split(":")[-1]) - blank_lines) for a in heard
        }

    args = rand("cpu", 6, 4, 7, 7), rand("cpu", 5, 4, 3, 3, last=True), *masks("cpu", 6, 3)
    heard, handler, logger = [], logging.Handler(), logging.getLogger("strideguard")
    handler.emit = lambda entry: heard.append(entry.args[0])
    logger.addHandler(handler)
    try:
        with fresh_cache():
            assert logged(0) == (0, set())  # nobody listens while the cache is filled
            logger.setLevel(logging.INFO)
            hits, warm = logged(5)
        with torch._inductor.config.patch(fx_graph_cache=False):
            assert logged(0) == (0, warm) and hits == 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    assert {"conv.format", "view.as_strided"} <= {patch for patch, *_ in warm}


def test_the_variable_logs_to_standard_error_once_beside_the_programs_own_logging(tmp_path):
    (tmp_path / "job.py").write_text(
        "import logging, torch, strideguard\n"
        "logging.basicConfig(level=logging.INFO)\n"
        "torch.compile(lambda x: x.unfold(0, 2, 3).neg_(), backend='aot_eager')(torch.ones(9))\n"
    )
    done = python(tmp_path / "job.py", STRIDEGUARD_LOG=" True")
    assert (
        done.stderr.count("job.py:3: aten.unfold_write on aten.neg_.default") == 1
        and not done.stdout
    )
    assert log.from_variable("off") == ""
    assert log.from_variable("ture").startswith("STRIDEGUARD_LOG is 'ture'. Valid values: 1, true")


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(DEFAULT))
def test_a_patch_that_changes_the_outcome_of_its_demo_is_named(name):
    if not PATCHES[name].needed_on(torch_version()) or name == "view.exported_inputs":
        pytest.skip("it changes nothing on this torch, or in the one call that explain makes")
    demo = import_module(f"strideguard.patches.{name}").demo("cpu")
    fn = demo.fn
    if demo.then:
        fn = lambda *args: torch.compiler.disable(demo.then)(*demo.fn(*args))  # noqa: E731
    with (
        registry.only(frozenset([name])),
        torch._inductor.config.patch(demo.config),
        torch._dynamo.config.patch(assume_static_by_default=not demo.dynamic),
        torch._dynamo.error_on_graph_break(not demo.then),
    ):
        told = [explain(fn, call, export=demo.export) for call in demo.calls]
    assert name in {action.patch for each in told for action in each.actions}


def test_a_corrected_out_argument_is_told():
    def fn(x):
        out = x.new_empty(x.shape)
        torch.msort(x, out=out)
        return sense(out)

    sense = ops().sense
    assert "aten.rules" in {a.patch for a in explain(fn, (rand("cpu", 4, 6).t(),)).actions}

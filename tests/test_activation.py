import re
import threading
import warnings

import pytest
import torch
import torch._inductor.compile_fx
from torch._dynamo.utils import counters
from torch._inductor import graph, ir, lowering
from torch._inductor.fx_passes import reinplace
from torch._inductor.utils import fresh_cache

import strideguard
from strideguard.activation import registry, selection
from strideguard.patches import PATCHES, torch_version
from strideguard.patches._infra import salt
from strideguard.patches.view import as_strided
from tests.support import assert_expected_inline, python

pytestmark = pytest.mark.short


def states():
    return {row.name: row.state for row in strideguard.status()}


def on():
    return {name for name, state in states().items() if state in ("active", "not needed")}


def test_the_import_loads_no_torch_and_the_patches_follow_it_in_two_stages():
    python(
        """
        import importlib.util, sys
        import strideguard
        state = lambda name: {row.name: row.state for row in strideguard.status()}[name]
        assert "torch" not in sys.modules and state("conv.format") == "waiting for torch"
        assert importlib.util.find_spec("torch") and state("conv.format") == "waiting for torch"
        import torch
        assert state("conv.format") == "active" and state("view.dtype") == "waiting for torch"
        assert "torch._inductor.compile_fx" not in sys.modules and "sympy" not in sys.modules
        assert type(torch.__loader__).__module__ != "strideguard.importhook"
        import torch._inductor.lowering, torch._inductor.compile_fx
        assert {row.state for row in strideguard.status()} <= {"active", "off", "not needed"}
        import torch.export._trace
        assert not any("strideguard" in type(finder).__module__ for finder in sys.meta_path)
        """
    )


def test_the_patches_follow_when_it_is_one_of_them_that_imports_torch():
    python(
        """
        import strideguard.patches._analysis.traced
        assert {row.state for row in strideguard.status()} <= {"active", "off", "not needed"}
        """
    )


def test_a_stage_that_a_patch_imports_is_not_missed():
    python(
        """
        import strideguard, torch
        from strideguard.activation import registry
        strideguard.deactivate()
        prepare = registry._prepare
        registry._prepare = lambda n: (__import__("torch._inductor.compile_fx"), prepare(n))[1]
        strideguard.activate()
        assert {row.state for row in strideguard.status()} <= {"active", "off", "not needed"}
        """
    )


def test_a_function_that_was_compiled_before_compiles_again(device):
    demo = as_strided.demo(device)
    compiled, (x,) = torch.compile(demo.fn), demo.calls[0]
    with strideguard.disabled():
        assert not torch.allclose(compiled(x), demo.fn(x))
    torch.testing.assert_close(compiled(x), demo.fn(x))


def test_undo_restores_torchs_own_objects():
    def objects():
        op = torch.ops.aten.upsample_nearest1d.vec
        classes = (
            graph.GraphLowering,
            ir.View,
            ir.Layout,
            torch.fx.Node,
            torch._subclasses.FakeTensor,
        )
        tables = [lowering.lowerings, op.py_kernels, torch.ops.aten.max_pool1d.default.py_kernels]
        return [dict(table) for table in (*tables, *map(vars, classes))]

    strideguard.deactivate()
    stock = objects()
    assert graph.GraphLowering.run_node.__code__.co_filename == graph.__file__
    for _ in range(2):
        strideguard.activate()
    assert all(
        now != before
        for now, before in zip(objects(), stock, strict=True)
        if before is not stock[4]
    )
    for _ in range(2):
        strideguard.deactivate()
    assert objects() == stock
    assert set(states().values()) == {"off"}


def test_a_family_or_a_patch_brings_only_what_it_needs():
    strideguard.deactivate()
    strideguard.activate("ops.mutation")
    assert on() == {"ops.mutation", "view.as_strided"}
    strideguard.activate("padding")
    assert {"ops.mutation", "padding.dynamic_batch", "view.freeze"} <= on()
    assert not {"padding.intermediates", "conv.format"} & on()
    with pytest.raises(
        ValueError, match=r"unknown patch name 'veiw'. Valid names: all, conv, view"
    ):
        strideguard.activate("conv", "veiw")
    assert "conv.format" not in on()


@pytest.mark.parametrize(
    ("value", "names"),
    [
        *((value, ["all"]) for value in ("", "1", "TRUE", " On ", "yes")),
        *((value, []) for value in ("0", "False", " OFF", "no")),
        (" conv , View,", ["conv", "view"]),
        ("1,padding.intermediates", ["all", "padding.intermediates"]),
    ],
)
def test_values_of_the_variable(value, names):
    assert selection.from_variable(value) == (selection.from_names(names), "")


def test_the_variable_limits_or_vetoes_the_import():
    source = (
        "import strideguard\nprint(*[r.name for r in strideguard.status() if r.state != 'off'])"
    )
    assert python(source, STRIDEGUARD="off").stdout == "\n"
    done = python(source, STRIDEGUARD="view.unfold, convs")
    assert done.stdout == "view.unfold\n"
    assert "STRIDEGUARD has an unknown patch name 'convs'. Valid names: all, conv," in done.stderr


def caught_while_activating():
    registry._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        strideguard.activate()
        strideguard.activate()
    return [str(warning.message) for warning in caught]


def test_a_changed_seam_skips_the_patch_whole_with_those_that_need_it(monkeypatch):
    strideguard.deactivate()
    stock = lowering.lowerings[torch.ops.aten.as_strided.default]
    monkeypatch.setattr(reinplace, "scatter_always_uses_mutation", lambda a, b: False)
    (message,) = caught_while_activating()
    assert message.startswith("strideguard: skipped view.as_strided, view.input_offset, view.")
    assert lowering.lowerings[torch.ops.aten.as_strided.default] is stock
    rows = {row.name: row for row in strideguard.status()}
    assert rows["view.dtype"].state == "active" and rows["ops.mutation"].state == "unavailable"
    assert_expected_inline(
        rows["ops.mutation"].reason,
        """depends on view.as_strided: torch._inductor.fx_passes.reinplace.scatter_always_uses_mutation takes (a, b), not (node)""",  # noqa: E501
    )
    strideguard.deactivate()


def test_an_older_torch_gets_one_warning_and_a_newer_one_gets_the_patches(monkeypatch):
    of_later_faults = {name for name in PATCHES if PATCHES[name].broken_from > torch_version()}
    strideguard.deactivate()
    monkeypatch.setattr(torch, "__version__", "2.10.1")
    assert caught_while_activating() == [
        "strideguard: torch 2.10.1 is older than 2.11, "
        "so no patch is applied and torch behaves as stock"
    ]
    assert not on()
    monkeypatch.setattr(torch, "__version__", "2.30.0a0+git1234")
    skipped = {re.search(r"skipped (\S+),", text)[1] for text in caught_while_activating()}
    assert skipped <= of_later_faults and on() == selection.DEFAULT - skipped
    strideguard.deactivate()


def test_warm_caches_keep_stock_and_each_version_of_the_patches_apart(monkeypatch):
    demo = as_strided.demo("cpu")
    (x,) = demo.calls[0]

    def compile_on_a_thread():
        torch._dynamo.reset()
        counters.clear()
        results = []
        thread = threading.Thread(target=lambda: results.append(torch.compile(demo.fn)(x)))
        thread.start()
        thread.join()
        hits = (
            counters["inductor"]["fxgraph_cache_hit"]
            + counters["aot_autograd"]["autograd_cache_hit"]
        )
        return torch.allclose(results[0], demo.fn(x)), bool(hits)

    with fresh_cache():
        for warm in (False, True):
            with strideguard.disabled():
                assert compile_on_a_thread() == (False, warm)
            assert compile_on_a_thread() == (True, warm)
        monkeypatch.setattr(salt, "source_digest", lambda: "another version")
        assert compile_on_a_thread() == (True, False)

"""Dynamo's own cache, and what users save: stock code is never passed off as patched."""

import warnings

import pytest
import torch
from torch._inductor.utils import fresh_cache
from torch.fx.experimental.proxy_tensor import make_fx

import strideguard
from tests.support import python

PRECOMPILED = """
import sys, torch
from torch._dynamo.precompile_context import PrecompileContext
from torch._dynamo.utils import counters

def window(x):
    return (x + 1)[:, 2:].as_strided((2, 2), (6, 1)) * 2

if sys.argv[1] == "before":
    import strideguard
compiled, x = torch.compile(window), torch.arange(24.0).view(4, 6)
if sys.argv[1] == "after":
    import strideguard
print(torch.equal(compiled(x), window(x)), bool(counters["dynamo_cache"]["dynamo_cache_hit"]))
PrecompileContext.save_to_dynamo_cache()
"""


@pytest.mark.long
def test_the_precompile_cache_keeps_stock_and_patched_apart(tmp_path):
    (tmp_path / "job.py").write_text(PRECOMPILED)
    variables = {"TORCH_CACHING_PRECOMPILE": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}

    def run(when):
        return python("job.py", when, cwd=tmp_path, STRIDEGUARD_LOG="1", **variables)

    assert run("never").stdout == "False False\n"
    assert run("after").stdout == "True True\n"  # the import drops what the decorator had loaded
    assert run("before").stdout == "True False\n"
    warm = run("before")
    assert warm.stdout == "True True\n" and "job.py:7: view.as_strided" in warm.stderr


def window(x):
    return (x + 1)[:, 2:].as_strided((2, 2), (6, 1)) * 2


def test_cache_artifacts_of_a_stock_process_serve_no_patched_one():
    x = torch.arange(24.0).view(4, 6)
    with fresh_cache(), strideguard.disabled():
        assert not torch.equal(torch.compile(window)(x), window(x))
        saved, _ = torch.compiler.save_cache_artifacts()
    with fresh_cache():
        torch.compiler.load_cache_artifacts(saved)
        assert torch.equal(torch.compile(window)(x), window(x))


def ahead_of_time(x, path):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        torch.compile(window, fullgraph=True).aot_compile(((x,), {})).save_compiled_function(path)

    def load():
        with open(path, "rb") as file:
            return torch.compiler.load_compiled_function(file)

    return load


def standalone(x, path):
    gm = make_fx(lambda x: (window(x),))(x)
    torch._inductor.standalone_compile(gm, [x], dynamic_shapes="from_example_inputs").save(
        path=path
    )
    return lambda: torch._inductor.CompiledArtifact.load(path=path)


@pytest.mark.parametrize("save", [ahead_of_time, standalone])
def test_loading_a_graph_that_was_saved_without_the_patches_warns(save, tmp_path):
    x = torch.arange(24.0).view(4, 6)
    with fresh_cache():
        with strideguard.disabled():
            load_stock = save(x, str(tmp_path / "stock"))
        load_patched = save(x, str(tmp_path / "patched"))
        with pytest.warns(RuntimeWarning, match="not compiled with the patches"):
            load_stock()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "strideguard")
            (result,) = torch.utils._pytree.tree_leaves(load_patched()(x))
    assert torch.equal(result, window(x))

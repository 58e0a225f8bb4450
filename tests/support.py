"""What the tests share."""

import itertools
import os
import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import torch

import strideguard
from strideguard.activation.selection import DEFAULT
from strideguard.checks.demos import generated_code
from strideguard.replay.compilers import Compiled
from strideguard.replay.function import seeds_for
from strideguard.replay.setting import CAPTURE, Setting
from strideguard.tensors.copies import Copier
from strideguard.tensors.trees import map_tensors, tensors

try:
    from expecttest import assert_expected_inline
except ImportError:  # on a machine without it, snapshots are compared and cannot be rewritten

    def assert_expected_inline(actual, expected):
        assert actual == expected


def same(fn, *calls, **options):
    """With the patches on, `fn` compiles to one graph that does what eager does."""
    options = {"layouts": "given", **options}
    with torch.set_grad_enabled(any(getattr(t, "requires_grad", False) for t in calls[0])):
        report = strideguard.check(fn, calls[0], more_args=calls[1:], **options)
    assert report.ok and not report.not_checked, report


def as_eager(fn, *calls, **options):
    """Results, their gradients and the inputs' whole storages are eager's. Strides may not be."""

    def observe(run, args):
        copier = Copier()
        args = map_tensors(copier, args)
        results = tensors(run(*args))
        if ends := [each for each in results if each.requires_grad]:
            torch.autograd.backward(ends, seeds_for(ends))
        leaves = [each.grad for each in copier.leaves.values()]
        return results, leaves, [x.new_empty(0).set_(x.untyped_storage()) for x in tensors(args)]

    torch._dynamo.reset()
    compiled = torch.compile(fn, **{"fullgraph": True, **options})
    with torch._dynamo.config.patch(CAPTURE):
        for args in calls:
            torch.testing.assert_close(observe(compiled, args), observe(fn, args))


def code_of(fn, *calls, patches=DEFAULT, sizes="auto", **config):
    """The source of each graph that is compiled for the calls, backward included."""
    setting = Setting(patches, sizes, config=config, fullgraph=True)
    with setting.applied(), generated_code() as sources:
        compiled = Compiled(fn, setting)
        for args in calls:
            result = compiled(*args)
            if getattr(result, "requires_grad", False):
                result.backward(torch.ones_like(result))
    return sources


def keeps_its_code(patch, fn, *calls, **options):
    def code(patches):
        sources = code_of(fn, *calls, patches=patches, **options)
        return [re.sub(r"#.*", "", source) for source in sources]

    return code(DEFAULT) == code(DEFAULT - {patch})


def allocations(source):
    """A line for each buffer that the code allocates, with its symbols named alike."""
    found = re.findall(r"= empty_strided_\w+\((.*), torch\.\w+\)", source)
    return re.sub(r"\b([su])\d+\b", r"\1", "\n".join(found))


def python(*args, cwd=None, check=True, **variables):
    """Run Python on arguments, or on one piece of source."""
    args = ("-c", textwrap.dedent(args[0])) if "\n" in str(args[0]) else args
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "ATEN_CPU_CAPABILITY": "default", **variables},  # no vector code
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def line_of(function, text):
    """file:line of the first line of the function that holds the text."""
    import inspect

    lines, first = inspect.getsourcelines(function)
    number = first + next(n for n, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function)}:{number}"


LIBRARY = torch.library.Library("test_ops", "FRAGMENT")
_numbers = itertools.count()


def define(schema, kernel, fake, tags=()):
    name = f"op{next(_numbers)}"
    LIBRARY.define(name + schema, tags=tags)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"test_ops::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.test_ops, name).default


def _double(x):
    x.mul_(2)


DOUBLE = define("(Tensor(a!) x) -> ()", _double, lambda x: None)


@contextmanager
def matmul_precision(name):
    before, torch.backends.cuda.matmul.fp32_precision = (
        torch.backends.cuda.matmul.fp32_precision,
        name,
    )
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def skips_a_graph(said):
    """Whether a watch has left anything unchecked but a function's Python."""
    return bool(re.search(r"(not checked:|\|) (?!the Python at)", said))

import dataclasses
import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import strideguard
from strideguard import cli
from strideguard.activation import registry
from strideguard.activation.selection import DEFAULT
from strideguard.patches import OLDEST, Patch
from strideguard.patches._hooks import dynamo
from strideguard.patches.alias import inputs as alias_inputs
from strideguard.process.errors import UsageError
from strideguard.search import fuzz, harm
from strideguard.search.case import BATCH, Case, Input, Turn
from strideguard.search.causes import Failure, excuse_for, is_the_same
from strideguard.search.findings import Finding
from strideguard.search.generate import generate
from strideguard.search.harm import against_stock, with_changing_calls
from strideguard.search.journal import Journal
from strideguard.search.judge import failure_of
from strideguard.search.shrink import shrink
from tests.support import python

FAULTY = Case(
    (Input("x0", (BATCH, 6), "permuted"),),
    (
        "v0 = x0.contiguous() + 1",
        "v1 = v0[:, 2:]",
        "v2 = v1.as_strided((2, 2), (6, 1))",
        "v3 = v2.cos()",
        "v4 = v0.sum(0)",
    ),
    ("v3",),
    padding=True,
)


def test_programs_are_seeded_varied_and_run_in_eager():
    cases = [generate(seed) for seed in range(120)]
    assert cases[:5] == [generate(seed) for seed in range(5)]
    assert {case.sizes for case in cases} == {"static", "dynamic", "unbacked"}
    assert {
        "as_strided",
        "conv2d",
        "cat",
        "sense",
        "sense_",
        "cond",
        "matmul",
        "branch",
        "loop",
        "region",
        "rotate_",
        "index_put",
    } <= {name for case in cases for name in case.operations()}
    assert {case.backend for case in cases} == {"inductor", "aot_eager", "eager", "export"}
    assert any(case.sliced for case in cases) and any(case.caller for case in cases)
    assert any(each.within for case in cases for each in case.inputs)
    assert {case.dtype for case in cases} == {"float32", "float64", "bfloat16", "int64"}
    for case in cases[:20]:
        assert Case.from_dict(json.loads(json.dumps(case.to_dict()))) == case
        for args, _ in case.calls("cpu") if "cond" not in case.operations() else ():
            assert torch.utils._pytree.tree_leaves(case.function()(*args))


def test_shrinking_keeps_only_what_the_failure_needs():
    small = shrink(FAULTY, lambda case: "as_strided" in case.source())
    assert small == Case(
        (Input("x0", (BATCH, 6)),), ("v2 = x0.as_strided((2, 2), (6, 1))",), ("v2",)
    )


def _excuse(*lines):
    case = Case((Input("x0", (BATCH, 2, 6, 2)),), lines, ("v0",), grad=True)
    failure = failure_of(case, frozenset(), "cpu")
    assert failure
    return excuse_for(case, failure)


def test_a_wrong_gradient_of_eager_is_excused_and_hides_no_other_fault():
    twice = "v0 = sense(F.instance_norm(x0, eps=0.1).permute(2, 3, 0, 1), False)"
    assert _excuse(twice) == "eager has two gradients"
    assert _excuse(twice, "v0 = (v0 + 1)[1:].as_strided((2, 2), (5, 1), 0) + v0.sum()") is None


def test_wrong_values_with_gradients_have_no_excuse():
    assert _excuse("v0 = (x0 + 1)[1:].as_strided((2, 2), (5, 1), 0) * 2") is None


def test_a_tiny_difference_is_not_taken_for_rounding_if_float64_shows_it_too():
    assert _excuse("v0 = (x0 + 1)[1:].as_strided((2, 2), (5, 1), 0) * 1e-6") is None


def test_a_seeded_slice_has_no_fault_with_the_patches(tmp_path, capsys):
    assert (
        cli.main(["fuzz", "--device=cpu", "--count=8", "--shrink=none", "--out", str(tmp_path)])
        == 0
    )
    assert "8 programs" in capsys.readouterr().out


@pytest.mark.long
def test_a_finding_is_shrunk_written_and_kept_across_an_interruption(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fuzz, "generate", lambda seed, edition: FAULTY)
    arguments = ["fuzz", "--device=cpu", "--count=1", "--workers=1", "--out", str(tmp_path)]
    add = Journal.add

    def interrupted(self, seed, **fields):
        add(self, seed, **fields)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", interrupted)
        assert cli.main(arguments) == 130
    with (tmp_path / "results.jsonl").open("a") as file:
        file.write('{"seed": 0, "patc')
    assert cli.main(arguments) == 0
    assert "mended by the patches: wrong numbers, in as_strided" in capsys.readouterr().out
    events = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [list(event)[1] for event in events[1:]] == ["stock", "patched", "shrunk"]
    assert len(events[-1]["shrunk"]["lines"]) <= 3
    assert "AssertionError" in python(tmp_path / "repro_0.py", check=False, PYTHONPATH="").stderr


def test_results_of_another_run_or_damaged_ones_are_left_alone(tmp_path):
    Journal(tmp_path, {"torch": "2.11"}).add(1, stock=None)
    before = (tmp_path / "results.jsonl").read_bytes()
    with pytest.raises(UsageError, match=r"holds results for .*2.11"):
        Journal(tmp_path, {"torch": "2.12"})
    assert (tmp_path / "results.jsonl").read_bytes() == before
    (tmp_path / "results.jsonl").write_bytes(before + b"rubbish\n")
    with pytest.raises(UsageError, match=r"line 3 of .* is damaged"):
        Journal(tmp_path, {"torch": "2.11"})


def test_the_first_edition_of_the_generator_stays_as_it_was_released():
    sources = "".join(generate(seed, 1).source() for seed in range(40))
    sources = sources.replace(", False)", ")")  # its probes ignored the storage offset
    assert hashlib.sha256(sources.encode()).hexdigest().startswith("a55b0295bfcf54d1")


def test_results_of_format_1_open_and_resume_with_their_own_programs(tmp_path, capsys):
    shutil.copy(Path(__file__).with_name("format_1.jsonl"), stored := tmp_path / "results.jsonl")
    stored.write_text(before := stored.read_text().replace("2.13.0+cpu", torch.__version__))
    arguments = ["fuzz", "--device=cpu", "--seed=7", "--count=7", "--shrink=none"]
    assert cli.main([*arguments, "--out", str(tmp_path)]) == 0
    assert "7 programs" in capsys.readouterr().out and stored.read_text().startswith(before)
    assert "F.conv3d(v2, x2, x3, stride=2)" in (tmp_path / "repro_11.py").read_text()
    assert Journal(tmp_path, {"torch": torch.__version__, "device": "cpu"}).edition == 1


@pytest.mark.parametrize(
    "line",
    [
        "v0 = branch(flag, lambda t: F.logsigmoid(t), lambda t: t.sin(), x0)",
        "v0 = loop('while', lambda t: F.logsigmoid(t), x0)",
    ],
)
def test_control_flow_that_a_corrected_op_would_break_is_caught(line, monkeypatch):
    inputs = Input("x0", (BATCH, 6), "permuted"), Input("flag")
    case = Case(inputs, (line,), ("v0",), backend="aot_eager")
    assert failure_of(case, frozenset(), "cpu") is None
    assert failure_of(case, DEFAULT, "cpu") is None
    monkeypatch.setitem(registry._ALL, "view.branches", Patch(fixed_in=OLDEST))
    monkeypatch.setitem(registry._ALL, "view.carries", Patch(fixed_in=OLDEST))
    assert failure_of(case, DEFAULT, "cpu").kind == "crash"
    strideguard.deactivate()


def test_a_compile_for_every_slice_is_caught(monkeypatch):
    line = "v0 = x0.as_strided((2, 2), (6, 1), 0) + 1"
    case = Case((Input("x0", (BATCH, 6)),), (line,), ("v0",), sliced=True)
    assert failure_of(case, DEFAULT, "cpu") is None
    monkeypatch.setattr(dynamo, "_has_changed", lambda source, offset: False)
    assert failure_of(case, DEFAULT, "cpu").kind == "recompiles"


def test_overlapping_inputs_are_caught_and_keep_their_overlap_in_the_repro(tmp_path):
    inputs = Input("x0", (BATCH, 3)), Input("x1", (4, 3), within="x0")
    case = Case(inputs, ("x0.add_(1)", "v1 = x0 * x1"), ("v1",), backend="aot_eager")
    assert failure_of(case, frozenset(), "cpu").kind == "values"
    assert failure_of(case, DEFAULT, "cpu") is None
    (tmp_path / "repro.py").write_text(case.script("wrong", "cpu", frozenset()))
    assert "is off by" in python(tmp_path / "repro.py", check=False).stderr


def test_a_result_that_shares_memory_has_no_excuse():
    lines = "v0 = x0.slice_scatter(x0[:1] + 1, 0, 1, 2)", "x0.copy_(v0)"
    case = Case((Input("x0", (BATCH, 3)),), lines, ("v0",))
    failure = failure_of(case, frozenset(), "cpu")
    assert failure.kind == "aliasing" and excuse_for(case, failure) is None


def test_only_a_shrunk_program_is_excused_and_none_shrinks_into_an_excuse():
    case = Case((Input("x0", (BATCH, 3)),), ("v0 = x0 + 1",), ("v0",))
    fault, rounding = Failure("values", "differs"), Failure("rounding", "differs")
    counts = [Finding(rounding, rounding, case, rounding, each).counts() for each in (True, False)]
    assert [(each["excused"], each["patched"]) for each in counts] == [(True, False), (False, True)]
    norm = Case(case.inputs, ("v0 = F.layer_norm(x0, (3,)).view(torch.int32)",), ("v0",))
    tiny = Failure("values", "output differs, by up to 1e-07")
    assert is_the_same(norm, fault, case, fault)
    assert not is_the_same(norm, fault, norm, tiny)
    assert not is_the_same(case, fault, case, Failure("gradient", "differs"))


def test_programs_for_the_search_for_harm_change_from_call_to_call():
    cases = [with_changing_calls(seed) for seed in range(60)]
    assert cases[3] == with_changing_calls(3)
    assert all(Case.from_dict(json.loads(json.dumps(case.to_dict()))) == case for case in cases)
    turns = [turn for case in cases for turn in case.turns]
    assert {0, 1, 7} < {turn.batch for turn in turns} and len({t.start for t in turns}) > 9
    assert any(each.within and case.grad for case in cases for each in case.inputs)
    assert {"branch", "loop", "narrow", "lerp_"} <= {n for c in cases for n in c.operations()}


def test_some_programs_are_long_chains_of_updates_of_a_buffer():
    chains = [with_changing_calls(seed) for seed in range(0, 300, 5)]
    assert all(len(case.lines) >= 6 for case in chains)
    training = [case for case in chains if case.grad and "v0.copy_(" in case.source()]
    assert [x.requires_grad for x in training[0].calls("cpu")[0][0]] == [False, True]
    assert any(re.search(r"(v\d+)\.copy_\(\1\)", case.source()) for case in chains)
    assert any("sense_" in case.operations() and case.grad for case in chains)


OVERLAPPING = Case(
    (Input("x0", (BATCH, 3)), Input("x1", (4, 3), within="x0")),
    ("v1 = x1.sum()", "x0.add_(1)"),
    ("v1",),
    backend="aot_eager",
    turns=tuple(Turn(4, True, None, shift, True) for shift in (None, *range(1, 8))),
)


def test_an_error_or_a_compile_too_many_is_harm_only_if_stock_torch_has_neither(monkeypatch):
    def sides(case=OVERLAPPING):
        found = against_stock(case, "cpu", 120)
        return {side: failure and failure.kind for side, failure in found.items()}

    assert sides() == {"patched": None}
    monkeypatch.setattr(harm, "MORE_COMPILES", 0)
    assert sides() == {"patched": "recompiles", "stock": None}
    monkeypatch.setattr(alias_inputs, "update_in_order", lambda *args: 1 / 0)
    assert sides() == {"patched": "crash", "stock": None}
    read_late = dataclasses.replace(OVERLAPPING, lines=OVERLAPPING.lines[::-1])
    assert sides(read_late) == {"patched": "crash", "stock": "values"}


def test_a_search_for_harm_reports_it_and_keeps_its_results_apart(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fuzz, "with_changing_calls", lambda seed: OVERLAPPING)
    monkeypatch.setattr(alias_inputs, "update_in_order", lambda *args: 1 / 0)
    arguments = ["fuzz", "--device=cpu", "--count=1", "--workers=1", "--out", str(tmp_path)]
    assert cli.main([*arguments, "--harm", "--shrink=none"]) == 1
    assert "1 program: the patches harm 1; 0 fail on stock" in capsys.readouterr().out
    assert cli.main(arguments) == 2

"""Each threshold, with a pair of results on either side of it; and what no rule may hide."""

import math

import pytest
import torch

from strideguard.compare import distance, doubts, rules, thresholds
from strideguard.process.errors import Broken, NoMemory
from strideguard.report.standalone import assert_within
from tests.harness.made_up import comparison, verdict

ONES = torch.ones(1000)
SIGNS = torch.tensor([1.0, -1.0]).repeat(500)  # noise that leaves the norm
STEPS = torch.arange(1000)


def noisy(size, want=ONES):
    return want + size * SIGNS[: len(want)]


def first(count, by, want=ONES):
    return want + by * (STEPS[: len(want)] < count) * SIGNS[: len(want)].to(want.dtype)


def when(field, value, want=ONES):
    """Eager's runs: `value` where that field of the variation is set."""
    return lambda vary: value if getattr(vary, field) else want


def fused_run(got, sound, want=ONES, **more):
    return verdict(got, want, when("fused", sound, want), half=True, **more)


def moved_by_its_inputs(times, want=ONES):
    return lambda vary: noisy(times * vary.perturb, want)


def tips_from(size, tipped, want=ONES):
    return lambda vary: tipped if vary.perturb >= size else want


def masked(value):
    want = ONES.index_fill(0, STEPS[:1], value)
    return verdict(want + 0.01 * (STEPS == 5), want)


def half_of_them_large(rest):
    want = ONES * rest - 1e4 * (STEPS % 2)
    return verdict(want + 0.3 * (STEPS == 4), want)


def before(average, worst):
    return {("values", "it"): distance.Size(average, worst)}


def cancelled(error, true):
    others = when("widen", ONES * true, ONES * true)
    return verdict(noisy(error, ONES * true), ONES * true, others, inputs=[ONES])


def junk(value, wide):
    return verdict(ONES * 2, ONES, when("widen", ONES * wide), inputs=[ONES * value])


def of_dtype(dtype, error):
    want = ONES.to(dtype)
    return verdict(noisy(error, ONES.double()).to(dtype), want)


def of_few(count):
    want = ONES[:count]
    return fused_run(noisy(0.07, want), noisy(0.02, want), want)


def one_way(count, of):
    """Opposite perturbations tip every other element each, and so all together."""
    want = ONES[:of] * 10

    def others(vary):
        return want + (SIGNS[:of] * vary.perturb > 0)

    return verdict(want + (STEPS[:of] < count), want, others)


def flips(count):
    return verdict(
        STEPS + (count > STEPS) * 500, STEPS, when("widen", STEPS + (count > STEPS), STEPS)
    )


def wide(got, exact):
    return verdict(got, ONES, when("widen", exact))


def gradient(got, others):
    return verdict(got, ONES, others, "gradient")


# For each threshold: a function, and its verdict for an argument on each side of it.
SIDES = {
    "TOLERANCE": (lambda x: of_dtype(torch.float32, x), {1.9e-4: "tolerance", 2.1e-4: "different"}),
    "FLOAT8_TOLERANCE": (
        lambda x: of_dtype(torch.float8_e4m3fn, x),
        {0.125: "tolerance", 0.375: "different"},
    ),
    "MASK_SIZES": (masked, {-8000: "tolerance", -1e4: "different", -1e9: "different"}),
    "MASK_GAP": (half_of_them_large, {100: "different", 400: "tolerance"}),
    "SLACK": (lambda x: wide(noisy(x), noisy(1e-3)), {3.9e-3: "wider", 4.3e-3: "different"}),
    "EVEN_SLACK": (
        lambda x: fused_run(noisy(x), noisy(0.01)),
        {0.019: "fused", 0.021: "different"},
    ),
    "LUMPY_SLACK": (
        lambda x: fused_run(first(8, x), first(8, 0.1)),
        {0.29: "fused", 0.31: "different"},
    ),
    "LUMPS": (lambda n: fused_run(first(n, 0.29), first(n, 0.1)), {14: "fused", 18: "different"}),
    "FEW": (of_few, {64: "fused", 66: "different"}),
    "NORM_CHANGE": (lambda x: fused_run(ONES * x, noisy(0.05)), {1.04: "fused", 1.05: "different"}),
    "NEAR_MISS": (
        lambda x: verdict(
            noisy(x), ONES, lambda v: noisy(0.4) if v.fused and v.seed else ONES, half=True
        ),
        {0.49: "fused", 0.51: "different"},
    ),
    "WIDEST_SPREAD": (
        lambda x: gradient(noisy(0.1), when("perturb", noisy(x))),
        {0.19: "perturbed", 0.21: "different"},
    ),
    "ANOTHER_PROGRAM": (
        lambda x: wide(noisy(0.01), noisy(x)),
        {0.009: "wider", 0.011: "different"},
    ),
    "WORST_ELEMENT": (lambda x: wide(first(1, x), ONES), {9e-4: "wider", 1.1e-3: "different"}),
    "MOST_FLIPS": (flips, {100: "wider", 101: "different"}),
    "CANCELLED": (lambda x: cancelled(1e-6, x), {9e-10: "cancellation", 2e-9: "different"}),
    "CANCELLED_REST": (lambda x: cancelled(x, 0), {9e-6: "cancellation", 2e-5: "different"}),
    "PERTURBATION": (
        lambda x: gradient(noisy(x), moved_by_its_inputs(10)),
        {9e-4: "perturbed", 3.9e-3: "jump", 4.1e-3: "different"},
    ),
    "TIPPING": (
        lambda x: verdict(first(1, 1), ONES, tips_from(x, first(1, 1))),
        {3.9e-6: "jump", 4.1e-6: "different"},
    ),
    "ONE_WAY": (lambda n: one_way(n, 100), {89: "jump", 90: "different"}),
    "ONE_WAY_LEAST": (lambda n: one_way(n, n), {16: "jump", 17: "different"}),
    "AS_BEFORE": (
        lambda x: fused_run(noisy(x), ONES, proven=before(0.002, 0.002)),
        {0.0039: "as_before", 0.0041: "different"},
    ),
    "HUGE": (lambda x: junk(x, 5), {1e12: "different", 2e12: "overflow", math.nan: "different"}),
    "LEAST_MASK": (lambda x: junk(x, 5), {-3.2e38: "overflow", -3.4e38: "different"}),
    "OVERFLOWED": (lambda x: junk(1e30, x), {0.6: "different", 0.4: "overflow"}),
}


def test_every_threshold_has_its_pair():
    assert set(SIDES) == set(filter(str.isupper, vars(thresholds)))


@pytest.mark.short
@pytest.mark.parametrize("name", SIDES)
def test_the_verdict_hangs_on_the_threshold(name):
    judge, verdicts = SIDES[name]
    assert {argument: judge(argument) for argument in verdicts} == verdicts
    assert len(set(verdicts.values())) > 1


def test_the_docs_list_the_rules_and_the_doubts_in_their_order(pytestconfig):
    page = (pytestconfig.rootpath / "docs/harness.md").read_text()
    places = [page.index(f"| `{each.__name__}` |") for each in (*rules.RULES, *doubts.DOUBTS)]
    assert places == sorted(places)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("share", [1, 500, 990])
@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min, -math.inf, math.nan])
def test_special_elements_hide_no_fault_and_must_stay_where_they_are(fill, share, half):
    want = torch.randn(1000).masked_fill(share > STEPS, fill)
    others = when("fused", noisy(0.01, want), want)
    assert verdict(noisy(0.01 if half else 1e-6, want), want, others, half=half) in (
        "fused",
        "tolerance",
    )
    assert verdict(want + 0.5 * (STEPS == 995), want, others, half=half) == "different"
    assert verdict(want.masked_fill(STEPS == 0, 1), want, others, half=half) == "different"
    assert verdict(want.masked_fill(STEPS == 995, fill), want, others, half=half) == "different"


@pytest.mark.parametrize("rest", [0, 1, 1e5])
def test_outliers_are_judged_by_the_same_rules_as_the_rest(rest):
    want = (ONES * rest).index_fill(0, STEPS[:4], 1e5)
    assert fused_run(first(4, 9e3, want), first(4, 4e3, want), want) == "fused"
    assert fused_run(first(4, 2e4, want), first(4, 4e3, want), want) == "different"


def test_an_element_that_overflows_only_in_eager_is_no_fault():
    exact = ONES.index_fill(0, STEPS[:1], 6e4)
    want = exact.index_fill(0, STEPS[:1], math.inf).half()
    assert verdict(exact.half(), want, when("widen", exact, want)) == "tolerance"


def test_one_wrong_element_is_not_lost_among_many_or_behind_another_program():
    want = torch.randn(100_000)
    got = want + 0.05 * (torch.arange(100_000) == 7)
    assert "1 of 100000" in comparison(got, want).faults[0].message
    assert verdict(got, want, when("widen", torch.randn(100_000).double(), want)) == "different"


@pytest.mark.parametrize("place", [(0, 0, 0), (0, 1, 5), (0, 2, -1)])
def test_a_tensor_that_is_compared_in_pieces_has_each_looked_at_in_any_layout(device, place):
    length = (distance._CPU_PIECE if device == "cpu" else distance._GPU_PIECE) + 1
    want = torch.rand(1, 3, length, device=device)
    got = want.mT.contiguous().mT
    assert distance.Gap(got, want).is_near(1e-4)
    got[place] += 1
    assert not distance.Gap(got, want).is_near(1e-4)
    assert f"in 1 of {3 * length} elements" in distance.Gap(got, want).in_words(1e-4)


@pytest.mark.parametrize(("spreads", "expected"), [([1, 1, 4], "fused"), ([1], "different")])
def test_one_lucky_sample_of_the_rounding_raises_no_alarm(spreads, expected):
    def others(vary):
        return noisy((spreads[vary.seed % len(spreads)] if vary.fused else 1) / 1000)

    assert verdict(noisy(0.006), ONES, others, "gradient", half=True) == expected


@pytest.mark.parametrize(("factor", "expected"), [(1.008, "half_gradient"), (1.03, "different")])
def test_a_few_gradients_that_eager_rounded_to_a_half_have_its_tolerance(factor, expected):
    bias = torch.tensor([0.3, -0.3]).bfloat16().float()
    assert verdict(bias * factor, bias, kind="gradient", half=True) == expected


@pytest.mark.parametrize(("times", "expected"), [(1, "rare_rounding"), (1.8, "different")])
def test_a_small_fault_does_not_pass_by_the_luck_of_a_retrial(times, expected):
    def retry(vary):
        return noisy((times if vary.perturb > 1e-6 else 3) / 1000)

    assert fused_run(noisy(0.003), noisy(0.001), kind="gradient", retry=retry) == expected


def test_a_whole_result_that_one_tie_shifts_is_neither_passed_nor_a_fault():
    assert verdict(ONES * 1.1, ONES, tips_from(1e-6, ONES * 1.1)) == "tipped_whole"


@pytest.mark.parametrize(("alike", "expected"), [(True, "different"), (False, "random_numbers")])
def test_a_random_value_is_judged_only_with_the_same_numbers(alike, expected):
    assert verdict(ONES * 2, ONES, when("reseed", ONES * 3), alike=alike) == expected


def test_a_program_without_a_wider_run_gains_no_tolerance():
    def others(vary):
        return None if vary.widen else ONES

    assert verdict(noisy(0.01), ONES, others, half=True) == "no_wider_run"
    assert verdict(noisy(0.1), ONES, others, half=True) == "different"


@pytest.mark.parametrize(("error", "raised"), [(KeyError, Broken), (MemoryError, NoMemory)])
def test_an_error_of_ours_in_a_further_run_ends_the_check(error, raised):
    def others(vary):
        raise error("ours")

    with pytest.raises(raised, match="ours"):
        verdict(noisy(0.01), ONES, others, half=True)


@pytest.mark.parametrize("got", [noisy(0.2), ONES * 1.07, first(1, 0.5), first(1, math.inf)])
def test_a_fault_states_its_distance_and_a_repro_holds_to_it(got):
    (fault,) = comparison(got, ONES, when("fused", noisy(0.05)), half=True).faults
    assert f"the rule {fault.rule} allows {fault.allowed:.3g}" in str(fault)
    assert fault.distance is None or fault.distance > fault.allowed
    with pytest.raises(AssertionError):
        assert_within([got], [ONES], fault.measure, fault.allowed)
    assert_within([noisy(1e-5)], [ONES], fault.measure, fault.allowed)

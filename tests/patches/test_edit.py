import functools
import types
from unittest import mock

import pytest

from strideguard.base.edit import Edit, Rules, SeamError


def owner():
    class Owner:
        @classmethod
        def make(cls, x, size=None):
            return [x]

    return Owner


def adds(word):
    return lambda original, cls, x, size=None: [*original(cls, x, size), word]


def test_edits_come_and_go_in_any_order_and_leave_the_original():
    cls = owner()
    original = vars(cls)["make"]
    first, second = Edit(), Edit()
    first.wrap(cls, "make", adds("first"))
    second.wrap(cls, "make", adds("second"))
    first.apply()
    second.apply()
    assert cls.make(0) == [0, "first", "second"]
    first.undo()
    assert cls.make(0) == [0, "second"]
    second.undo()
    assert vars(cls)["make"] is original


@pytest.mark.parametrize("they_come_first", [True, False])
@pytest.mark.parametrize(
    "decorate", [functools.wraps, lambda _: lambda f: f], ids=["wraps", "bare"]
)
def test_undo_leaves_another_librarys_wrapper(they_come_first, decorate):
    module = types.ModuleType("module")
    module.f = lambda x: [x]

    def their_turn():
        inner = module.f
        module.f = decorate(inner)(lambda *args, **kwargs: [*inner(*args, **kwargs), "theirs"])
        return module.f

    theirs = they_come_first and their_turn()
    for _ in range(2):
        edit = Edit()
        edit.wrap(module, "f", lambda original, x: [*original(x), "ours"])
        with edit:
            theirs = theirs or their_turn()
            assert sorted(module.f("!")) == ["!", "ours", "theirs"]
        assert module.f is theirs
        assert module.f("!") == ["!", "theirs"]


def test_a_table_that_is_restored_after_the_patches_went_off_and_on_still_has_them():
    table = {"f": (stock := lambda x: [x])}
    edit = Edit()
    edit.wrap(table, "f", lambda original, x: [*original(x), "ours"])
    with edit:
        with mock.patch.dict(table):
            edit.undo()
            edit.apply()
        assert table["f"]("!") == ["!", "ours"]
    assert table["f"] is stock


@pytest.mark.parametrize(
    ("key", "wrapper", "message"),
    [
        ("gone", adds(""), "Owner.gone is missing"),
        (
            "make",
            lambda original, cls, y, size: None,
            r"takes \(cls, x, size\), not \(cls, y, size\)",
        ),
        ("make", lambda original, cls, x: None, r"takes \(cls, x, size\), not \(cls, x\)"),
    ],
)
def test_a_changed_seam_is_named(key, wrapper, message):
    with pytest.raises(SeamError, match=message):
        Edit().wrap(owner(), key, wrapper)


def test_a_filled_slot_that_was_copied_still_works_after_the_undo():
    table, edit = {}, Edit()
    edit.fill(table, "op", lambda original, x: original(x) + 1, abs)
    with edit:
        copied = table["op"]
        assert copied(-2) == 3
    assert table == {} and copied(-2) == 2


def test_what_only_instances_have_can_be_needed_and_is_missed_after_a_rename():
    class Base:
        def __init__(self):
            self.buffers = []

    class Graph(Base):
        def run(self):
            return self.nodes

    Edit().need(Graph, "buffers")
    with pytest.raises(SeamError, match=r"Graph\.nodes is missing"):
        Edit().need(Graph, "nodes")


def test_a_rule_that_two_patches_ask_for_runs_once_until_both_are_undone():
    rules, first, second = Rules(lambda edit: None), Edit("first", 1), Edit("second", 2)
    for edit in (first, second):
        edit.register(rules, len)
        edit.apply()
    assert list(rules) == [("first", len)]
    first.undo()
    assert list(rules) == [("second", len)]

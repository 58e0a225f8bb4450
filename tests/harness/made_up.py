"""A runner whose runs are made up, to try the comparison without compiling."""

import torch

from strideguard.compare.compare import compare
from strideguard.compare.runner import Facts
from strideguard.compare.runs import Run
from strideguard.process.errors import FailsInEager


class MadeUp:
    """`others` and `retry` give a run's one value for a variation; None if there is no such run."""

    def __init__(self, key, others, retry, alike, facts):
        self.key, self.others, self.retry, self.alike, self.facts = key, others, retry, alike, facts

    def _run(self, value):
        if value is None:
            raise FailsInEager("it has no such kernel")
        return Run({self.key: value})

    def eager(self, vary):
        return self._run(self.others(vary))

    def tested(self, vary):
        return self._run(self.retry(vary))

    def draw_alike(self):
        return self.alike


def comparison(got, want, others=None, kind="values", half=False, retry=None, **more):
    """By default eager is exact, and has the same value however it is varied."""
    key, proven, alike = (kind, "it"), more.pop("proven", None), more.pop("alike", False)
    dtypes = [want.dtype, torch.bfloat16] if half else [want.dtype]
    facts = {"inputs": [], "dtypes": dtypes, "can_fuse": half, "can_retry": bool(retry), **more}
    runner = MadeUp(key, others or (lambda vary: want), retry, alike, Facts(**facts))
    return compare(runner, Run({key: want}), Run({key: got}), ["strides"], proven)


def verdict(*args, **kwargs):
    """The rule that passes the value or leaves it in doubt, or else "different"."""
    found = comparison(*args, **kwargs)
    (one,) = found.verdicts.values()
    return "different" if found.faults else one.rule

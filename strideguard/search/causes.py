"""Groups the fuzzer's failures, and tells those that are not about layout."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..process.isolate import Died
from .case import Case

# A kind of failure: eager agrees with compiled code once its own gradients are made contiguous.
EAGER_VARIES = "eager varies"
# Another: a tiny difference, which is gone when the program is compiled for float64 inputs.
ROUNDING = "rounding"
_WHERE = re.compile(r", in (?:the lowering of )?[\w.]+$")


class Failure(NamedTuple):
    kind: str
    message: str

    @classmethod
    def of_death(cls, died: Died) -> Failure:
        return cls(died.kind, f"the process ended: {died.how}")

    @property
    def signature(self) -> str:
        """What stays the same while a program is shrunk."""
        if self.kind == "crash":
            return (
                "crash: "
                + re.sub(r"\b[us]?\d+\b", "N", re.split(r"[;(\[]|expression", self.message)[0])[
                    :90
                ].strip()
            )
        return "wrong numbers" if self.kind in ("values", "mutation", "gradient") else self.kind


class Excuse(NamedTuple):
    """A failure, on stock torch too, that is no layout fault. Only shrunk programs show it."""

    name: str
    message: str  # a pattern for "kind: message"
    source: str = ""  # and one for the program


# In the repros, `x = torch.randn(8, 4, 8)`, `keep` is a mask of 8, and `sense` and `sense_` are the
# fuzzer's stride-sensitive ops.
EXCUSES = [
    # Eager's batch norm on a CPU misreads some layouts of an incoming gradient if the batch is 1:
    # sense(F.instance_norm(torch.randn(4, 2, 6, 2), eps=0.1).permute(2, 3, 0, 1)), with gradients
    Excuse("eager has two gradients", f"^{EAGER_VARIES}: "),
    # Inductor's simplifier of index expressions raises before torch 2.16, whatever the strides:
    # F.pad(x.sin().reshape(2, -1, 2), (1, 1), mode="replicate")
    Excuse(
        "a clamped index has no range", r"^crash: InductorError.*vr must not be None", "replicate"
    ),
    # Before torch 2.16, Inductor's pattern matcher skips nodes with complex values:
    # sense_(x.to(torch.complex64))
    Excuse(
        "a custom op cannot mutate a complex tensor",
        r"^crash: InductorError.*auto_functionalized_v2 was not removed",
        r"(?s)complex64.*sense_",
    ),
    # The true value is 0, and a dtype view rules out the float64 run that would show it:
    # y = F.layer_norm(x, (8,)).mean(2); return y, (y > 0.1).float().view(torch.int16)
    Excuse(
        "only rounding is left",
        r"^values: .* by up to [\d.]+e-(0[6-9]|[1-9]\d)$",
        r"(?s)_norm\(.*\.view\(torch\.|\.view\(torch\..*_norm\(",
    ),
    # How many results there are would depend on the data: x[keep].unbind(0)
    Excuse(
        "the number of pieces needs a known size",
        r"^crash: UserError: Could not (extract.*, in decompose|.*, in (unbind|split))$",
        r"(?s)keep.*(unbind|chunk|split)",
    ),
    # Eager raises for an odd one, so the trace has to know:
    # x[..., keep].contiguous().view(torch.complex64)
    Excuse(
        "a wider dtype needs an even size",
        r"^crash: UserError: Could not guard .* Eq\(Mod\(.*, 2\), 0\), in __call__$",
        r"(?s)keep.*\.view\(torch\.complex64",
    ),
    # Backward raises for `torch.cond` in eager too; the fuzzer's eager side uses `if`:
    # y = x.sin(); z = torch.cond(flag, torch.tanh, torch.cos, (y,)); y.sub_(1), with gradients
    Excuse(
        "cond saves its operands",
        r"^crash: BackendCompilerFailed.*(modified by an inplace|specialized.*in wrapper$)",
        r"(?s)branch\(.*, (v\d+)\).*\n *\1[^\n=]*\w_\(",
    ),
    # AOTInductor's proxy executor raises for `index_add` in bfloat16, whatever the layout:
    # y = x.bfloat16(); y.index_add(0, torch.arange(8), y)
    Excuse(
        "a package miscounts a fallback's arguments",
        r"^crash: RuntimeError: Mismatch between ints consumed and num_ints",
        r"index_add",
    ),
    # The true value is 0. The difference is below 1e-4, and below 1e-12 for float64 inputs:
    # F.layer_norm(x, (8,)).sum(2)
    Excuse("terms cancel", f"^{ROUNDING}: "),
    # Autograd's formula reads the storage size as a plain integer:
    # x[keep][:, None].expand(-1, 2, -1, -1).as_strided((2, 4), (7, 1), 2), with gradients
    Excuse(
        "no gradient of as_strided for an unbacked size",
        r"^crash: BackendCompilerFailed.*Could not extract specialized",
        r"(?s)keep.*as_strided",
    ),
]


def excuse_for(case: Case, failure: Failure) -> str | None:
    for excuse in EXCUSES:
        if re.search(excuse.message, ": ".join(failure)) and re.search(
            excuse.source, case.source()
        ):
            return excuse.name
    return None


def is_the_same(case: Case, failure: Failure, smaller: Case, found: Failure) -> bool:
    """Whether a smaller program still fails as the larger did, and has not come by an excuse."""
    alike = found.signature == failure.signature and _WHERE.findall(
        found.message
    ) == _WHERE.findall(failure.message)
    in_backward = {each.kind == "gradient" for each in (failure, found)}
    excuse = excuse_for(smaller, found)
    return alike and len(in_backward) == 1 and excuse in (None, excuse_for(case, failure))


def cause(case: Case, failure: Failure, shrunk: bool) -> str:
    if name := shrunk and excuse_for(case, failure):
        return f"not about layout: {name}"
    return failure.signature + (f", in {' + '.join(case.operations())}" if shrunk else "")

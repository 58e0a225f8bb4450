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
    """No layout fault of the compiler. docs/search.md has the reason and a repro."""

    name: str
    message: str  # a pattern for "kind: message"
    source: str = ""  # and one for the program


EXCUSES = [
    Excuse("eager has two gradients", f"^{EAGER_VARIES}: "),
    Excuse(
        "a clamped index has no range", r"^crash: InductorError.*vr must not be None", "replicate"
    ),
    Excuse(
        "a custom op cannot mutate a complex tensor",
        r"^crash: InductorError.*auto_functionalized_v2 was not removed",
        r"(?s)complex64.*sense_",
    ),
    Excuse(
        "only rounding is left",
        r"^values: .* by up to [\d.]+e-(0[6-9]|[1-9]\d)$",
        r"(?s)_norm\(.*\.view\(torch\.|\.view\(torch\..*_norm\(",
    ),
    Excuse(
        "the number of pieces needs a known size",
        r"^crash: UserError: Could not (extract.*, in decompose|.*, in (unbind|split))$",
        r"(?s)keep.*(unbind|chunk|split)",
    ),
    Excuse(
        "a wider dtype needs an even size",
        r"^crash: UserError: Could not guard .* Eq\(Mod\(.*, 2\), 0\), in __call__$",
        r"(?s)keep.*\.view\(torch\.complex64",
    ),
    Excuse(
        "cond saves its operands",
        r"^crash: BackendCompilerFailed.*(modified by an inplace|specialized.*in wrapper$)",
        r"(?s)branch\(.*, (v\d+)\).*\n *\1[^\n=]*\w_\(",
    ),
    Excuse(
        "a package miscounts a fallback's arguments",
        r"^crash: RuntimeError: Mismatch between ints consumed and num_ints",
        r"index_add",
    ),
    Excuse("terms cancel", f"^{ROUNDING}: "),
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

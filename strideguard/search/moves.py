"""The lines that a random program is made of.

A move is given the builder and a variable, and returns an expression, or a statement that
starts with "do ". It need not be valid: the builder keeps only what eager accepts.
Comparisons are with 0.1: the mean of a normalised tensor is 0, and its sign a matter of rounding.
"""

from __future__ import annotations

from collections.abc import Callable

from ..tensors.derived import places_of
from .builder import Builder, Move, Variable

# Stored results name programs by their seed, so each edition of the generator stays as it is.
EDITION = 2
MOVES: dict[int, dict[Move, int]] = {edition: {} for edition in range(1, EDITION + 1)}
UPDATING: dict[Move, int] = {}  # for programs that are mostly views and in-place updates


def move(weight: int, since: int = 1, updating: int = 0) -> Callable[[Move], Move]:
    def register(function: Move) -> Move:
        for edition in range(since, EDITION + 1):
            MOVES[edition][function] = weight
        UPDATING[function] = updating
        return function

    return register


@move(5, updating=2)
def permute(b: Builder, x: Variable) -> str:
    return f"{x}.permute({', '.join(map(str, b.sample(range(x.rank), x.rank)))})"


@move(4, updating=4)
def subscript(b: Builder, x: Variable) -> str:
    skipped = ":, " * b.randrange(x.rank)
    return f"{x}[{skipped}{b.choice(['1:', ':-1', '::2', '1::2', '1', ':2', 'None'])}]"


@move(1, updating=1)
def expand(b: Builder, x: Variable) -> str:
    sizes = ["-1"] * x.rank
    sizes.insert(dim := b.randint(0, x.rank), "2")
    return f"{x}.unsqueeze({dim}).expand({', '.join(sizes)})"


@move(1)
def windows(b: Builder, x: Variable) -> str:
    if b.random() < 0.25:
        return f"{x}.diagonal(0, {b.fixed_dim(x)}, {b.fixed_dim(x)})"
    return f"{x}.unfold({b.randrange(x.rank)}, 2, {b.randint(1, 3)})"


@move(5, updating=2)
def reshape(b: Builder, x: Variable) -> str:
    dim, sizes = b.randrange(x.rank), x.sizes
    if b.random() < 0.5 and dim + 1 < x.rank:
        sizes[dim : dim + 2] = ["-1"]
    else:
        sizes[dim : dim + 1] = b.sample([b.choice("23"), "-1"], 2) if x.is_fixed(dim) else ["-1"]
    if b.random() < 0.15:
        sizes = ["-1", b.choice("23")]
    return f"{x}.{b.choice(['reshape', 'view'])}({', '.join(sizes)})"


@move(3)
def copy(b: Builder, x: Variable) -> str:
    formats = {4: "torch.channels_last", 5: "torch.channels_last_3d"}
    last = f"contiguous(memory_format={formats[x.rank]})" if x.rank in formats else "clone()"
    return f"{x}.{b.choice(['contiguous()', 'contiguous()', 'clone()', last])}"


@move(3)
def as_strided(b: Builder, x: Variable) -> str:
    offset = b.choice(["", "", ", 0", f", {b.randint(1, 5)}"])
    return f"{x}.as_strided(({b.randint(2, 3)}, {b.randint(2, 4)}), ({b.randint(4, 7)}, 1){offset})"


@move(1)
def other_dtype(b: Builder, x: Variable) -> str:
    if b.case.grad or b.case.dtype != "float32":
        return f"{x}.double().float()"
    return b.choice(
        [
            f"torch.view_as_real({x}.view(torch.complex64))",
            f"({x} > 0.1).float().view(torch.int16).float() / 9999",
        ]
    )


@move(4, updating=2)
def pointwise(b: Builder, x: Variable) -> str:
    forms = [
        "{}.sin()",
        "({} + 1)",
        "{}.tanh()",
        "F.gelu({})",
        "F.logsigmoid({})",
        "{}.relu()",
        "({} * 1)",
    ]
    return b.choice(forms).format(x)


@move(3, updating=2)
def binary(b: Builder, x: Variable) -> str:
    other = b.like(x) if b.random() < 0.5 else b.new_input(x.shape[b.randrange(x.rank) :])
    forms = [
        "({} + {})",
        "({} * {})",
        "torch.maximum({}, {})",
        "torch.logaddexp({}, {})",
        "torch.where({0} > 0.1, {1}, {0})",
    ]
    return b.choice(forms).format(*b.sample([str(x), str(other)], 2))


@move(2)
def along(b: Builder, x: Variable) -> str:
    forms = [
        "{}.sum({})",
        "{}.mean({}, keepdim=True)",
        "{}.softmax({})",
        "{}.cumsum({})",
        "{}.flip({})",
        "{}.roll(1, {})",
    ]
    return b.choice(forms).format(x, b.randrange(x.rank))


@move(5)
def convolution(b: Builder, x: Variable) -> str:
    spatial, channels = x.rank - 2, x.shape[1]
    if not 1 <= spatial <= 3:
        raise ValueError("no convolution of this rank")
    kernel, groups = (b.choice([1, 2, 3]),) * spatial, b.choice([1, 1, 1, channels])
    options = b.choice(["", ", padding=1", ", stride=2"]) + (
        f", groups={groups}" if groups > 1 else ""
    )
    if b.random() < 0.25:
        weight = b.new_input((channels, 1 if groups > 1 else 3, *kernel))
        return f"F.conv_transpose{spatial}d({x}, {weight}{options})"
    out = channels if groups > 1 else b.choice([2, 4, 6])
    weight = b.new_input((out, channels // groups, *kernel))
    bias = f", {b.new_input((out,))}" if b.random() < 0.3 else ""
    return f"F.conv{spatial}d({x}, {weight}{bias}{options})"


@move(3)
def resample(b: Builder, x: Variable) -> str:
    n = max(x.rank - 2, 1)
    forms = [
        f"F.max_pool{n}d({x}, 2)",
        f"F.avg_pool{n}d({x}, 2)",
        f"F.adaptive_avg_pool{n}d({x}, {b.randint(1, 2)})",
        f"F.interpolate({x}, scale_factor=2.0)",
        f"F.pad({x}, {(1, 1) * n}, mode={b.choice(['constant', 'reflect', 'replicate'])!r})",
        f"F.channel_shuffle({x}, 2)",
    ]
    return b.choice(forms)


@move(3)
def norm(b: Builder, x: Variable) -> str:
    forms = [
        f"F.batch_norm({x}, None, None, training=True, eps=0.1)",
        f"F.layer_norm({x}, ({x.sizes[-1]},), eps=0.1)",
        f"F.group_norm({x}, {b.randint(1, 2)}, eps=0.1)",
        f"F.instance_norm({x}, eps=0.1)",
    ]
    return b.choice(forms)


@move(3, updating=1)
def matmul(b: Builder, x: Variable) -> str:
    width, inner = b.choice([3, 5, 6]), x.shape[-1]
    if b.random() < 0.5:
        return f"F.linear({x}, {b.new_input((width, inner))})"
    return f"({x} @ {b.new_input((inner, width))})" if b.random() < 0.7 else f"({x} @ {x}.mT)"


@move(3, updating=2)
def join_or_split(b: Builder, x: Variable) -> str:
    if b.random() < 0.5:
        return (
            f"torch.{b.choice(['cat', 'cat', 'stack'])}([{x}, {b.like(x)}], {b.randrange(x.rank)})"
        )
    pieces = b.choice(["chunk(2, {})", "split(2, {})", "unbind({})"]).format(b.fixed_dim(x))
    return f"{x}.{pieces}[{b.randint(0, 1)}]"


@move(4, updating=3)
def update(b: Builder, x: Variable) -> str:
    need_own_elements(x)
    forms = [
        "{0}.mul_(2)",
        "{0}.sin_()",
        "{0}.cumsum_(0)",
        "{0}.masked_fill_({0} > 0.1, 0.5)",
        "{0}.copy_({1}.cos())",
        "{0}[1:].zero_()",
    ]
    if not b.case.grad:
        forms += ["sense_({0}, False)"] * 3
    return "do " + b.choice(forms).format(x, b.like(x))


def need_own_elements(x: Variable) -> None:
    if any(len(places_of(value).unique()) < value.numel() for value in x.values):
        raise ValueError("eager has no single answer for a write to overlapping elements")


@move(1)
def branch(b: Builder, x: Variable) -> str:
    form = b.choice(
        ["t.sin(), lambda t: t.cos()", "sense(t, False), lambda t: sense(t * 2, False)"]
    )
    return f"torch.cond({b.flag()}, lambda t: {form}, ({x},))"


@move(4, updating=1)
def custom_op(b: Builder, x: Variable) -> str:
    return f"sense({x})" if b.knows_offsets else f"sense({x}, False)"


# They keep the shape, and between them give every kind of layout, traced rightly by torch or not.
_BODIES = [
    "t.sin()",
    "F.logsigmoid(t)",
    "2 ** t.tanh()",
    "t.softmax(-1)",
    "t.roll(1, 0)",
    "t.cumsum(0)",
    "t.cos().cumsum_(0)",
    "t.masked_fill(t > 0.1, 0.5)",
    "t.contiguous().tanh()",
    "t.transpose(0, -1).contiguous().transpose(0, -1) + 1",
    "F.layer_norm(t, t.shape[-1:], eps=0.1)",
    "F.batch_norm(t, None, None, training=True, eps=0.1)",
]


@move(3, since=2)
def unlike_branches(b: Builder, x: Variable) -> str:
    first, second = b.sample([*_BODIES, "sense(t, False)", "sense(t.flip(0))"], 2)
    return f"branch({b.flag()}, lambda t: {first}, lambda t: {second}, {x})"


@move(2, since=2)
def loop(b: Builder, x: Variable) -> str:
    return f"loop({b.choice(['while', 'while', 'scan'])!r}, lambda t: {b.choice(_BODIES)}, {x})"


@move(2, since=2, updating=1)
def subgraph(b: Builder, x: Variable) -> str:
    bodies = [
        *_BODIES[:8],
        "sense(t, False)",
        "sense(t.flip(0)[1:])",
        "t.as_strided((2, 2), (3, 1)) * 2",
    ]
    return f"region({b.choice(['checkpoint', 'nested'])!r}, lambda t: {b.choice(bodies)}, {x})"


@move(2, since=2)
def indices(b: Builder, x: Variable) -> str:
    """Only of values that differ clearly: rounding would decide between the others."""
    for value in x.values:
        top = value.detach().flatten().double().sort().values
        if min(top[-1] - top[-2], top[1] - top[0]) < 1e-3 or top.diff().min() < 1e-5:
            raise ValueError("values tie")
    n = max(x.rank - 2, 1)
    forms = [
        f"{x}.{b.choice(['argmax', 'argmin'])}().expand(2)",
        f"F.max_pool{n}d({x}, {b.randint(2, 4)}, return_indices=True)[1]",
        f"F.adaptive_max_pool{n}d({x}, {b.randint(1, 2)}, return_indices=True)[1]",
    ]
    return f"({b.choice(forms)} / 8)"

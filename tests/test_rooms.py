"""Each room imports only from those before it, and no modules import each other in a circle."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
ROOMS = [
    "base",
    *(f"patches.{name}" for name in ("_infra", "_analysis", "_lowering", "_hooks", "_restride")),
    *(f"patches.{name}" for name in ("conv", "view", "ops", "padding", "aten", "alias")),
    "activation",
    "process",
    "tensors",
    "report",
    "graphs",
    "compare",
    "triton",
    "replay",
    "blame",
    "checks",
    "intercept",
    "watching",
    "plugin",
    "search",
    "commands",
]


def imports():
    """Also those inside functions, and under TYPE_CHECKING."""
    paths = {*(ROOT / "strideguard").rglob("*.py"), *(ROOT / "strideguard/patches").rglob("*.py")}
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    found = {module: set() for module in modules}
    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                base = resolve_name(name, module.rpartition(".")[0])
                found[module] |= {base, *(f"{base}.{n.name}" for n in node.names)} & modules.keys()
    return found


def room_of(module):
    return next(
        (n for n, room in enumerate(ROOMS) if module.startswith(f"strideguard.{room}.")), None
    )


def test_imports_point_one_way():
    found = imports()
    assert {room_of(module) for module in found} == {None, *range(len(ROOMS))}
    graphlib.TopologicalSorter(found).prepare()
    pairs = [(a, b) for a in found for b in found[a] if None not in (room_of(a), room_of(b))]
    assert [(a, b) for a, b in pairs if room_of(b) > room_of(a)] == []

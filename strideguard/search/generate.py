"""Builds a random program from a seed."""

from __future__ import annotations

import warnings

import torch

from . import updates  # noqa: F401  # it registers its moves
from .builder import Builder
from .case import Case
from .moves import EDITION, MOVES, UPDATING


def generate(seed: int, edition: int = EDITION) -> Case:
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        return Builder(seed, MOVES[edition], UPDATING if edition > 1 else None).build()

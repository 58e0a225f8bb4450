"""Builds a random program from a seed."""

from __future__ import annotations

import warnings

import torch

from .builder import Builder
from .case import Case
from .moves import MOVES


def generate(seed: int) -> Case:
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        return Builder(seed, MOVES).build()

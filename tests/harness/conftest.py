import logging

import pytest
import torch

from strideguard.blame import diagnosis


@pytest.fixture(autouse=True)
def _as_a_new_program(monkeypatch):
    """As in a program that has not set up logging, which pytest has."""
    monkeypatch.setattr(logging.getLogger("strideguard"), "propagate", False)
    torch._dynamo.reset()


@pytest.fixture
def no_blame(monkeypatch):
    monkeypatch.setattr(diagnosis, "SECONDS", 0)

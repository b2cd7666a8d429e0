"""The launch that the GPU tests share."""

import os

import pytest

from cases import Cases


def own_rank(rank, world):
    return rank


def passes(rank, folder):
    assert not list(folder.iterdir())


def raises(rank, folder):
    raise ValueError("as planned")


def dies(rank, folder):
    os._exit(3)


def test_a_case_that_fails_or_dies_hides_no_other():
    cases = Cases({"first": passes, "raises": raises, "dies": dies, "last": passes}, own_rank, world=2)
    cases.verify("last")
    cases.verify("first")
    for name, report in [("raises", "as planned"), ("dies", "exit code 3")]:
        with pytest.raises(AssertionError, match=report):
            cases.verify(name)

"""Whole programs on the recording device. As on a host with GPUs, each rank has the device of its own number."""

import pytest
import torch
import torch.distributed as dist

import recording_device
from cases import Cases
from device_programs import PROGRAMS


def start(rank, world):
    recording_device.install()
    torch.toy.set_device(rank)
    dist.init_process_group("gloo")
    return torch.device("toy", rank)


def no_races():
    assert not recording_device.races, sorted(set(recording_device.races))


CASES = Cases(PROGRAMS, start, world=2, after=no_races)


@pytest.mark.parametrize("name", PROGRAMS)
def test(name):
    CASES.verify(name)

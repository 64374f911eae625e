"""NCCL. `launch/test-gpu.sh` runs these. Without a GPU, only the stand-in below runs."""

import pytest
import torch

import gatherlib
from gatherlib.groups.nccl import NcclLink

from ranks import run, torchrun
from scripts.device import check


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_on_nccl(size, backend):
    output = run(*torchrun(size), "tests/scripts/device.py", backend)
    assert output.count("exact on the GPU") == size


@pytest.mark.ranks(3)
@pytest.mark.parametrize("has_host_link", [True, False])
def test_the_device_paths_with_the_cpu_as_the_device(has_host_link, monkeypatch):
    """Our own code for NCCL groups, carried by Gloo. It shows nothing about NCCL or CUDA."""
    monkeypatch.setattr(gatherlib.Group, "device", torch.device("cpu"))
    world = gatherlib.init()
    world.direct_device = world.device
    world._device_link = NcclLink(world, world._process_group, world.device)
    if not has_host_link:
        world._host_link = world._device_link
    world.largest_message = 1 << 20
    check(world)

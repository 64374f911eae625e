"""The device scenarios on CUDA, then what only a GPU shows. `launch/test-gpu.sh` starts it.

argv: "init", or the back end of a group that the script makes itself.
"""

import os
import sys
import tempfile
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import gatherlib

from device_scenarios import SCENARIOS
from samples import Echo


def memory_of_the_first_gather(world):
    dist.all_reduce(torch.ones(1, device=world.device))  # As DDP has done by now
    torch.cuda.synchronize()
    gatherlib.gather(None)
    before, _ = torch.cuda.mem_get_info()
    gatherlib.gather(torch.ones(1 << 20, device=world.device)).sum().item()
    taken = before - torch.cuda.mem_get_info()[0]
    print(f"The first gather took {taken / 1e6:.0f} MB of the GPU.")
    assert taken < 500e6


def no_context_on_other_gpus(world):
    contexts = [torch._C._cuda_hasPrimaryContext(i) for i in range(torch.cuda.device_count())]
    assert contexts == [index == world.device.index for index in range(len(contexts))]


def the_host_does_not_wait_for_the_model(world):
    data = {
        "x": torch.ones(4, device=world.device),
        "y": torch.ones(4, 3, device=world.device).long(),
    }
    loader = gatherlib.prepare(DataLoader(range(8 * world.size), 4))
    results, mean = gatherlib.Collector(loader), gatherlib.Mean(loader)
    for _ in loader:
        if loader.step.last:
            torch.cuda._sleep(3_000_000_000)  # A second or two
        busy = torch.cuda.current_stream().record_event()
        gatherlib.gather_for_metrics(data), results.add(data), mean.add(data["x"], data["x"])
    assert not busy.query()


def the_drop_in(world):
    from gatherlib.integrations.accelerate import Accelerator

    accelerator = Accelerator()
    model, loader = accelerator.prepare(Echo(), DataLoader(range(11), 2, pin_memory=True))
    for batch in loader:
        accelerator.backward(model(batch, batch)["loss"])
    model.eval()
    got = torch.cat([accelerator.gather(model(batch, batch)["logits"]) for batch in loader])
    assert got.is_cuda and got[:, 0].tolist() == list(range(11))


def the_trainer(world):
    import transformers

    from gatherlib.integrations.transformers import Trainer

    arguments = transformers.TrainingArguments(tempfile.mkdtemp(), per_device_eval_batch_size=2)
    output = Trainer(Echo(), arguments).predict([{"x": i, "labels": i} for i in range(11)])
    assert output.label_ids.tolist() == list(range(11)) and output.metrics["test_loss"] == 5


if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host.
    os.environ.update(
        NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0"
    )
torch.cuda.is_bf16_supported()  # A query must not leave every rank on device 0.
if sys.argv[1] != "init":
    dist.init_process_group(sys.argv[1])
world = gatherlib.init()
assert world.direct_device == torch.device("cuda", int(os.environ["LOCAL_RANK"]))
if not find_spec("pyarrow"):
    print(f"not run: {SCENARIOS.pop('a_folder').__name__}, which needs pyarrow")
own = [the_host_does_not_wait_for_the_model, no_context_on_other_gpus, the_drop_in, the_trainer]
for check in [memory_of_the_first_gather, *SCENARIOS.values(), *own]:
    check(world)
    print(
        f"rank {world.rank} of {world.size} on {world.backend}: {check.__name__} passes", flush=True
    )
if sys.argv[1] != "init":
    dist.destroy_process_group()

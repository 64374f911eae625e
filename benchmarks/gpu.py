"""An evaluation with a real model on GPUs, beside Accelerate. It downloads nothing.

torchrun --nproc_per_node 2 benchmarks/gpu.py     # With --cpu, a small trial of this script
"""

import os
import sys

import accelerate
import torch
import transformers
from torch.utils.data import DataLoader

import gatherlib

from harness import measure

is_cpu = "--cpu" in sys.argv
if not is_cpu and torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host.
    os.environ.update(
        NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0"
    )
accelerator = accelerate.Accelerator(cpu=is_cpu)  # Its group has NCCL alone.
torch.manual_seed(0)
config = transformers.DistilBertConfig(n_layers=1 if is_cpu else 6)
model = transformers.DistilBertForSequenceClassification(config).to(accelerator.device).eval()
tokens = torch.randint(config.vocab_size, (128, 8) if is_cpu else (3200, 64))
original = DataLoader(tokens, 32, pin_memory=not is_cpu)
ours, theirs = gatherlib.prepare(original), accelerator.prepare(original, device_placement=[False])
one_output = torch.ones(32, 2, device=accelerator.device)


def evaluation(loader, gather, with_model):
    @torch.no_grad()
    def run():
        steps = []
        for batch in loader:
            ids = batch.to(accelerator.device, non_blocking=True)
            logits = model(ids).logits if with_model else one_output
            fields = logits, logits.argmax(1), logits.softmax(1), ids[:, 0].clone(), ids[:, 1] > 9
            steps.append(gather(fields)[3])
        return torch.cat(steps).cpu()

    return lambda clock: clock.call(run)


for title, with_model in [("DistilBERT, end to end", True), ("Five fields, no model", False)]:
    contenders = {
        "gatherlib": evaluation(ours, gatherlib.gather_for_metrics, with_model),
        "Accelerate": evaluation(theirs, accelerator.gather_for_metrics, with_model),
    }
    (_, own, _), (_, peer, _) = measure(contenders, 5, accelerator.device).values()
    accelerator.print(
        f"{title}: {own * 1e3:.0f} ms, Accelerate {peer * 1e3:.0f} ms, {peer / own:.2f}x"
    )
accelerator.end_training()

"""An evaluation that kills one of its ranks in each of torchrun's first two attempts."""

import os
import signal
import sys
import time

from torch.utils.data import DataLoader

import gatherlib

attempt, world = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), gatherlib.init()
loader = gatherlib.prepare(DataLoader(range(121), 2, shuffle=True), balance=attempt == 1)
results = gatherlib.Collector(loader, folder=sys.argv[1], resume="squares")
steps = 0
for steps, batch in enumerate(loader, 1):
    time.sleep(0.2 if attempt < 2 else 0)
    results.add({"id": batch, "square": batch**2})
    if steps == 10 and world.rank == attempt:
        os.kill(os.getpid(), signal.SIGKILL)
whole = results.gather()
assert sorted(whole["id"].tolist()) == list(range(121)) and whole["square"].equal(whole["id"] ** 2)
assert attempt == 2 and 0 < steps < 25, (attempt, steps)
print("resumed twice")

"""Five ragged batches on two ranks, through a sharded model. argv: the interface, then stages."""

import copy
import json
import shutil
import sys

import torch
from accelerate import DeepSpeedPlugin, PartialState
from accelerate.state import AcceleratorState
from deepspeed.ops import __compatible_ops__
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import gatherlib
from gatherlib.integrations import deepspeed
from gatherlib.integrations.accelerate import Accelerator, DataLoaderConfiguration

from ranks import ROOT

BATCHES = [[0, 1, 2], [3], [4, 5, 6, 7], [8, 9], [10]]


def through_deepspeed(config, model, optimizer, loader):
    engine, _, loader, _ = deepspeed.initialize(
        model=model, optimizer=optimizer, training_data=loader, config=config, even_batches=True
    )
    assert not loader.even_batches
    return engine, loader, gatherlib.gather_for_metrics


def through_accelerate(config, model, optimizer, loader):
    AcceleratorState._reset_state()
    PartialState(cpu=True)
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        dataloader_config=DataLoaderConfiguration(even_batches=True),
    )
    regular = DataLoader(range(11), batch_size=4)
    engine, _, loader, regular = accelerator.prepare(model, optimizer, loader, regular)
    assert regular.prepared.even_batches and not loader.prepared.even_batches
    return engine, loader, accelerator.gather_for_metrics


def generate(model, prompts):
    return model.generate(prompts, max_new_tokens=4, do_sample=False, synced_gpus=True)


def check(interface, stage):
    torch.manual_seed(0)
    prompts = torch.randint(1, 50, (11, 5))
    shape = {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0, pad_token_id=0))
    reference = copy.deepcopy(model).eval()
    config = json.loads((ROOT / "launch/configs/zero3.json").read_text())
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0}
    loader = DataLoader(prompts, batch_sampler=BATCHES)
    engine, loader, gather = interface(config, model, torch.optim.Adam(model.parameters()), loader)
    assert (engine.zero_optimization_stage(), engine.train_micro_batch_size_per_gpu()) == (stage, 4)
    assert (model.lm_head.weight.numel() == 0) == (stage == 3)

    engine.eval()
    with torch.no_grad():
        logits = torch.cat([gather(engine(batch).logits) for batch in loader])
        torch.testing.assert_close(logits, reference(prompts).logits)
        texts = torch.cat([gather(generate(model, b), pad_value=0) for b in loader])
        assert texts.equal(generate(reference, prompts))
        cut = gatherlib.prepare(DataLoader(prompts, batch_sampler=BATCHES), split_last=True)
        total = sum(engine(batch).logits.sum(0) for batch in cut)
        torch.distributed.all_reduce(total)
        torch.testing.assert_close(total, logits.sum(0))
    assert len(logits) == len(texts) == 11


def check_accumulation(stage):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
    engine, _, loader, _ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1),
        training_data=DataLoader(torch.arange(11.0)[:, None], 2),
        config=config | {"gradient_clipping": 0},
    )
    for window in gatherlib.accumulate(loader, 2):
        for batch in window:
            with window.no_sync(engine):
                engine.backward(engine(batch).sum() * window.scale)
        engine.step()
    assert abs(engine(torch.ones(1)).item() + 3.5 + 9) < 1e-5  # The means of 0-7 and of 8-10


if not shutil.which("c++"):  # DeepSpeed would compile its shared-memory operator.
    __compatible_ops__["deepspeed_shm_comm"] = False
assert gatherlib.init().size == 2
name, *stages = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]
for stage in stages:
    check(globals()[name], int(stage))
    if name == "through_deepspeed":
        check_accumulation(int(stage))
gatherlib.gather(None)  # A script is sure to exit cleanly after a gather.
print("ZeRO is exact")

"""Reads what a launcher says about this process."""

import os
import re
from typing import NamedTuple

from gatherlib.errors import GatherError

# Launchers that run inside others come first: `srun torchrun ...` sets both sets of variables.
_VARIABLES = [
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),  # Accelerate and DeepSpeed too
    ("MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MPI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("Slurm", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
]


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_rank: int
    size_variable: str


def current_launch(is_strict: bool = True) -> Launch | None:
    """Return None without a launcher. If `is_strict`, raises GatherError if it says too little."""
    for launcher, rank, size, local_rank in _VARIABLES:
        if size not in os.environ:
            continue
        if rank not in os.environ:
            # Slurm sets the size in the shell of an allocation too.
            if launcher == "Slurm" or _integer(size) == 1 or not is_strict:
                continue
            raise GatherError(
                f"The launcher's variables are incomplete: {size} is set, but {rank} is not. "
                f"Start the script with a launcher, or unset {size} to run one process."
            )
        local = next(name for name in (local_rank, "SLURM_LOCALID", rank) if name in os.environ)
        return Launch(launcher, _integer(rank), _integer(size), _integer(local), size)
    return None


def local_rank_or(default: int) -> int:
    return _integer("LOCAL_RANK") if "LOCAL_RANK" in os.environ else default


def meeting_point(launch: Launch) -> tuple[str, str] | None:
    """Return the host and port where a torch process group can be set up, if the job has them."""
    if "MASTER_ADDR" in os.environ:
        return os.environ["MASTER_ADDR"], os.environ.get("MASTER_PORT", "29500")
    # Open MPI starts only its remote hosts through Slurm, so not all ranks would see that step.
    if "SLURM_STEP_NODELIST" in os.environ and not launch.size_variable.startswith("OMPI"):
        # Jobs and steps that share a host each need a port of their own.
        step = _integer("SLURM_JOB_ID") * 100 + _integer("SLURM_STEP_ID")
        port = os.environ.get("MASTER_PORT", str(15000 + step % 14983))
        return first_host(os.environ["SLURM_STEP_NODELIST"]), port
    return None


def first_host(hosts: str) -> str:
    """The first host of a Slurm host list.

    >>> first_host("gpu[07-09,12],cpu1"), first_host("rack[1-2]-n[3,5]"), first_host("a,b")
    ('gpu07', 'rack1-n3', 'a')
    """
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]


def _integer(name: str) -> int:
    text = os.environ.get(name, "0")
    if not text.strip().isdecimal():
        raise GatherError(f"{name} must be a whole number, not {text!r}.")
    return int(text)

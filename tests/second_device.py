"""A second device for a CPU build of torch, and a back end for it that is as strict as NCCL.

Its tensors are host memory under another label. It counts what a real device would make costly, and
it delays each non-blocking copy to the host, so that code which reads one too early gets garbage.
It models neither memory nor the order of streams. `install` uses private names of torch and cannot
be undone, so call it in a forked rank.
"""

import ctypes
import threading
from collections import Counter
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

NAME = "acme"
counts = Counter()
"""The back end's calls by name. "to device" and "to host" are copies that the host would wait for,
and "on the main thread" those of them that would wait for the model too."""
machine = SimpleNamespace(devices=1, uuid=None, allocated={}, is_out_of_memory=False)

_selected = threading.local()
_late_copies = []
_operators = []
_capsule_address = ctypes.pythonapi.PyCapsule_GetPointer
_capsule_address.restype, _capsule_address.argtypes = (
    ctypes.c_void_p,
    [ctypes.py_object, ctypes.c_char_p],
)


def _labelled(tensor, is_device):
    """The same memory, on the other side. DLPack keeps a device's type 8 bytes into its struct."""
    capsule = torch._C._to_dlpack(tensor)
    ctypes.c_int.from_address(_capsule_address(capsule, b"dltensor") + 8).value = (
        12 if is_device else 1
    )
    return torch._C._from_dlpack(capsule)


def _to_host(tree):
    tree = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), tree)
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x if x.is_cpu else _labelled(x, False), tree
    )


def _count_copy(direction):
    counts[direction] += 1
    counts["on the main thread"] += threading.current_thread() is threading.main_thread()
    _finish_late_copies()


def _finish_late_copies():
    while _late_copies:
        target, values = _late_copies.pop()
        target.copy_(values)


def _run(operator, *arguments, **options):
    name = operator._schema.name.partition("::")[2]
    if operator.is_view or name in ("set_", "_unsafe_view"):
        return operator.redispatch(
            torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments, **options
        )
    tensors = [x for x in pytree.tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
    if name.startswith("empty") and machine.is_out_of_memory:
        raise torch.OutOfMemoryError(f"{NAME} out of memory")
    if name == "_local_scalar_dense" or (name == "copy_" and arguments[0].is_cpu):
        _count_copy("to host")
    elif name in ("copy_", "index") and any(x.is_cpu for x in tensors):
        _count_copy("to device")
    elif any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"{name} got tensors on the CPU and on {NAME}")
    if name == "arange":  # It would resize its output, whose memory is only borrowed.
        return options["out"].set_(_labelled(torch.arange(*arguments, device="cpu"), True))
    host_arguments, host_options = _to_host((arguments, options))
    with torch._C.DisableTorchFunction():
        # A number that stood for a tensor arrives as a number, and needs another overload.
        takes_number = operator._overloadname == "Tensor" and len(tensors) == 1
        result = (operator.overloadpacket if takes_number else operator)(
            *host_arguments, **host_options
        )
    if name.endswith("_"):
        return arguments[0]
    return pytree.tree_map_only(torch.Tensor, lambda x: _labelled(x, True), result)


def _to_copy(tensor, *, dtype=None, device=None, non_blocking=False, **_):
    target = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device or tensor.device)
    if non_blocking and target.is_cpu:
        _late_copies.append((target.fill_(85), _to_host(tensor).clone()))
        return target
    return target.copy_(tensor)


class _Event:
    """It is done at the third time of asking."""

    asked = 0

    def query(self):
        self.asked += 1
        if self.asked >= 3:
            _finish_late_copies()
        return self.asked >= 3


class _Module(backend_registration._DummyBackendModule):
    """What `torch.acme` is. Its generator is only a state, from which `draw` takes numbers."""

    generator = torch.Generator()

    def get_device_properties(self, index):
        return SimpleNamespace(uuid=f"{machine.uuid} {index}")

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    manual_seed_all = manual_seed


class Strict(dist.ProcessGroup):
    """It takes only dense tensors on the device, ignores tags, and needs a collective first."""

    takes_host_data = False
    """Set it to stand for a group that has Gloo beside it."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._store, self._is_set_up = store, False
        self._wire = dist.ProcessGroupGloo(dist.PrefixStore("wire", store), rank, size, timeout)

    def getBackendName(self):
        return "strict"

    def get_group_store(self):
        return self._store

    def _take(self, call, *tensors):
        leaves = pytree.tree_leaves(tensors)
        if self.takes_host_data and all(x.is_cpu for x in leaves):
            return tensors
        assert all(x.device.type == NAME and x.is_contiguous() for x in leaves), (
            f"{call} of host data"
        )
        assert self._is_set_up or call == "collective", f"{call} before the first collective"
        self._is_set_up = True
        counts[call] += 1
        counts["bytes"] += sum(x.nbytes for x in leaves)
        return _to_host(tensors)

    def all_gather_single(self, into, own, options=None):
        return self._wire._allgather_base(*self._take("collective", into.view(-1), own.view(-1)))

    _allgather_base = all_gather_single

    def allgather(self, into, own, options=None):
        return self._wire.allgather(*self._take("collective", into, own))

    def allreduce(self, tensors, *options):
        return self._wire.allreduce(*self._take("collective", tensors), *options)

    def broadcast(self, tensors, *options):
        return self._wire.broadcast(*self._take("collective", tensors), *options)

    def alltoall_base(self, into, own, *others):
        return self._wire.alltoall_base(*self._take("collective", into, own), *others)

    def send(self, tensors, peer, tag):
        return self._wire.send(*self._take("send", tensors), peer, tag * tensors[0].is_cpu)

    def recv(self, tensors, peer, tag):
        return self._wire.recv(*self._take("receive", tensors), peer, tag * tensors[0].is_cpu)


def draw():
    """A random number from the device's generator."""
    return int(torch.randint(1000, (), generator=_Module.generator, device="cpu"))


def install(uuid):
    """Returns the device. Ranks with one `uuid` share it."""
    machine.uuid = uuid
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    library = torch.library.Library("aten", "IMPL")
    _operators.append(library)
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        if namespace == "aten" and (has_kernel or name == "copy_"):
            base, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, base), overload or "default")
            library.impl(operator, lambda *a, op=operator, **k: _run(op, *a, **k), "PrivateUse1")
    library.impl("_to_copy", _to_copy, "PrivateUse1")
    dist.Backend.register_backend("strict", Strict, devices=[NAME])
    # A device that is written in Python has no selection, allocator or events of its own.
    vars(torch.accelerator).update(
        device_count=lambda: machine.devices,
        current_device_index=lambda: getattr(_selected, "index", 0),
        set_device_index=lambda index: setattr(_selected, "index", index),
        memory_allocated=lambda index: machine.allocated.get(index, 0),
        current_stream=lambda device=None: SimpleNamespace(record_event=_Event),
    )
    return torch.device(NAME, 0)

"""What can be gathered, and how it comes back."""

import collections
import dataclasses
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, default_collate
from transformers import BatchEncoding
from transformers.modeling_outputs import SequenceClassifierOutput

import gatherlib
from gatherlib import Rows, gather, gather_for_metrics

from ranks import rank, refused
from samples import Stream, assert_same, collected, gathered, numbers

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Scaled:
    value: torch.Tensor
    missing: None = None

    def __post_init__(self):
        object.__setattr__(self, "value", self.value * 2)


class Boxes(torch.Tensor):
    pass


def with_labels(batch):
    output = SequenceClassifierOutput(logits=batch)
    output["labels"] = batch
    return output


def texts(batch):
    return [f"é{i}" for i in batch.tolist()]


PAYLOADS = {
    "dict": lambda b: {"x": b, 3: {"text": texts(b), "none": None}, "nothing": {}},
    "tuple": lambda b: (b, (texts(b), b * 2), ()),
    "named tuple": lambda b: Pair(b, texts(b)),
    "torch's named tuple": lambda b: torch.stack([b, -b], 1).max(1),
    "dataclass": Scaled,
    "ordered dict": lambda b: collections.OrderedDict(z=b, a=b),
    "model output": lambda b: SequenceClassifierOutput(logits=b, hidden_states=(b, b)),
    "model output with a further key": with_labels,
    "collated batch": lambda b: [b, tuple(texts(b))],
    "encoding": lambda b: BatchEncoding({"input_ids": b}),
    "list of fields": lambda b: [b, b[:, None] * 2.0],
    "rows": lambda b: [[None, i, i / 2, {"id": i}, (i, "s")][i % 5] for i in b.tolist()],
    "records": lambda b: [{"boxes": torch.full((i, 4), i), "a": np.arange(i)} for i in b.tolist()],
    "large records": lambda b: [(torch.arange(9000) + i, np.full(9000, i)) for i in b.tolist()],
    "row per token": lambda b: b.repeat_interleave(b),
    "collated strings": lambda b: {"text": tuple(texts(b))},
    "strided": lambda b: (b[:, None, None] + torch.arange(12).view(3, 4)).mT[:, ::2],
    "expanded": lambda b: b[:, None].expand(-1, 3),
    "channels last": lambda b: (b.view(-1, 1, 1, 1) + torch.arange(8).view(2, 2, 2)).contiguous(
        memory_format=torch.channels_last
    ),
    "conjugate": lambda b: ((b * 1j).conj(), (b * 1j).conj().imag),
    "arrays": lambda b: tuple(b.numpy().astype(t) for t in ["?", ">i2", "f2", "c16", "M8[D]", "O"]),
    "fortran array": lambda b: np.asfortranarray(b.numpy()[:, None] + np.arange(3)),
    "text array": lambda b: np.array(["x" * (i + 1) for i in b.tolist()]),
    "structured array": lambda b: np.array([(i, i) for i in b.tolist()], "i4, f4"),
    "masked array": lambda b: np.ma.masked_equal(b.numpy() % 2, 0),
}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", PAYLOADS)
def test_comes_back_as_one_large_batch(name):
    payload = PAYLOADS[name]
    assert_same(collected(numbers(7, 2), payload), payload(torch.arange(7)))
    for batch in numbers(4, 2):
        whole = gather_for_metrics(batch)
        assert_same(gather_for_metrics(payload(batch)), payload(whole))


@pytest.mark.ranks(2)
def test_every_dtype_keeps_its_bits():
    def bits(dtype, own):
        raw = (torch.arange(2 * 3 * dtype.itemsize) * 37 + own).to(torch.uint8)
        return (raw % 2 if dtype is torch.bool else raw).view(2, -1)

    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for dtype in sorted((d for d in dtypes if not str(d).startswith("torch.q")), key=str):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ComplexHalf")
            got = gather(bits(dtype, rank()).view(dtype))
        assert got.dtype == dtype
        assert got.view(torch.uint8).equal(torch.cat([bits(dtype, 0), bits(dtype, 1)]))


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr((1, 2)),
    "bsc": lambda dense: dense.to_sparse_bsc((1, 2)),
    "mkldnn": torch.Tensor.to_mkldnn,
    "quantized": lambda dense: torch.quantize_per_tensor(dense, 1.0, 0, torch.quint8),
    "jagged": lambda dense: torch.nested.nested_tensor(list(dense), layout=torch.jagged),
    "nested": lambda dense: torch.nested.nested_tensor(list(dense)),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("even_batches", [False, True])
def test_every_layout_survives(name, even_batches):
    def to_dense(tensor):
        if tensor.is_nested:
            return torch.stack(tensor.unbind())
        return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()

    convert, dense = LAYOUTS[name], torch.arange(20.0).view(5, 4) % 3
    got = collected(numbers(5, 2, even_batches=even_batches), lambda b: convert(dense[b]))
    assert (got.layout, got.dtype) == (convert(dense).layout, convert(dense).dtype)
    assert to_dense(got).equal(dense)
    assert to_dense(gather([{"field": convert(dense)}])[1]["field"]).equal(dense)


@pytest.mark.ranks(2)
def test_keys_are_matched_by_name():
    keys = ["a", "b"][:: 1 - 2 * rank()]
    got = gather({key: [key] for key in keys})
    assert (got, list(got)) == ({"a": ["a", "a"], "b": ["b", "b"]}, keys)


@pytest.mark.ranks(2)
def test_local_classes_and_factories_survive():
    Local = collections.namedtuple("Local", "counts")
    got = gather(Local(collections.defaultdict(lambda: "unseen", a=1)))
    assert (type(got), got.counts["a"], got.counts["b"]) == (Local, [1, 1], "unseen")
    boxes = torch.ones(2).as_subclass(Boxes)
    boxes.format = "xyxy"
    assert [(type(b), b.format) for b in gather(Rows([boxes]))] == [(Boxes, "xyxy")] * 2


@pytest.mark.ranks(3)
def test_a_rank_without_a_batch_gets_the_types_of_the_others():
    got = collected(numbers(2, 2, even_steps=False), lambda b: Pair(Scaled(b), texts(b)))
    assert_same(got, Pair(Scaled(torch.arange(2)), ["é0", "é1"]))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("empty", [torch.tensor([]), torch.zeros(0, 9, 9), np.array([]), []])
def test_what_is_empty_takes_on_its_peers_dtype_and_shape(empty):
    assert_same(gather(torch.tensor([[7, 8]]) if rank() == 1 else empty), torch.tensor([[7, 8]]))
    assert_same(gather(["a"] if rank() == 1 else empty), ["a"])
    assert_same(gather(empty), empty)


@pytest.mark.ranks(1, 3)
def test_a_scalar_gives_one_entry_per_real_batch():
    def scalars(batch):
        total = batch.sum()
        return total, total.bfloat16(), np.int16(total), total.item(), str(total.item())

    sums = torch.tensor([1, 5, 9, 6])
    want = sums, sums.bfloat16(), sums.short().numpy(), [1, 5, 9, 6], list("1596")
    assert_same(collected(numbers(7, 2), scalars), want)
    assert gathered(numbers(7, 2), torch.sum) == [1, 5, 9, 6]


@pytest.mark.ranks(2)
def test_ragged_dimensions_are_padded_on_request():
    width = rank() + 1
    data = {
        "ids": torch.ones(1, width, dtype=torch.int64),
        "more": {"mask": torch.ones(1, 3 - width, width, dtype=torch.bool)},
        "array": np.ones((1, width)),
        "words": np.array([["a"] * width]),
        "no tokens": torch.ones(1, 1, dtype=torch.int8) if rank() else torch.tensor([[]]),
    }
    pads = {"ids": -100, "mask": False, "array": 0.5, "words": "<pad>", "no tokens": 0}
    want = {
        "ids": torch.tensor([[1, -100], [1, 1]]),
        "more": {"mask": torch.tensor([[[1, 0], [1, 0]], [[1, 1], [0, 0]]]).bool()},
        "array": np.array([[1, 0.5], [1, 1]]),
        "words": np.array([["a", "<pad>"], ["a", "a"]]),
        "no tokens": torch.tensor([[0], [1]], dtype=torch.int8),
    }
    assert_same(gather(data, pad_value=pads), want)
    assert gather((data["ids"], data["array"]), pad_value=0)[1].tolist() == [[1, 0], [1, 1]]
    with refused(r"data\['ids'\] differs.*rank 0.*\(1, 1\).*rank 1.*\(1, 2\).*pad_value"):
        gather(data)
    with refused(r"\['mask'\] differs.*pad_value"):
        gather(data, pad_value={"ids": 0})
    for dtype, value in [(torch.bool, -100), (torch.uint8, -1), (torch.int64, 0.5)]:
        with refused("cannot hold the pad value"):
            gather(torch.ones(1, width, dtype=dtype), pad_value=value)


@pytest.mark.ranks(1, 2)
def test_a_list_of_tensors_per_sample_needs_rows():
    def per_sample(batch):
        return [torch.arange(i) for i in batch.tolist()]

    for use in (gathered, collected):
        with refused(r"list of tensors.*Rows.*tuple"):
            use(numbers(7, 3), per_sample)
    with refused("a scalar.*Rows"):
        gather([torch.tensor(1), torch.tensor(2)])
    want = per_sample(torch.arange(7))
    assert_same(gathered(numbers(7, 3), lambda b: Rows(per_sample(b))), want)
    assert_same(collected(numbers(7, 3, even_batches=True), lambda b: Rows(per_sample(b))), want)


@pytest.mark.ranks(2)
def test_the_strings_of_tuple_samples_are_rows():
    loader = gatherlib.prepare(DataLoader([(i, str(i)) for i in range(7)], batch_size=2))
    assert gathered(loader, lambda batch: batch[1]) == list("0123456")
    assert collected(gatherlib.prepare(list(loader.original)))[1] == tuple("0123456")


def test_a_mapping_that_cannot_be_rebuilt_is_refused():
    class Output(dict):
        def __init__(self, pred=None, label=None):
            super().__init__(pred=pred, label=label)

    with refused("cannot be built from its items"):
        gather(Output([1], [2]))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "usual, odd, message",
    [
        ({"loss": 1}, {"accuracy": 1}, "different keys.*ranks 0, 2: has 'loss'.*1: has 'accuracy'"),
        ({"a": {"b": 1}}, {"a": {"b": 1, "c": 1}}, r"data\['a'\] has different keys.*'c'"),
        ((1, 2), (1,), "numbers of fields"),
        ({"a": 1}, (1,), "different types.*dict.*tuple"),
        ({"a": torch.ones(1)}, {"a": None}, r"\['a'\] holds different kinds.*None"),
        ({"a": None}, {"a": torch.ones(0)}, "different kinds"),
        ([torch.ones(1)], [], "different kinds.*Rows"),
        (torch.ones(1), torch.ones(1).double(), "float32.*float64"),
        (torch.ones(2), torch.tensor(1.0), "numbers of dimensions"),
        ({"a": [1]}, {"a": [threading.Lock()]}, r"rank 1: data\['a'\] cannot be gathered"),
        (torch.ones(1), torch.ones(1, device="meta"), "rank 1: data cannot be gathered"),
    ],
)
def test_what_cannot_be_joined_is_refused_on_every_rank(usual, odd, message):
    for dst in (None, 0):
        with refused(message):
            gather(odd if rank() == 1 else usual, dst=dst)
    assert gather(rank()) == [0, 1, 2]


def test_data_that_contains_itself_is_refused():
    data = {}
    data["self"] = data
    with refused("nested more than 64 deep"):
        gather(data)


@pytest.mark.ranks(1, 2)
def test_results_stand_apart_from_the_input():
    data = torch.ones(2, requires_grad=True) * 2
    alive = weakref.ref(data)
    first = gather({"x": data, "rows": Rows([data])})
    gather({"x": data * 5, "rows": Rows([data * 5])})
    data.detach().zero_()
    del data
    assert alive() is None
    for result in (first["x"], first["rows"][0]):
        assert not result.requires_grad and result.eq(2).all()


def dropping(samples):
    return default_collate([sample for sample in samples if sample and sample[0] != 4])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    "sample",
    [
        lambda i: (f"s{i}", f"t{i}"),
        lambda i: (i, -i),
        lambda i: (i,),
        lambda i: (i, (i, f"t{i}"), {"k": i}),
        lambda i: {"pair": [i, -i]},
    ],
)
def test_what_default_collate_made_comes_back_as_one_large_batch(sample, size):
    samples = list(map(sample, range(7)))
    assert_same(collected(gatherlib.prepare(DataLoader(samples, size))), default_collate(samples))


@pytest.mark.ranks(2)
def test_pairs_that_the_user_made_are_rows():
    pairs = [(f"s{i}", f"t{i}") for i in range(7)]
    assert (
        collected(gatherlib.prepare(DataLoader(pairs, 2)), lambda b: [*zip(*b, strict=True)])
        == pairs
    )
    assert collected(gatherlib.prepare(DataLoader(pairs, 2, collate_fn=list))) == pairs
    with refused("may hold fields or samples"):
        gathered(gatherlib.prepare(DataLoader(pairs, 2, collate_fn=dropping)))


@pytest.mark.ranks(1, 2)
def test_as_many_images_as_channels_are_in_doubt_and_a_short_last_batch_is_not():
    images = [torch.full((3, 1, 1), i) for i in range(6)]
    loader = gatherlib.prepare(DataLoader(images, 3, collate_fn=list))
    with refused("may hold fields or samples.*tuple.*Rows"):
        gathered(loader)
    assert_same(collected(loader, Rows), images)
    assert_same(collected(numbers(6, 4), lambda b: [b, -b]), [torch.arange(6), -torch.arange(6)])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", [list, Stream])
def test_names_stay_with_their_samples_when_collate_drops_some(kind):
    samples = [None if i == 7 else (i, f"n{i}") for i in range(9)]
    loader = gatherlib.prepare(DataLoader(kind(samples), 3, collate_fn=dropping))
    assert_same(collected(loader), dropping(samples))
    assert {loader.step.size for _ in loader} <= {2, 3}


class Named(dict):
    pass


def with_attribute(value):
    value.origin = "a.png"
    return value


@pytest.mark.parametrize(
    "make",
    [
        lambda: pack_sequence([torch.ones(2), torch.ones(1)]),
        lambda: with_attribute(torch.ones(2).as_subclass(Boxes)),
        lambda: with_attribute(Named(x=torch.ones(2))),
        lambda: with_attribute(np.ones(2).view(type("Units", (np.ndarray,), {}))),
    ],
)
def test_a_value_with_state_beside_its_items_is_refused(make):
    with refused("joining would lose.*Rows"):
        gather({"value": make()})

import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .reference import assert_describes

pytestmark = pytest.mark.filterwarnings("ignore")


def sample():
    return torch.arange(-5.0, 19).view(4, 6)


class Plain(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"the subclass saw {func}")


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"the subclass saw {func}")


def shrunk(tensor, size_in_bytes):
    tensor.untyped_storage().resize_(size_in_bytes)
    return tensor


def fake():
    with FakeTensorMode():
        return torch.ones(3)


def inference():
    with torch.inference_mode():
        return sample()[:, ::2]


def with_holes(values):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 4]), torch.tensor([1, 2]))


def quietly(measure, tensor):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stats = measure(tensor)
    assert not caught
    return stats


UNREADABLE = {
    "meta": lambda: torch.ones(3, device="meta"),
    "empty meta": lambda: torch.ones(0, device="meta"),
    "fake": fake,
    "freed": lambda: shrunk(sample(), 0),
    "shrunken": lambda: shrunk(sample(), 92),
    "shrunken under an offset": lambda: shrunk(sample()[2:], 92),
    "shrunken under strides": lambda: shrunk(sample()[:, ::5], 92),
    "shrunken under a broadcast": lambda: shrunk(sample()[3].expand(5, 6), 92),
    "shrunken integers": lambda: shrunk(sample().long(), 184),
    "shrunken integers under an offset": lambda: shrunk(sample().long()[2:], 40),
    "lazy": nn.UninitializedParameter,
    "wrapper": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3,)),
    "functional": lambda: torch._to_functional_tensor(sample()),
    "zero tensor": lambda: torch._efficientzerotensor(3),
    "quantized": lambda: torch.quantize_per_tensor(sample(), 0.5, 0, torch.qint8),
    "mkldnn": lambda: sample().to_mkldnn(),
    "bits": lambda: sample().view(torch.bits16),
    "packed": lambda: sample().view(torch.float4_e2m1fn_x2),
    "jagged meta": lambda: with_holes(sample()).to("meta"),
}

# Each gives a tensor, and a plain one with the same values.
READABLE = {
    "parameter": lambda x: (nn.Parameter(x), x),
    "subclass": lambda x: (x.as_subclass(Plain), x),
    "inference": lambda x: (inference(), x[:, ::2]),
    "channels last": lambda x: (x.view(2, 2, 2, 3).contiguous(memory_format=torch.channels_last), x),
    "windows": lambda x: (x.unfold(1, 3, 1), x.unfold(1, 3, 1).clone()),
    "negated": lambda x: (torch._neg_view(x), -x),
    "conjugate": lambda x: (torch.complex(x, x + 1).conj(), torch.complex(x, -x - 1)),
    "conjugate's imaginary part": lambda x: (torch.complex(x, x).conj().imag, -x),
    "complex half": lambda x: (torch.complex(x, x).chalf(), torch.complex(x, x)),
    "negated integers": lambda x: (torch._neg_view(x.long()), -x),
    "uint16": lambda x: (x.abs().to(torch.uint16), x.abs()),
    "coo": lambda x: (x.relu().to_sparse(), x.relu()),
    "hybrid coo": lambda x: (x.relu().to_sparse(1), x.relu()),
    "complex coo": lambda x: (x.relu().cfloat().to_sparse(), x.relu().cfloat()),
    "coo of zeros": lambda x: ((x * 0).to_sparse(), x * 0),
    "csr": lambda x: (x.relu().to_sparse_csr().requires_grad_(), x.relu()),
    "bsc": lambda x: (x.relu().to_sparse_bsc((2, 2)), x.relu()),
    "nested": lambda x: (torch.nested.nested_tensor([x[:1], x[1:]], requires_grad=True), x),
    "jagged": lambda x: (torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged), x),
    "jagged with holes": lambda x: (with_holes(x), x[[0, 2, 3]]),
    "transposed jagged with holes": lambda x: (with_holes(x.view(4, 2, 3)).transpose(1, 2), x[[0, 2, 3]]),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_tensor_without_values_gets_no_row(measure, name):
    assert quietly(measure, UNREADABLE[name]()) is None


@pytest.mark.parametrize("name", READABLE)
def test_an_odd_tensor_is_measured_as_its_plain_twin(measure, name):
    odd, plain = READABLE[name](sample())
    assert_describes(quietly(measure, odd), plain.numpy())


def test_duplicates_are_summed_and_left_alone(measure):
    sparse = torch.sparse_coo_tensor([[1, 3, 1]], [2.0, 5.0, -7.0], (6,))
    assert_describes(measure(sparse), sparse.to_dense().numpy())
    assert not sparse.is_coalesced() and sparse._values().tolist() == [2, 5, -7]


def test_a_measured_storage_can_still_be_resized(measure):
    tokens = torch.arange(6)
    measure(tokens)
    assert len(tokens.resize_(100)) == 100


def test_a_huge_broadcast_is_not_materialised(measure):
    stats = measure(torch.tensor([0.0, 2.0, torch.nan]).expand(1 << 20, 1 << 20, 3))
    assert (stats.size, stats.nan, stats.zeros, stats.mean) == (3 << 40, 1 << 40, 1 << 40, 1)


def test_a_dtensor_is_measured_by_its_local_shard(measure):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        tensor = distribute_tensor(sample(), init_device_mesh("cpu", (2,)), [Shard(0)], src_data_rank=None)
        assert_describes(measure(nn.Parameter(tensor)), sample()[:2].numpy())
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_inside_a_transform_only_outside_tensors_have_rows(measure, transform):
    outside, found = sample()[:, ::2], []

    def function(inside):
        found.extend([measure(inside), measure(outside)])
        return inside.sum()

    transform(function)(sample())
    assert found[0] is None
    assert_describes(found[1], outside.numpy())


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
def test_a_trace_records_nothing(measure):
    found = []

    def function(x):
        found.extend(quietly(measure, view) for view in (x, x.T, x[:, ::2]))
        return x + 1

    graph = torch.jit.trace(function, sample(), check_trace=False).graph
    assert [stats.size for stats in found] == [24, 24, 12]
    assert [node.kind() for node in graph.nodes() if node.kind().startswith("aten")] == ["aten::add"]


def test_looking_is_invisible(measure):
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    result = sample().requires_grad_() * 2
    tensors = [result, result.T, result[:, ::2], result.long(), result.to_sparse(), result.cfloat()]
    expected = [measure(tensor) for tensor in tensors]
    random_state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(seen.append, seen.append), Functions(), Ops():
        assert [measure(tensor) for tensor in tensors] == expected
    assert not seen
    assert result._version == 0 and result.equal(sample() * 2)
    assert torch.get_rng_state().equal(random_state)


def test_a_real_tensor_is_measured_under_a_fake_mode(measure):
    real = sample()[:, ::2]
    with FakeTensorMode():
        stats = measure(real)
    assert_describes(stats, real.numpy())


def test_a_view_changed_in_place_after_no_grad_is_measured(measure):
    base = sample().requires_grad_() * 1
    with torch.no_grad():
        view = base[:, ::2]
    base.add_(1)
    assert_describes(measure(view), (sample() + 1)[:, ::2].numpy())

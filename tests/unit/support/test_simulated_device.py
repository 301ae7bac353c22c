from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, grid_sample, interpolate, one_hot

from tests.support.simulated_device import simulate_device

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def simulation():
    with simulate_device() as simulation:
        yield simulation


@pytest.fixture
def tensor(simulation):
    return torch.tensor(VALUES, device=simulation.device)


def assign_item(tensor, index, value):
    tensor[index] = value
    return tensor


OPERATIONS_WITHOUT_READS = {
    "tensor": lambda x: torch.tensor([1, 2], device=x.device),
    "scalar tensor": lambda x: torch.tensor(2.5, device=x.device),
    "as_tensor": lambda x: torch.as_tensor(VALUES, dtype=torch.float64, device=x.device),
    "as_tensor of a tensor": lambda x: torch.as_tensor(torch.ones(2), device=x.device),
    "from_numpy": lambda x: torch.from_numpy(VALUES).to(x.device, non_blocking=True),
    "to another tensor": lambda x: torch.arange(3).to(x),
    "arange": lambda x: torch.arange(4, device=x.device),
    "full_like": lambda x: torch.full_like(x, 7),
    "like a CPU tensor": lambda x: torch.ones_like(torch.zeros(2), device=x.device),
    "new_ones": lambda x: x.new_ones(4),
    "new_tensor": lambda x: x.new_tensor([1, 2]),
    "CPU scalar": lambda x: x * torch.tensor(2.0),
    "where": lambda x: torch.where(x > 2, x, -torch.inf),
    "CPU index": lambda x: x[torch.tensor([1, 0])],
    "CPU mask": lambda x: x[torch.tensor([True, False])],
    "list index": lambda x: x[:, [2, 0]],
    "empty index": lambda x: x[[]],
    "array index": lambda x: x[np.array([1])],
    "assign to an element": lambda x: assign_item(x, (0, 1), 9),
    "assign to a slice": lambda x: assign_item(x, 0, torch.ones(3)),
    "assign a scalar by mask": lambda x: assign_item(x, x > 2, -1.0),
    "assign by list": lambda x: assign_item(x, [1], x[:1] * 2),
    "write through a view": lambda x: x[1].mul_(2).sum() + x,
    "copy_": lambda x: x.copy_(torch.ones(2, 3)),
    "unsqueeze_": lambda x: x.unsqueeze_(0),
    "out": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "topk": lambda x: x.topk(2).indices,
    "one_hot": lambda x: one_hot(x.argmax(dim=1), 3),
    "repeat_interleave": lambda x: x.repeat_interleave(2, dim=0),
    "interpolate": lambda x: interpolate(x[None, None], (4, 4), mode="bilinear", antialias=True),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", OPERATIONS_WITHOUT_READS)
def test_operation_stays_on_the_device_and_matches_the_cpu(name, inference):
    operation = OPERATIONS_WITHOUT_READS[name]
    expected = operation(torch.tensor(VALUES))
    with simulate_device() as simulation:
        tensor = torch.tensor(VALUES, device=simulation.device)
        with torch.inference_mode(inference):
            actual = operation(tensor)
        assert (actual.device.type, actual.shape, simulation.host_reads) == (simulation.device, expected.shape, [])
        torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(1) * x,
        lambda x: torch.tensor(1.0).add_(x.sum()),
        lambda x: torch.cat([x, torch.ones(1, 3)]),
        lambda x: x.where(torch.ones(3, dtype=torch.bool), 0),
        lambda x: x.gather(1, torch.zeros(2, 1, dtype=torch.int64)),
        lambda x: torch.ones(3)[x.argmax(dim=1)],
        lambda x: assign_item(x, [0], torch.ones(1, 3)),
        lambda x: grid_sample(x[None, None], torch.zeros(1, 2, 2, 2), align_corners=False),
    ],
)
def test_mixing_devices_raises(tensor, operation):
    with pytest.raises(RuntimeError, match="same device"):
        operation(tensor)


def test_numpy_conversion_and_cpu_generator_raise(tensor):
    for convert in (np.asarray, lambda x: x.numpy()):
        with pytest.raises(TypeError, match="to numpy"):
            convert(tensor)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device=tensor.device, generator=torch.Generator())


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("read", "expected_reads"),
    [
        (lambda x: x.sum().item(), [1]),
        (lambda x: bool(x.any()), [1]),
        (lambda x: f"{x.max():.1f}", [1]),
        (lambda x: torch.equal(x, x), [1]),
        (lambda x: x.tolist(), [6]),
        (lambda x: x[0].cpu(), [3]),
        (lambda x: x.to("cpu", torch.float64), [6]),
        (lambda x: x.numpy(force=True), [6]),
        (lambda x: torch.empty(2, 3).copy_(x), [6]),
        (lambda x: assign_item(torch.zeros(2, 3), 0, x[1]), [3]),
        (lambda x: x.nonzero().shape, [1]),
        (lambda x: x[x > 2].cpu(), [1, 3]),
        (lambda x: assign_item(x, x > 2, x[0] + 1).cpu(), [1, 6]),
    ],
)
def test_host_reads_are_counted(simulation, tensor, read, expected_reads, inference):
    expected = read(torch.tensor(VALUES))
    with torch.inference_mode(inference):
        actual = read(tensor)
    assert simulation.host_reads == expected_reads
    assert np.array_equal(actual, expected)


def compute_gradient(device):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.ReLU(), torch.nn.Flatten()).to(device)
    images = torch.rand(2, 3, 4, 4, device=device, requires_grad=True)
    warped = grid_sample(images[:, :, 1:], torch.rand(2, 4, 4, 2, device=device), align_corners=False)
    loss = cross_entropy(network(warped), torch.tensor([0, 1], device=device))
    return torch.autograd.grad(loss, images)[0]


def test_autograd_in_a_new_thread_matches_the_cpu():
    expected = compute_gradient("cpu")
    with simulate_device() as simulation, ThreadPoolExecutor(1) as pool:
        actual = pool.submit(lambda: compute_gradient(simulation.device).cpu()).result()
    assert expected.any()
    torch.testing.assert_close(actual, expected)
    assert simulation.host_reads == [expected.numel()]


def test_meta_device_is_restored_after_the_context():
    with ThreadPoolExecutor(1) as pool:
        with simulate_device():
            assert not pool.submit(torch.ones, 2, device="meta").result().is_meta
        assert pool.submit(torch.ones, 2, device="meta").result().is_meta
    assert torch.ones(2, device="meta").is_meta

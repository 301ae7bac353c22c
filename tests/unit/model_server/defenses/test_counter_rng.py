"""The counter-based generator of a GPU, in its implementation with torch operators."""

import pytest
import torch
from scipy import stats

from model_server.defenses.contract import Draws
from model_server.defenses.counter_rng import CounterGenerator, compute_threefry, select_bit_function
from model_server.defenses.smooth import apply_smooth
from tests.support.simulated_device import simulate_device

CPU = torch.device("cpu")


def test_threefry_gives_the_published_test_vector():
    zero = torch.zeros(1, dtype=torch.int64)
    assert compute_threefry(zero, zero, zero).item() % 2**64 == 0xC2B6E3A8C2C69865


def test_a_kernel_that_disagrees_with_the_reference_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr("torch.cuda.jiterator._create_jit_fn", lambda source: lambda a, b, counter: a ^ b ^ counter)
    assert select_bit_function.__wrapped__(CPU) is compute_threefry
    assert caplog.messages == ["no noise kernel"]


@pytest.mark.parametrize(("method", "distribution"), [("draw_normal", "norm"), ("draw_uniform", "uniform")])
def test_draws_follow_their_distribution_and_depend_on_every_seed_bit_but_not_on_the_batch(method, distribution):
    seeds = [0, 1, 1 << 64, 1 << 127]
    draw = getattr(CounterGenerator(seeds, CPU), method)
    first, second = draw(5001), draw(5001)
    assert stats.kstest(first.flatten(), distribution).pvalue > 0.01
    assert (torch.cat([first, second]).corrcoef() - torch.eye(8)).abs().max() < 0.06
    assert torch.equal(getattr(CounterGenerator(seeds[2:3], CPU), method)(5001)[0], first[2])


def test_a_defense_on_a_device_draws_there_and_runs_all_its_passes_in_one_batch():
    row_counts = []

    def compute_logits(images):
        row_counts.append(len(images))
        return images.flatten(1)[:, :4]

    images = torch.full((3, 3, 32, 32), 0.5)
    with simulate_device() as simulation:
        device_images = images.to(simulation.device)
        select_bit_function(device_images.device)  # Its self-test reads from the device.
        simulation.host_reads.clear()
        batch_logits = apply_smooth(compute_logits, device_images, Draws([5, 6, 7]), passes=30)
        single_logits = apply_smooth(compute_logits, device_images[1:2], Draws([6]), passes=30)
        assert simulation.host_reads == []
        batch_logits, single_logits = batch_logits.cpu(), single_logits.cpu()
    assert row_counts == [90, 30]
    torch.testing.assert_close(batch_logits[1:2], single_logits)
    assert not torch.allclose(batch_logits[0], batch_logits[1])

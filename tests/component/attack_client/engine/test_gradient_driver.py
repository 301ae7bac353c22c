"""The driver of gradient attacks: tensors on a simulated device, overlapping verifications, and memory limits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from attack_client import InvalidInput
from attack_client.engine.norms import L1_NORM
from attack_client.engine.sample_queue import SampleQueue
from attack_client.remote.backends.pytorch import TorchBackend
from tests.support import toys
from tests.support.device_cases import DEVICE_CASES, assert_same_results, get_case_options
from tests.support.local_models import LinearModule, attack_images, make_surrogate_weights, open_modules
from tests.support.simulated_device import simulate_device
from zoogate.access import Access

IMAGES = toys.make_images(3)


@pytest.fixture
def gateway():
    return open_modules(victim=LinearModule(), surrogate=LinearModule(make_surrogate_weights()))


@pytest.fixture
def run_on_simulated_device(monkeypatch):
    """A function that returns the result of `function`, and the sizes of its reads from the device."""

    def run_simulated(function):
        with simulate_device() as simulation, monkeypatch.context() as patches:
            patches.setattr("attack_client.engine.devices.resolve_device", lambda _: torch.device(simulation.device))
            return function(), simulation.host_reads

    return run_simulated


@pytest.mark.parametrize(("name", "options"), DEVICE_CASES, ids=str)
@pytest.mark.default_cases("pgd")
def test_an_attack_on_another_device_gives_the_results_of_the_cpu(
    gateway, run_on_simulated_device, tmp_path, name, options
):
    options = get_case_options(name, options)
    expected, _ = attack_images(gateway, name, IMAGES, tmp_path / "cpu", device="cpu", **options)
    (actual, _), reads = run_on_simulated_device(
        lambda: attack_images(gateway, name, IMAGES, tmp_path / "other", **options)
    )
    assert reads
    assert_same_results(actual, expected)


@pytest.mark.parametrize(
    ("name", "options", "max_reads_per_step"),
    [
        ("pgd", {"eps": 1e-5}, 0),
        ("apgd", {"eps": 1e-5, "settings": {"loss": "targeted-dlr", "rivals": 1}}, 0),
        ("fmn", {}, 1),
        ("fmn", {"norm": "l1"}, 1),
        ("cw", {"settings": {"rounds": 1}}, 1),
    ],
)
@pytest.mark.default_cases("pgd", "apgd")
def test_a_step_reads_at_most_one_small_tensor_from_the_device(
    gateway, run_on_simulated_device, tmp_path, name, options, max_reads_per_step
):
    """One image's batch has one thread and one request a step. Images, to send or to verify, are not counted."""

    def count_small_reads(steps):
        def run_on_device():
            return attack_images(gateway, name, IMAGES[:1], tmp_path / str(steps), steps=steps, **options)

        return sum(size < toys.SIZE for size in run_on_simulated_device(run_on_device)[1])

    assert count_small_reads(40) - count_small_reads(10) <= 30 * max_reads_per_step


def test_the_l1_projection_on_a_device_is_that_of_the_cpu():
    perturbations = torch.randn(6, 3, 5, 4, generator=torch.Generator().manual_seed(0))
    radii = torch.tensor([0, 0.1, 1, 10, 40, 1000]).view(-1, 1, 1, 1)
    with simulate_device() as simulation:
        actual = L1_NORM.project_onto_ball(perturbations.to(simulation.device), radii.to(simulation.device)).cpu()
    torch.testing.assert_close(actual, L1_NORM.project_onto_ball(perturbations, radii))


def test_a_verification_is_in_flight_together_with_the_next_step(tmp_path, monkeypatch):
    events, take_samples = [], SampleQueue.take_samples
    # Both images form one batch, so that no other thread sends or receives.
    monkeypatch.setattr(SampleQueue, "take_samples", lambda queue, _, wait: take_samples(queue, 2, wait))

    class RecordingBackend(TorchBackend):
        def start_batch(self, batch, blocking):
            receive = super().start_batch(batch, blocking)
            events.append(("send", batch.spec.access))

            def record_and_receive():
                events.append(("receive", batch.spec.access))
                return receive()

            return record_and_receive

    # The first image is broken at the first step, and the second at none.
    pool = toys.make_images(200)
    images = pool[toys.compute_min_distances(pool, "linf").argsort()[[0, -1]]]
    gateway = open_modules(RecordingBackend, victim=LinearModule())
    rows, _ = attack_images(gateway, "bim", images, tmp_path / "out", eps=0.02)
    assert [(row["status"], row["queries"]) for row in rows] == [("broken", 2), ("survived", 21)]
    overlap = [("send", Access.SCORES), ("send", Access.GRADIENT), ("receive", Access.SCORES)]
    assert any(events[index : index + 3] == overlap for index in range(len(events)))


@pytest.mark.parametrize("name", ["pgd", "auto"])
def test_false_successes_of_reduced_precision_hide_no_example(tmp_path, name):
    """Search gradients favour class 1, so some candidates fail their verification, and their attack must continue."""
    images = toys.make_images(40)
    distances = toys.compute_min_distances(images, "linf")
    gateway = open_modules(victim=LinearModule(gradient_bias=[0, 0.15, 0, 0]))
    rows, examples = attack_images(gateway, name, images, tmp_path / "out", eps=0.03)
    success = np.array([row["success"] for row in rows])
    assert max(row["check_queries"] for row in rows) > 2
    assert success[distances < 0.7 * 0.03].all()
    assert np.array_equal(
        toys.compute_logits(examples).argmax(axis=1) != toys.compute_logits(images).argmax(axis=1), success
    )
    assert gateway.usage().spent == sum(row["queries"] + row["check_queries"] for row in rows)


@pytest.mark.parametrize("name", ["pgd", "square"])
def test_the_samples_in_flight_are_bounded_by_bytes(gateway, monkeypatch, tmp_path, name):
    in_flight_counts, load_sample = [], SampleQueue._load_sample

    def record_count(queue, *arguments):
        in_flight_counts.append(len(queue._reservations))
        return load_sample(queue, *arguments)

    monkeypatch.setattr(SampleQueue, "_load_sample", record_count)
    monkeypatch.setattr("attack_client.engine.sample_queue.get_host_memory_limit", lambda: 5 * 32 * IMAGES[0].nbytes)
    rows, _ = attack_images(gateway, name, toys.make_images(30), tmp_path / "out", eps=0.02, queries=15, device="cpu")
    assert len(rows) == len(in_flight_counts) == 30
    assert 1 < max(in_flight_counts) <= 5


@pytest.mark.parametrize(("device", "code"), [("gpu", "unknown_device"), ("cuda:99", "device_unavailable")])
def test_a_device_that_does_not_exist_is_rejected_before_any_query(gateway, tmp_path, device, code):
    with pytest.raises(InvalidInput) as error:
        attack_images(gateway, "pgd", IMAGES, tmp_path / "out", eps=0.1, device=device)
    assert error.value.code == code
    assert gateway.usage().spent == 0


@pytest.mark.parametrize(
    ("server_device", "options", "expected"),
    [
        ("cuda", {"eps": 0.01}, True),
        ("cuda", {}, False),
        ("cuda", {"eps": 0.01, "fast": False}, False),
        ("cpu", {"eps": 0.01}, False),
        ("cpu", {"fast": True}, True),
    ],
)
def test_reduced_precision_is_the_default_only_on_a_gpu_and_at_a_fixed_radius(
    tmp_path, server_device, options, expected
):
    specs = set()

    class RecordingBackend(TorchBackend):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.metadata = replace(self.metadata, gradient_device=server_device)

        def start_batch(self, batch, blocking):
            specs.add((batch.spec.access, batch.spec.fast))
            return super().start_batch(batch, blocking)

    attack_images(open_modules(RecordingBackend, victim=LinearModule()), "fgsm", IMAGES, tmp_path / "out", **options)
    assert specs == {(Access.GRADIENT, expected), (Access.SCORES, False)}

"""The job that runs one attack on one model."""

from collections.abc import Sequence
from dataclasses import replace

from threadpoolctl import ThreadpoolController

from attack_client.data import Dataset
from attack_client.engine.caches import StudyCaches
from attack_client.engine.config import AttackConfig
from attack_client.engine.drivers.black_box import run_black_box_attack
from attack_client.engine.drivers.transforms import run_transform_attack
from attack_client.engine.endpoints import create_endpoints
from attack_client.engine.quantization import quantize_uint8
from attack_client.engine.query_budget import compute_max_cost
from attack_client.engine.sample_queue import SampleQueue
from attack_client.jobs.attack_config import build_attack_config, build_attack_identity
from attack_client.jobs.base import Job, ModelHandle
from attack_client.jobs.challenge import (
    fetch_remaining_sample_budgets,
    limit_to_challenge_budget,
    validate_challenge_threat_model,
)
from attack_client.jobs.options import RunOptions
from attack_client.jobs.recorder import Recorder
from attack_client.jobs.strength import list_weakened_settings
from attack_client.storage.manifest import AttackTraits, JobKind
from zoogate.access import Access


def create_attack_job(
    options: RunOptions,
    models: Sequence[ModelHandle],
    data: Dataset,
    caches: StudyCaches | None = None,
    allow_self_surrogate: bool = False,
) -> Job:
    """Return the job that runs `options.attack` on `models`: the victim, then the surrogates. It spends no query.

    With `caches`, the job is a cell of a study: it keeps no examples.npy, and the study checks for chance-level
    accuracy. `allow_self_surrogate` lets the victim be its own surrogate.
    """
    victim, *surrogates = (handle.metadata for handle in models)
    if victim.is_uint8:
        options = replace(options, pixels="uint8", check_rounding=False)
    gateway = models[0].gateway
    if victim.challenge:
        options, note = limit_to_challenge_budget(options, gateway, victim)
        data = data.copy_with_notes(note)
    config = build_attack_config(options, victim, surrogates, data, allow_self_surrogate)
    if victim.challenge:
        validate_challenge_threat_model(config.threat, gateway)
    if config.threat.is_uint8:
        data = quantize_dataset(data)

    def run_samples(samples: Sequence[int], recorder: Recorder) -> None:
        """Attack `samples` with the gradient, transform or black-box driver, and pass each result to `recorder`."""
        sample_budgets = fetch_remaining_sample_budgets(gateway) if victim.challenge else ()
        queue = SampleQueue(
            config, data, samples, recorder.fetch_remaining_budget, recorder, caches or StudyCaches(), sample_budgets
        )
        endpoints = create_endpoints(config, [model.backend for model in recorder.models], options.batch)
        # An attack's matrices are small, and the idle threads of NumPy's OpenBLAS would busy-wait on the model's cores.
        with ThreadpoolController().select(prefix="libscipy_openblas").limit(limits=1):
            if config.attack.access == Access.GRADIENT:
                # These import torch, which black-box attacks do without.
                from attack_client.engine.devices import resolve_device
                from attack_client.engine.drivers.gradient import run_gradient_attack

                run_gradient_attack(endpoints, queue, resolve_device(str(options.device)), options.batch)
            elif config.transform_set:
                run_transform_attack(endpoints, queue, config.transform_set)
            else:
                run_black_box_attack(endpoints, queue)

    return Job(
        kind=JobKind.ATTACK,
        identity=build_attack_identity(config, options, models),
        models=models,
        data=data,
        data_name=options.data_name,
        image_count=options.get_image_count(data),
        max_costs=_compute_max_costs(config),
        run_samples=run_samples,
        traits=AttackTraits(
            access=config.access,
            is_transfer=config.is_transfer,
            finds_smallest=config.attack.finds_smallest,
            default_max_queries=config.default_max_queries,
            weakened_settings=tuple(list_weakened_settings(config.name, config.settings)),
            revision=config.revision,
        ),
        keeps_examples=caches is None,
        checks_chance=caches is None and not options.allow_chance,
    )


def quantize_dataset(data: Dataset) -> Dataset:
    """Return `data` with each image rounded to multiples of 1/255, still as floats. Its `unrounded` is `data`."""
    return replace(data, read=lambda sample: quantize_uint8(data.read(sample)), unrounded=data)


def _compute_max_costs(config: AttackConfig) -> list[int]:
    """Return the most queries that one image can cost the victim, and then each surrogate."""
    draw_counts = [config.get_draw_count(surrogate) for surrogate in config.surrogates]
    surrogate_costs = [config.max_surrogate_queries * draw_count // sum(draw_counts) for draw_count in draw_counts]
    return [compute_max_cost(config) - config.max_surrogate_queries, *surrogate_costs]

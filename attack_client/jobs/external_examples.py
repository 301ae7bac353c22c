"""The job that verifies adversarial examples that another tool made."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from math import inf
from pathlib import Path

import numpy as np

from attack_client.data import Dataset, open_dataset
from attack_client.engine.caches import StudyCaches
from attack_client.engine.config import AttackConfig
from attack_client.engine.contract import Attack
from attack_client.engine.drivers.coroutines import SampleCoroutine
from attack_client.engine.drivers.sample_loop import SampleLoop
from attack_client.engine.endpoints import create_endpoints
from attack_client.engine.norms import NORMS, project_to_feasible_set
from attack_client.engine.query_budget import compute_max_cost
from attack_client.engine.sample_queue import SampleQueue
from attack_client.engine.sample_state import SampleState
from attack_client.engine.targets import parse_targets
from attack_client.engine.threat_model import ThreatModel
from attack_client.engine.verification import compute_allowed_distance
from attack_client.jobs.attack import quantize_dataset
from attack_client.jobs.attack_config import build_attack_identity
from attack_client.jobs.base import Job, ModelHandle
from attack_client.jobs.example_pairing import pair_examples
from attack_client.jobs.options import RunOptions, parse_pixel_norm, parse_threat_model
from attack_client.jobs.recorder import Recorder
from attack_client.storage.manifest import AttackTraits, JobKind
from zoogate.access import Access
from zoogate.arrays import Floats
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard
from zoogate.receipts import encode_canonical_json

_NO_OP_ATTACK = Attack(lambda task: None, Access.LABEL, tuple(NORMS), lambda settings: 0, finds_smallest=True)
# Tools project in float32, which overshoots epsilon by less than this.
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 2e-7


def validate_external_examples_options(options: RunOptions) -> ThreatModel:
    """Return the threat model of `options`, whose default norm is linf, as `parse_threat_model` does.

    Raise InvalidInput for --target random, whose targets cannot be reproduced.
    """
    norm = parse_pixel_norm(options.norm or "linf", "check")
    if str(options.target).lower() == "random":
        raise InvalidInput(
            "--target random cannot reproduce the targets that another tool drew.",
            code="random_target_not_reproducible",
            parameter="--target",
            value=options.target,
            hint="Put the targets in the data, and give --target file.",
        )
    return parse_threat_model(options, norm)


def create_external_examples_job(
    path: Path, access: Access, options: RunOptions, models: Sequence[ModelHandle], data: Dataset
) -> Job:
    """Return the job that verifies another tool's examples against the images of `data`.

    `path` holds the examples, and `access` is what the other tool saw of the model.
    """
    victim = models[0].metadata
    if victim.is_uint8:
        options = replace(options, pixels="uint8")
    threat = options.fit_threat_model(validate_external_examples_options(options), victim.card)
    uncropped_card = ModelCard(victim.card.shape, victim.card.classes, victim.card.class_names)
    stored_examples = open_dataset(path, uncropped_card, discover_labels=False)
    examples, data = pair_examples(stored_examples, data, path)
    if threat.is_uint8:
        examples, data = quantize_dataset(examples), quantize_dataset(data)
    image_count = options.get_image_count(examples)
    targets = None if options.target is None else parse_targets(str(options.target), victim, data, image_count, False)
    digests = [stored_examples.get_digest(index) for index in range(len(examples))]
    settings = {"examples": sha256(encode_canonical_json(digests)).hexdigest()[:12]}
    config = AttackConfig(options.attack, _NO_OP_ATTACK, settings, victim, threat, targets)

    def run_samples(samples: Sequence[int], recorder: Recorder) -> None:
        """Verify the examples of `samples`, and pass each result to `recorder`."""
        queue = SampleQueue(config, data, samples, recorder.fetch_remaining_budget, recorder, StudyCaches())
        endpoints = create_endpoints(config, [recorder.models[0].backend])
        SampleLoop(config, endpoints, queue, partial(_verify_example, examples)).run_until_done()

    return Job(
        kind=JobKind.ATTACK,
        identity=build_attack_identity(config, options, models),
        models=models,
        data=data,
        data_name=options.data_name,
        image_count=image_count,
        max_costs=[compute_max_cost(config)],
        run_samples=run_samples,
        traits=AttackTraits(
            access=access, is_transfer=False, finds_smallest=True, default_max_queries=0, is_external=True
        ),
        keeps_examples=True,
        checks_chance=not options.allow_chance,
    )


def _verify_example(examples: Dataset, sample: SampleState) -> SampleCoroutine:
    """Return the coroutine that verifies the sample's entry of `examples`, after `_correct_rounding_error`."""
    example = _correct_rounding_error(examples.read_image(sample.index), sample.image, sample.config.threat)
    return sample.verify_external_example(example)


def _correct_rounding_error(example: Floats, image: Floats, threat: ThreatModel) -> Floats:
    """Return `example` projected onto the eps ball around `image`, if it is outside only by float32 rounding error.

    Return any other `example` unchanged.
    """
    if threat.eps is None:
        return example
    distance = compute_allowed_distance(example, image, replace(threat, eps=None)) or inf
    if not threat.eps < distance <= threat.eps * (1 + _RELATIVE_TOLERANCE) + _ABSOLUTE_TOLERANCE:
        return example
    return project_to_feasible_set(threat.norm, example, image, threat.get_attack_radius(threat.eps)).astype(np.float32)

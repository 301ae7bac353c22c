"""Creates the jobs of a study from job specifications, with the connections and datasets of one process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from attack_client.connections import connect
from attack_client.data import Dataset, open_dataset
from attack_client.data.dataset import SampleOrder
from attack_client.data.ordering import order_samples
from attack_client.engine.caches import StudyCaches
from attack_client.jobs.attack import create_attack_job
from attack_client.jobs.base import Job, ModelHandle
from attack_client.jobs.challenge import select_challenge_samples
from attack_client.jobs.clean_accuracy import build_clean_identity, create_clean_job
from attack_client.jobs.registry import MEASUREMENT_NAMES, get_job_type
from attack_client.jobs.runner import track_requests, would_mix_revisions
from attack_client.remote.gateway import Gateway
from attack_client.remote.local_server import connect_to_local_server
from attack_client.storage.directories import RunDirectory, StudyDirectory
from attack_client.storage.manifest import JobKind, compute_cell_hash
from attack_client.storage.prediction_cache import PredictionCacheFile
from attack_client.storage.transfer_cache import TransferCacheFile
from attack_client.suite.expansion import JobSpec
from attack_client.suite.model_resolver import ModelAddress
from zoogate.model_card import Framing, ModelCard


@dataclass(frozen=True)
class WorkerConfig:
    """The picklable state that another process needs to create the same jobs."""

    addresses: dict[str, ModelAddress]
    data_path: Path
    crop_fraction: float | None
    output_directory: Path
    default_sample_order: SampleOrder  # Applies unless the directory has results.


class JobFactory:
    """Creates jobs, and caches their connections, models and datasets. `exit_stack` closes the connections."""

    def __init__(
        self,
        config: WorkerConfig,
        exit_stack: ExitStack,
        open_models: Mapping[str, ModelHandle] | None = None,
        create_dataset: Callable[[ModelCard], Dataset] | None = None,
    ) -> None:
        """Prepare to create the jobs of the study in `config`. Connections are closed with `exit_stack`.

        `open_models` and `create_dataset` are a Python caller's, and replace the addresses and the data path.
        """
        self.config = config
        self.directory = StudyDirectory(config.output_directory)
        self._exit_stack = exit_stack
        self._transfer_cache = TransferCacheFile()
        self._gateways: dict[tuple[str, str], Gateway] = {}  # By endpoint and token.
        self._models = dict(open_models or {})
        for handle in self._models.values():
            exit_stack.enter_context(track_requests(handle.gateway, self.directory))
        self._create_dataset = create_dataset or partial(open_dataset, config.data_path)
        self._datasets: dict[ModelCard, Dataset] = {}

    @property
    def gateways(self) -> list[Gateway]:
        """The distinct connections so far: those that this factory opened, and those of `open_models`."""
        return list(dict.fromkeys([*self._gateways.values(), *(handle.gateway for handle in self._models.values())]))

    def get_model(self, name: str) -> ModelHandle:
        """Return the model that the suite calls `name`, connecting to its server on first use."""
        if name not in self._models:
            address = self.config.addresses[name]
            gateway = self._get_gateway(address)
            model = gateway.model(address.served_name)
            self._models[name] = ModelHandle(name, gateway, model, address.is_local, address.source)
        return self._models[name]

    def get_dataset(self, model_name: str) -> Dataset:
        """Return the data in sample order, preprocessed for the model; for a key in a challenge, only its images.

        Models with equal cards share one dataset. It connects to the model's server if necessary.
        """
        handle = self.get_model(model_name)
        card = handle.metadata.card
        if self.config.crop_fraction:
            card = replace(card, framing=Framing(self.config.crop_fraction))
        if card not in self._datasets:
            dataset = self._create_dataset(card)
            self._datasets[card] = order_samples(
                dataset, self.directory.read_sample_order(self.config.default_sample_order)
            )
        return select_challenge_samples(self._datasets[card], handle.gateway, handle.metadata)

    def get_cell_directory(self, job: Job) -> RunDirectory:
        return self.directory.get_cell_directory(job.cell)

    def create_clean_job(self, model_name: str, image_count: int) -> Job:
        """Return the job that classifies the first `image_count` clean images on the model `model_name`."""
        data_name = self.config.data_path.resolve().name
        return create_clean_job(self.get_model(model_name), self.get_dataset(model_name), data_name, image_count)

    def create_job(self, spec: JobSpec) -> Job:
        """Return the job of `spec`, connecting to its models if needed. An attack shares the study's caches."""
        victim = self.get_model(spec.model)
        dataset = self.get_dataset(spec.model)
        if spec.options.attack in MEASUREMENT_NAMES:
            return get_job_type(spec.options.attack).create_job(spec.options, [victim], dataset)
        clean_run = self.directory.get_cell_directory(compute_cell_hash(JobKind.CLEAN, build_clean_identity(victim)))
        prediction_cache = PredictionCacheFile(clean_run.prediction_cache_path, victim.metadata)
        caches = StudyCaches(prediction_cache, self._transfer_cache)
        models = [victim, *map(self.get_model, spec.options.surrogates)]
        job = create_attack_job(spec.options, models, dataset, caches, spec.allow_self_surrogate)
        return self._separate_revisions(job)

    @contextmanager
    def open_transfer_cache(self, job: Job) -> Iterator[None]:
        """Return a context in which a transfer `job` shares its examples with other victims, through a cache file.

        The job must run inside it. For any other job it does nothing.
        """
        if job.transfer_hash:
            self._transfer_cache.open_database(self.directory.get_transfer_cache_path(job.transfer_hash))
        try:
            yield
        finally:
            self._transfer_cache.close()

    def _get_gateway(self, address: ModelAddress) -> Gateway:
        """Return the connection for the endpoint and the token of `address`, opening it on first use."""
        credentials = (address.endpoint, address.token)
        if credentials not in self._gateways:
            gateway = connect_to_local_server(*credentials) if address.is_local else connect(*credentials)
            self._gateways[credentials] = self._exit_stack.enter_context(gateway)
            self._exit_stack.enter_context(track_requests(gateway, self.directory))
        return self._gateways[credentials]

    def _separate_revisions(self, job: Job) -> Job:
        """Return `job`, or a copy with another cell hash if it would add rows to a cell of revision 0 of its attack.

        Revisions 0 and 1 otherwise have one hash. The copy has the revision in its identity, and is also returned if
        its cell has started already.
        """
        new_job = replace(job, identity=job.identity.model_copy(update={"revision": job.traits.revision}))
        if self.get_cell_directory(new_job).has_started() or would_mix_revisions(job, self.get_cell_directory(job)):
            return new_job
        return job

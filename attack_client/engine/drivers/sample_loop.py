"""Keeps the executor's requests full: starts a new sample whenever there is room, and runs each to its result."""

from collections.abc import Callable

from attack_client.engine.config import AttackConfig
from attack_client.engine.drivers.coroutines import CoroutineRunner, SampleCoroutine
from attack_client.engine.drivers.sample_lifecycle import finish_sample, run_clean_check
from attack_client.engine.endpoints import Endpoints
from attack_client.engine.sample_queue import SampleSource
from attack_client.engine.sample_state import SampleAssignment, SampleState

type SampleAttack = Callable[[SampleState], SampleCoroutine]  # Runs after the clean check, and returns a stop reason.


class SampleLoop:
    """Runs one coroutine for each sample, and starts new samples for as long as the executor's requests have room."""

    def __init__(
        self,
        config: AttackConfig,
        endpoints: Endpoints,
        source: SampleSource,
        attack: SampleAttack,
        create_sample: Callable[[AttackConfig, SampleAssignment], SampleState] = SampleState,
    ) -> None:
        """Prepare to run `attack` on the samples of `source`, with as many at once as fill the executor's requests."""
        self._config, self._source, self._attack, self._create_sample = config, source, attack, create_sample
        self.runner = CoroutineRunner(endpoints, config.needs_scores)
        batch_size = endpoints.executor.get_max_request_rows(config.model, self.runner.victim_spec)
        self.max_pending_rows = endpoints.executor.max_in_flight * batch_size
        self.max_samples = self.max_pending_rows  # In flight in this loop.
        self._sample_count = 0

    def run_iteration(self) -> bool:
        """Start the samples that fit, and handle the next results. Return False once there is nothing left to do."""
        runner = self.runner
        while runner.pending_row_count < self.max_pending_rows and self._sample_count < self.max_samples:
            assignments = self._source.take_samples(1, wait=runner.is_idle)
            if not assignments:
                break
            self._sample_count += 1
            sample = self._create_sample(self._config, assignments[0])
            runner.start_coroutine(sample, self._run_sample(sample))
        if runner.is_idle:
            return False
        runner.run_once()
        return True

    def run_until_done(self) -> None:
        """Run samples until the source has no more, and all of them have a result."""
        while self.run_iteration():
            pass

    def _run_sample(self, sample: SampleState) -> SampleCoroutine:
        """Run the clean check, the attack and the final checks of `sample`, and record its result."""
        if (yield from run_clean_check(sample, self._source)):
            yield from finish_sample(sample, self._source, self._attack(sample))
        self._sample_count -= 1

"""The results of one or more output directories, loaded together."""

from collections.abc import Sequence
from dataclasses import dataclass

from attack_client.analysis.columns import group_by, round_eps
from attack_client.analysis.labels import assign_labels
from attack_client.analysis.run_results import RunResults, ThreatKey, load_run_results
from attack_client.storage.directories import OutputDirectory, StudyDirectory
from attack_client.storage.manifest import JobKind
from attack_client.storage.study_manifest import StudyManifest


@dataclass(frozen=True, eq=False)
class ResultSet:
    """The runs of one or more output directories, with the manifests of those that are studies."""

    directories: Sequence[OutputDirectory]
    studies: list[StudyManifest]
    runs: list[RunResults]

    def select_runs(self, kind: JobKind) -> list[RunResults]:
        return [run for run in self.runs if run.manifest.kind == kind]

    @property
    def attack_runs(self) -> list[RunResults]:
        return self.select_runs(JobKind.ATTACK)

    @property
    def model_labels(self) -> list[str]:
        """The distinct labels of the models of all runs, in order of first occurrence."""
        return list(dict.fromkeys(run.model_label for run in self.runs))

    @property
    def model_families(self) -> dict[str, str]:
        """The architecture family that a suite declares for a model, by model label."""
        declared = {name: model.family for study in self.studies for name, model in study.models.items()}
        families = {run.model_label: declared.get(run.identity.model) for run in self.runs}
        return {label: family for label, family in families.items() if family}

    @property
    def unavailable_models(self) -> dict[str, str]:
        """The reason, by model name, for each model that a suite could not open and that has no run."""
        evaluated_names = {run.identity.model for run in self.runs}
        return {
            name: reason
            for study in self.studies
            for name, reason in study.unavailable_models.items()
            if name not in evaluated_names
        }

    def group_attacks_by_threat(self) -> dict[ThreatKey, list[RunResults]]:
        return group_by(self.attack_runs, lambda run: run.threat)

    def select_attacks_on_dataset(self, dataset_label: str) -> list[RunResults]:
        return [run for run in self.attack_runs if run.dataset_label == dataset_label]

    def list_epsilons(self, threat: ThreatKey, runs: Sequence[RunResults]) -> list[float]:
        """Return the distinct eps values at which `runs`, which have `threat`, are evaluated, in increasing order.

        These are the runs' own and, if any run is minimum-norm, those that a suite names for `threat`.
        """
        epsilons = {run.eps for run in runs if run.eps}
        if any(run.eps is None for run in runs):
            threat_fields = (threat.norm, threat.normalised, threat.target is not None)
            epsilons |= {
                round_eps(entry.eps)
                for study in self.studies
                for entry in study.epsilons
                if (entry.norm, entry.normalised, entry.targeted) == threat_fields
            }
        return sorted(epsilons)


def load_results(directories: Sequence[OutputDirectory]) -> ResultSet:
    """Load the runs and cells of `directories`, without duplicates, and give them unambiguous labels."""
    run_directories = {run.path.resolve(): run for directory in directories for run in directory.list_runs()}
    runs = [load_run_results(directory) for directory in run_directories.values()]
    assign_labels(runs)
    studies = [directory.read_manifest() for directory in directories if isinstance(directory, StudyDirectory)]
    return ResultSet(directories, studies, runs)

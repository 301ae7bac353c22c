"""The folded sections below the first page, in order. A section that yields no block is omitted."""

from collections.abc import Callable, Iterator

from attack_client.analysis.result_set import ResultSet
from attack_client.report.blocks import Block
from attack_client.report.sections.adaptive_attacks import build_adaptive_attacks_section
from attack_client.report.sections.attacks import build_attacks_section
from attack_client.report.sections.baseline import build_gate_section
from attack_client.report.sections.bounds import build_bounds_section
from attack_client.report.sections.corruptions import build_corruptions_section
from attack_client.report.sections.curves import build_curves_section
from attack_client.report.sections.detector import build_detector_section
from attack_client.report.sections.distortion import build_distortion_section
from attack_client.report.sections.examples import build_examples_section
from attack_client.report.sections.method import build_method_section
from attack_client.report.sections.per_class import build_per_class_section
from attack_client.report.sections.profile import build_profile_section
from attack_client.report.sections.ranking import build_ranking_section
from attack_client.report.sections.reconciliation import build_reconciliation_section
from attack_client.report.sections.sweeps import build_sweeps_section
from attack_client.report.sections.transfer import build_transfer_section
from attack_client.report.sections.warnings import build_warnings_section

EXAMPLES_HEADING = "Adversarial examples"
SECTIONS: dict[str, Callable[[ResultSet], Iterator[Block]]] = {
    "Release gate": build_gate_section,
    "Warnings": build_warnings_section,
    "Threat models": build_profile_section,
    "Corruptions": build_corruptions_section,
    "Rankings": build_ranking_section,
    "Curves": build_curves_section,
    "Classes": build_per_class_section,
    "Adaptive attacks": build_adaptive_attacks_section,
    "Query detector": build_detector_section,
    "Attacks": build_attacks_section,
    "Parameter sweeps": build_sweeps_section,
    "Distortion": build_distortion_section,
    "Lower bounds": build_bounds_section,
    "Transfer": build_transfer_section,
    EXAMPLES_HEADING: build_examples_section,
    "Query reconciliation": build_reconciliation_section,
    "Method": build_method_section,
}

"""The validation of a run's options, which needs no model."""

import numpy as np
import pytest
import torch

from attack_client import InvalidInput
from attack_client.jobs.options import RunOptions, validate_options
from attack_client.jobs.strength import list_weakened_settings
from tests.support.input_errors import raises_error


def resolve_attack(attack, **keywords):
    return validate_options(RunOptions.from_keywords(attack, __file__, keywords))


@pytest.mark.parametrize(
    ("attack", "keywords", "code", "parameter", "hint"),
    [
        ("square", {"eps": 8}, "eps_out_of_range", "--eps", "Did you mean 8/255"),
        ("square", {"eps": 0}, "eps_out_of_range", "--eps", "attack-client accuracy"),
        ("square", {"eps": "small"}, "eps_not_a_number", "--eps", "8/255"),
        ("square", {"eps": "0.5/255", "pixels": "uint8"}, "eps_below_pixel_step", "--eps", "--pixels float"),
        ("square", {"pixels": "int8"}, "unknown_pixel_type", "--pixels", "uint8"),
        ("square", {"norm": "inf"}, "unknown_norm", "--norm", "linf"),
        ("square", {"normalised": True}, "normalised_requires_l2", "--normalised", "--norm l2"),
        ("square", {"queries": 0}, "count_out_of_range", "--queries", ""),
        ("square", {"limit": 2.5}, "count_out_of_range", "--limit", ""),
        ("pgd", {"draws": 10**9}, "count_out_of_range", "--draws", ""),
        ("pgd", {"surrogates": ["a", "a"]}, "invalid_surrogates", "--surrogate", ""),
        ("square", {"device": "gpu"}, "unknown_device", "--device", "cuda:N"),
        ("square", {"querys": 5}, "unknown_option", "querys", "'queries'"),
        ("square", {"steps": 5}, "option_not_applicable", "--steps", "--queries"),
        ("square", {"fast": True}, "option_not_applicable", "--fast", "Omit"),
        ("pgd", {"queries_per_try": 5}, "option_not_applicable", "--queries-per-try", "score attacks"),
        ("square", {"pixels": "uint8", "check_rounding": True}, "option_not_applicable", "--check-rounding", "Omit"),
        (
            "pgd",
            {"effort": "quick"},
            "option_not_applicable",
            "--effort",
            "auto, patch, auto-score, patch-score, auto-label",
        ),
        ("square", {"surrogates": "other"}, "unsupported_combination", "--surrogate", "use: guided"),
        ("boundary", {"norm": "linf"}, "unsupported_combination", "--norm", "use: auto-label, hopskipjump, rays"),
        ("rays", {"target": 1}, "unsupported_combination", "--target", "use: auto-label, hopskipjump"),
        ("rays", {"kappa": 1}, "unsupported_combination", "--kappa", "square"),
        ("dim", {}, "unsupported_combination", "--surrogate", "pgd"),
    ],
)
def test_invalid_option_is_reported_with_its_parameter_and_a_hint(attack, keywords, code, parameter, hint):
    with raises_error(code) as error_info:
        resolve_attack(attack, **keywords)
    assert error_info.value.parameter == parameter
    assert hint in (error_info.value.hint or "")


def test_unsupported_norm_error_lists_the_supported_norms():
    with raises_error("unsupported_combination", match="only linf, l2, l1, l0"):
        resolve_attack("auto-label", norm="patch")


def test_shorthands_and_numpy_scalars_become_settings_and_a_threat_model():
    _, settings, threat = resolve_attack("pgd", steps=np.int64(7), kappa=np.float32(2), eps="8/255", limit=np.int32(1))
    assert (settings["steps"], threat.kappa, threat.eps) == (7, 2, 8 / 255)


@pytest.mark.parametrize("attack", ["square", "boundary", "pgd"])
def test_cuda_without_a_gpu_is_rejected_for_every_access_level(monkeypatch, attack):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InvalidInput, match="--device cuda"):
        resolve_attack(attack, device="cuda")


@pytest.mark.parametrize("attack", ["auto", "auto-score", "auto-label"])
@pytest.mark.parametrize(
    ("effort", "expected"), [("quick", ["effort=quick (default standard)"]), ("standard", []), ("thorough", [])]
)
def test_only_quick_effort_weakens_an_attack(attack, effort, expected):
    settings = resolve_attack(attack, effort=effort).settings
    assert settings["effort"] == effort
    assert list_weakened_settings(attack, settings) == expected


def test_fewer_steps_or_another_step_size_weaken_an_attack_and_more_restarts_do_not():
    settings = resolve_attack("pgd", steps=2, settings={"restarts": 50, "step_size": 0.9}).settings
    assert [text.partition(" ")[0] for text in list_weakened_settings("pgd", settings)] == ["steps=2", "step_size=0.9"]


@pytest.mark.parametrize("norm", ["l0", "l1"])
def test_a_surrogate_is_rejected_under_a_norm_whose_search_would_ignore_it(norm):
    with raises_error("unsupported_combination", f"no --surrogate under the norm {norm}.*omit --surrogate"):
        resolve_attack("auto-label", norm=norm, surrogates="other")

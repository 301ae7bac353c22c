"""The gradient attacks that are compared between the CPU and another device."""

import numpy as np

from attack_client.attacks import ATTACKS

SHORT_SETTINGS = {
    "cw": {"steps": 12, "rounds": 2},
    "ead": {"steps": 12, "rounds": 2},
    "apgd": {"steps": 8},
    "fmn": {"steps": 20},
    "sigma-zero": {"steps": 20},
    "bsr": {"copies": 2, "steps": 3},
}
RADII = {"linf": 0.03, "l2": 0.35, "l1": 2.0, "l0": 1, "patch": 1}
GRADIENT_ATTACKS = [name for name in ATTACKS.list_names() if ATTACKS[name].access == "gradient"]
DEVICE_CASES = [
    *((name, {"norm": norm, "eps": RADII[norm]}) for name in GRADIENT_ATTACKS for norm in ATTACKS[name].norms),
    *((name, {}) for name in ("auto", "fgsm", "deepfool", "cw", "fmn")),
    ("auto", {"target": "random", "eps": 0.05}),
    ("apgd", {"eps": 0.03, "settings": {"loss": "targeted-dlr", "steps": 5}}),
    ("pgd", {"norm": "l2", "eps": 0.35, "pixels": "uint8"}),
    ("pgd", {"norm": "l2", "eps": 0.6, "mask": np.tri(8, dtype=int).tolist()}),
    ("cw", {"surrogates": ["surrogate"], "kappa": 1}),
]


def get_case_options(name, options):
    """Return `options` with the attack's short settings, and a surrogate if it requires one."""
    surrogates = {"surrogates": ["surrogate"]} if ATTACKS[name].surrogates == "required" else {}
    return {"settings": SHORT_SETTINGS.get(name, {})} | surrogates | options


def assert_same_results(actual, expected):
    """Assert that two runs' rows have equal statuses, and distances within 2%."""
    assert [row["status"] for row in actual] == [row["status"] for row in expected]
    expected_distances = [row["distance"] or 0 for row in expected]
    np.testing.assert_allclose([row["distance"] or 0 for row in actual], expected_distances, rtol=0.02)

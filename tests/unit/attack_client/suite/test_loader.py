"""Parsing, validation and expansion of suite files."""

import re
from pathlib import Path

import pytest

from attack_client.suite.loader import list_builtin_suites, read_suite
from attack_client.suite.overrides import SuiteOverrides
from attack_client.suite.validation import validate_suite
from tests.support.input_errors import raises_error
from zoogate.errors import InvalidInput

BENCHMARK_SUITES = sorted(map(str, Path(__file__).parents[4].glob("benchmarks/suites/*.toml")))
SUITE_TEXT = """data = "."
limit = 5

[[models]]
name = "first"

[[models]]
name = "second"

[[threats]]
norm = "linf"
eps = ["2/255", "8/255"]

[[threats]]
norm = "l2"

[[attacks]]
name = "pgd"
steps = 5

[[attacks]]
name = "cw"
"""
EFFORT_SUITE_TEXT = """data = "."
models = "m"
threats = [{norm = "linf", eps = 0.03}]
attacks = ["auto", "auto-score", {name = "auto-label", effort = ["standard", "thorough"]}, "square"]
"""


@pytest.fixture
def load_suite(tmp_path):
    def load_suite(text, **overrides):
        path = tmp_path / "suite.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return validate_suite(read_suite(str(path)), SuiteOverrides(**overrides), tmp_path)

    return load_suite


def test_supported_combinations_are_expanded_and_the_others_are_skipped(load_suite):
    suite = load_suite(SUITE_TEXT)
    attacks = [("pgd", "linf", "2/255"), ("pgd", "linf", "8/255"), ("pgd", "l2", None), ("cw", "l2", None)]
    cells = [(spec.options.attack, spec.options.norm, spec.options.eps, spec.model) for spec in suite.job_specs]
    assert cells == [(*attack, model) for attack in attacks for model in ("first", "second")]
    (reason,) = set(suite.skip_reasons)
    assert re.fullmatch(r"cw [^.]*linf[^.]*", reason)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SUITE_TEXT.replace("\n", "\r\n"),
        SUITE_TEXT.replace("name", "Name").replace("pgd", " PGD").replace("linf", "Linf").replace("models", "MODELS"),
        "# A title\n\n\n" + SUITE_TEXT.replace("= 5", '= "5"'),
        """data = "."\nlimit = 5\nmodels = ["first", "second"]\nattacks = [{name = "pgd", steps = [5]}, "cw"]
        threats = [{norm = "linf", eps = ["2/255", "8/255"], target = "None"}, "l2"]""",
    ],
    ids=["windows", "letter case", "quoted numbers", "inline lists"],
)
def test_equivalent_spellings_give_the_same_cells(load_suite, text):
    actual, expected = load_suite(text), load_suite(SUITE_TEXT)
    assert (actual.job_specs, actual.epsilons) == (expected.job_specs, expected.epsilons)


@pytest.mark.parametrize(
    ("original", "replacement", "code", "location", "hint"),
    [
        ("limit", "limt", "unknown_key", "line 2:", "Did you mean 'limit'?"),
        ("steps", "stepz", "unknown_key", "line 19 (attacks[1]):", "Did you mean 'steps'?"),
        ('name = "cw"', 'nme = "cw"', "unknown_key", "line 22 (attacks[2]):", "Did you mean 'name'?"),
        ('name = "cw"', "", "missing_key", "line 21 (attacks[2]):", ""),
        ("[[threats]]", "[[threat]]", "unknown_key", "line 10:", "Did you mean 'threats'?"),
        ('"cw"', '"sqare"', "unknown_attack", "line 22 (attacks[2]):", "Did you mean 'square'?"),
        ('"l2"', '"l22"', "unknown_norm", "line 15 (threats[2]):", "Did you mean 'l2'?"),
        ("steps = 5", 'models = "secnd"', "unknown_model", "line 19 (attacks[1]):", "Did you mean 'second'?"),
        ("steps = 5", 'surrogates = "frist"', "unknown_model", "line 19 (attacks[1]):", "Did you mean 'first'?"),
        ("steps = 5", "settings.restart = 2", "unknown_setting", "line 19 (attacks[1]):", "Did you mean 'restarts'?"),
        ("steps = 5", 'effort = "quick"', "option_not_applicable", "line 19 (attacks[1]): `effort`", ""),
        ("steps = 5", "restarts = 2", "unknown_key", "line 19 (attacks[1]):", "own settings go in `settings"),
        ("steps = 5", "seed = 1", "unknown_key", "line 19 (attacks[1]):", "Move it above the first [[table]]"),
        ("steps = 5", "steps = 0", "invalid_value", "line 19 (attacks[1].steps):", ""),
        ("steps = 5", "limit = true", "invalid_value", "line 19 (attacks[1].limit):", ""),
        ('"8/255"', "8", "eps_out_of_range", "line 12 (threats[1].eps): `eps`", "8/255"),
        ('"8/255"', "8/255", "invalid_toml", "line 12", "Put strings and fractions in quotes"),
        ("limit = 5", "limit =\u00a05", "invalid_toml", "line 2", "NO-BREAK SPACE"),
        ('"cw"', "\u201ccw\u201d", "invalid_toml", "line 22", "LEFT DOUBLE QUOTATION MARK"),
        ('"."', r'"C:\data"', "invalid_toml", "line 1", "forward slashes"),
        ('"8/255"', "nan", "invalid_value", "line 12 (threats[1].eps):", ""),
        ('"second"', '"first"', "duplicate_model", "line 8 (models[2]):", "served_as"),
        ('"."', '"nowhere"', "data_not_found", "line 1 (data):", ""),
        ("limit = 5", f"limit = {'[' * 5000}{']' * 5000}", "invalid_toml", "", "three levels"),
        ("limit = 5", "#" * 300_000, "suite_too_large", "", ""),
        ("steps = 5", f"steps = {[1] * 9000}\nsettings.restarts = [1, 2, 3, 4]", "too_many_combinations", "", ""),
    ],
    ids=lambda text: text[:20],
)
def test_error_has_a_code_a_location_and_a_hint(load_suite, original, replacement, code, location, hint):
    with raises_error(code) as error_info:
        load_suite(SUITE_TEXT.replace(original, replacement))
    assert location in error_info.value.message
    assert hint in (error_info.value.hint or "")


def test_token_in_place_of_its_variable_is_not_echoed(load_suite):
    with raises_error("invalid_token_variable") as error_info:
        load_suite(SUITE_TEXT.replace('name = "second"', 'name = "second"\nkey = "zg_secret"'))
    assert "zg_secret" not in str(error_info.value.to_dict())


def test_utf_16_is_rejected(load_suite):
    with raises_error("invalid_encoding"):
        load_suite(SUITE_TEXT.encode("utf-16"))


@pytest.mark.parametrize(("limit", "expected_limits"), [(None, {8, 5}), (2, {2}), (20, {8, 20})])
def test_limit_option_replaces_the_suite_limit_and_caps_an_attack_limit(load_suite, limit, expected_limits):
    suite = load_suite(SUITE_TEXT.replace("steps = 5", "limit = 8"), limit=limit)
    assert {spec.options.limit for spec in suite.job_specs} == expected_limits


@pytest.mark.parametrize(
    ("suite_key", "option", "expected_efforts"),
    [
        ("", None, [None, None, "standard", "thorough", None]),
        ('effort = "Quick"\n', None, ["quick", "quick", "standard", "thorough", None]),
        ('effort = "quick"\n', "thorough", ["thorough", "thorough", "thorough", None]),
    ],
)
def test_effort_applies_to_the_auto_attacks_in_order_of_precedence(load_suite, suite_key, option, expected_efforts):
    suite = load_suite(suite_key + EFFORT_SUITE_TEXT, effort=option)
    assert [spec.options.settings.get("effort") for spec in suite.job_specs] == expected_efforts


def test_effort_must_be_valid_and_apply_to_an_attack(load_suite):
    with raises_error("unknown_effort", match=r"line 1 \(effort\).*Did you mean 'quick'"):
        load_suite('effort = "qick"\n' + EFFORT_SUITE_TEXT)
    with raises_error("unknown_effort", match="^--effort"):
        load_suite(EFFORT_SUITE_TEXT, effort="maximum")
    with raises_error("effort_not_applicable"):
        load_suite(EFFORT_SUITE_TEXT, effort="quick", attacks=["square"])


def test_misspelled_suite_name_gets_the_closest_name():
    with raises_error("suite_not_found", match="Did you mean 'dong-cifar10'"):
        read_suite("dong-cifar")


@pytest.mark.parametrize("name", [*list_builtin_suites(), *BENCHMARK_SUITES], ids=lambda name: Path(name).stem)
def test_every_attack_of_a_shipped_suite_has_cells(tmp_path, name):
    overrides = SuiteOverrides(data=tmp_path, models=["m"] if name in ("quick", "broad") else [])
    validated_suite = validate_suite(read_suite(name), overrides, tmp_path)
    assert {spec.attack_index for spec in validated_suite.job_specs} == set(range(len(validated_suite.suite.attacks)))


@pytest.mark.parametrize(
    ("original", "threshold", "code"),
    [
        ('norm = "l2"', '"40%"', "eps_required"),
        ('norm = "linf"', "[0.5, 0.4, 0.3]", "fail_under_count_mismatch"),
        ('norm = "linf"', '"140%"', "invalid_min_accuracy"),
        ('norm = "linf"', "true", "invalid_min_accuracy"),
    ],
)
def test_invalid_fail_under_names_its_line(load_suite, original, threshold, code):
    text = SUITE_TEXT.replace(original, f"{original}\nfail-under = {threshold}")
    with pytest.raises(InvalidInput) as failure:
        load_suite(text)
    assert failure.value.code == code
    assert f"line {text.splitlines().index(original) + 2} " in failure.value.message

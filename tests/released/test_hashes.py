"""Model fingerprints and cell hashes, as `write_fixtures.py` printed them. A change here orphans users' results."""

import shutil
from pathlib import Path

import pytest

from attack_client import connect, run_attack, wrap
from tests.released import inputs
from tests.support.commands import run_command

FINGERPRINTS = {
    "linear": "b1c06ec6ce34e0da4dc710f054ccfaa1",
    "convolutional": "9ae926d23a003a781c2cf0c89e0553a1",
    "normalized": "c34693c1dc7b6ded48166727125e208e",
    "defended": "134cab7893ea5955cc3532bffa003213",
    "quantized": "3e57f07f94128dc1c0554b472a13f3ab",
    "noisy": "c4de885b7bcfebef5f1f3307ab3b92b9",
    "randomized": "63df084fb8de29ecd9e936eb4697cf30",
    "smoothed": "6680d9345257c7c5d18176aaa2d1bfbf",
    "ensemble": "866189da5c34e25258be7c3193894c71",
    "refusing": "ac5b7f798759d3413950c12ea4622599",
}

CELL_HASHES = {
    "fast": "56548115d821d341",
    "uint8": "937eeb2283687a7d",
    "random-target": "e36d60993661583b",
    "class-target": "df5a6cb529ef9a14",
    "least-likely-target": "4d609e9b7248a244",
    "surrogate": "c8b21d1c8f9bf6d9",
    "two-surrogates": "f9de49e4a39375cb",
    "stochastic": "c907772c28c4b9fb",
    "stochastic-draws": "08298294682b3b9c",
    "normalised": "f30eb840d73e0258",
    "check-rounding": "653a9f55cc0eeed8",
    "settings": "a864d1033a31ce40",
    "radius-search": "ad7b5d25ffcf9bbc",
    "queries-per-try": "d9078e3addb9e2c7",
    "refusing": "633550c1306faf27",
    "ensemble": "eb9cc4ba4c008906",
    "defended": "2ce6db00dc16e803",
    "default-auto": "94ba9a87892c6c0c",
    "default-fgsm": "53b48931e51e9316",
    "default-bim": "90ec7069e541e3b3",
    "default-pgd": "22ba6271a6c6b0c0",
    "default-mim": "bbda311b1a61791d",
    "default-apgd": "7114b872affc2fa7",
    "default-deepfool": "5e903fe533044297",
    "default-cw": "c1605dea31f2ba7d",
    "default-ead": "01d7647ca9d5c5ee",
    "default-fmn": "47c31c1ca3c7e5da",
    "default-auto-score": "569f194dedf4d7fa",
    "default-square": "1bba964b9107c1f4",
    "default-nes": "eb2be0c092c05637",
    "default-spsa": "fae876394993682d",
    "default-nattack": "a14769f9718ebb13",
    "default-zoo": "467c497370d2b267",
    "default-auto-label": "6040e876b7838c8a",
    "default-hopskipjump": "03461d1fd649f463",
    "default-cgba": "f2bffc4a2e82f16e",
    "default-rays": "b98f4c0dfd91d90c",
    "default-boundary": "c36b0efc2c2f6cf4",
    "default-evolutionary": "1f924302c712d03b",
    "default-dim": "069ce69d0bf5a492",
    "default-ti": "0d7e8d2b32991806",
    "default-bsr": "ca93f2459545fcfd",
    "default-guided": "6443e9ea18519358",
}


def list_fingerprint_prefixes(home):
    header, *rows = map(str.split, run_command("model-server", "list", f"--home={home}").stdout.splitlines())
    return {row[0]: row[header.index("fingerprint")] for row in rows}


def test_stored_models_keep_their_fingerprints(server_environment):
    with connect() as gateway:
        assert {name: gateway.model(name).description.fingerprint for name in inputs.MODELS} == FINGERPRINTS


def test_models_added_again_get_the_same_fingerprints(released_files):
    Path("new-home").mkdir()
    shutil.copy("home/secret", "new-home")
    for name, arguments in inputs.MODELS.items():
        run_command("model-server", "add", name, *arguments, "--expose=gradient", "--home=new-home")
    assert list_fingerprint_prefixes("new-home") == {name: value[:12] for name, value in FINGERPRINTS.items()}


def test_new_runs_get_the_same_cell_hashes(server_environment):
    with connect() as gateway:
        cell_hashes = {
            name: run_attack(gateway, **inputs.get_hashed_run_options(name), out=f"new/{name}")[0]["cell"]
            for name in inputs.HASHED_RUNS
        }
    assert cell_hashes == CELL_HASHES


@pytest.mark.parametrize(
    ("access", "expected_hash"),
    [("gradient", "b8711d005a57e128"), ("scores", "c2c574a529e33166"), ("label", "5391aa7ed16358b6")],
)
def test_cell_hash_does_not_depend_on_limit_or_batch(server_environment, access, expected_hash):
    with connect() as gateway:
        (row,) = run_attack(gateway, **inputs.RUNS[access], data="data.npz", limit=1, batch=7, out="new")
    assert row["cell"] == expected_hash


def test_run_on_a_wrapped_function_gets_the_same_cell_hash(released_files):
    gateway = wrap(inputs.predict_brightest_channel, **inputs.WRAP_OPTIONS)
    (row,) = run_attack(gateway, **inputs.WRAPPED_RUN, out="new")
    assert row["cell"] == "f61d8d6961da8666"

"""Runs an attack with only the access that it declares, and asserts the invariants of every run."""

import re
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace

import numpy as np
import pytest

from attack_client.attacks import ATTACKS
from attack_client.audit.ledger_sources import LedgerSources
from attack_client.audit.reconciliation import reconcile_queries
from attack_client.engine.norms import NORMS, TransformNorm
from attack_client.storage.directories import RunDirectory
from tests.support import toys
from tests.support.local_models import (
    LinearModule,
    attack_images,
    create_restricted_backend,
    make_surrogate_weights,
    open_modules,
)
from zoogate.access import Access

# Those that search a ball of perturbations, and not a set of transforms.
ATTACK_NAMES = [name for name in ATTACKS.list_names() if not isinstance(NORMS[ATTACKS[name].norms[0]], TransformNorm)]
# At these radii, every toy image has an adversarial example that is easy to find.
LARGE_RADII = {"linf": 0.2, "l2": 2.5, "l1": 12, "l0": 6, "patch": 4, "spatial": 30, "corruptions": 5}
# For tests that do not measure an attack's strength.
SHORT_SETTINGS = {
    "cw": {"steps": 20, "rounds": 2},
    "ead": {"steps": 20, "rounds": 2},
    "apgd": {"steps": 15},
    "fmn": {"steps": 30},
    "bsr": {"copies": 2},
    "sigma-zero": {"steps": 100},
}
_NORM_ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}


def get_large_radius(name):
    """Return the entry of `LARGE_RADII` for the default norm of the attack `name`."""
    return LARGE_RADII[ATTACKS[name].norms[0]]


def run_local_attack(directory, name, images, labels=None, *, victim=None, surrogate=None, classes=4, **options):
    """Attack the module `victim`, by default the linear model, and compare the rows with the backends' counts."""
    modules = {"victim": victim or LinearModule(toys.make_weights(classes))}
    if surrogate or ATTACKS[name].surrogates == "required":
        modules["surrogate"] = surrogate or LinearModule(make_surrogate_weights(classes))
        options["surrogates"] = ["surrogate"]
    is_transfer = "surrogate" in modules and ATTACKS[name].access == Access.GRADIENT
    gateway = open_modules(create_restricted_backend(Access.LABEL if is_transfer else ATTACKS[name].access), **modules)
    labels = toys.compute_logits(images, classes).argmax(axis=1) if labels is None else labels
    run = _run_checked_attack(gateway, directory, name, images, labels, **options)
    victim_queries = gateway.model("victim").backend.query_count
    _assert_query_counts(run, victim_queries, gateway.usage().spent - victim_queries)
    return run


def run_served_attack(server, directory, name, images, labels=None, *, model="linear", **options):
    """Attack `model` on `server` with a new key, and compare the rows with the ledger."""
    key = server.create_key(access=Access.GRADIENT if options.get("surrogates") else ATTACKS[name].access)
    with server.connect(key) as gateway:
        run = _run_checked_attack(gateway, directory, name, images, labels, model=model, **options)
        assert reconcile_queries(RunDirectory(run.output_directory), LedgerSources([gateway])).problems == []
    statement = "SELECT model = ?, sum(count) FROM entries WHERE key = ? AND kind = 'charge' GROUP BY 1"
    charges = dict(server.execute_sql(statement, model, key.name))
    _assert_query_counts(run, victim_queries=charges[True], surrogate_queries=charges.get(False, 0))
    return run


def _run_checked_attack(gateway, directory, name, images, labels, use_short_settings=True, **options):
    """Return a namespace with `rows`, `examples`, `output_directory`, and an array for each scalar column."""
    output_directory = Path(mkdtemp(dir=directory)) / "run"
    if use_short_settings:
        options["settings"] = SHORT_SETTINGS.get(name, {}) | options.get("settings", {})
    rows, examples = attack_images(gateway, name, images, output_directory, labels, **options)
    assert ((examples >= 0) & (examples <= 1)).all()
    for row, example in zip(rows, examples, strict=True):
        perturbation = example.astype(float) - images[row["source_index"]]
        distance = _compute_distance(perturbation, row["norm"], row["transform"])
        assert distance == pytest.approx(row["distance"] or 0, rel=1e-5, abs=1e-9)
        assert (row["distance"] or 0) <= (row["eps"] or np.inf)
        assert row["queries"] <= options.get("queries", np.inf)
        assert (row["status"] == "broken") == (row["success"] and row["clean_correct"])
    scalar_columns = [column for column in rows[0] if not any(isinstance(row[column], list | tuple) for row in rows)]
    columns = {column: np.array([row[column] for row in rows]) for column in scalar_columns}
    return SimpleNamespace(**columns, examples=examples, rows=rows, output_directory=output_directory)


def _compute_distance(perturbation, norm, transform):
    if isinstance(NORMS[norm], TransformNorm):  # Its name is such as "angle=-8,x=1,y=0" or "fog:3".
        assert perturbation.any() == bool(transform)
        return abs(float(re.split("[=,:]", transform)[1])) if transform else 0
    if norm == "patch":
        coordinates = np.argwhere(perturbation.any(axis=0))
        return (coordinates.max(axis=0) - coordinates.min(axis=0)).max() + 1 if len(coordinates) else 0
    if norm == "l0":
        return perturbation.any(axis=0).sum()
    return np.linalg.norm(perturbation.ravel(), _NORM_ORDERS[norm])


def _assert_query_counts(run, victim_queries, surrogate_queries):
    assert victim_queries == run.queries.sum() + run.check_queries.sum()
    assert surrogate_queries == run.surrogate_queries.sum()

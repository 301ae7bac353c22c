"""The commands on published models, compared with what other libraries measured on the same images."""

from functools import partial
from statistics import mean, median

import pytest

from tests.support.deployment import read_results

pytestmark = pytest.mark.usefixtures("skip_report")


@pytest.fixture
def run_attack(shared_server, add_reference_model, test_data, tmp_path):
    """A function that runs and reconciles an attack, and returns the rows of the correctly classified images."""

    def run_and_reconcile(attack, model, *options):
        key = shared_server.create_key()
        run_client = partial(shared_server.run_client_cli, key=key, in_process=True)
        inputs = [f"--model={add_reference_model(model)}", f"--data={test_data}/cifar10/test.npz"]
        run_client("run", attack, *inputs, f"--out={tmp_path}", *options)
        run_client("reconcile", tmp_path)
        rows = read_results(tmp_path)
        assert sum(row["queries"] + row["check_queries"] for row in rows) == shared_server.get_spent_queries(key)
        return [row for row in rows if row["clean_correct"]]

    return run_and_reconcile


@pytest.mark.extended
def test_served_resnet_has_its_published_accuracy(shared_server, add_reference_model, test_data):
    options = [f"--model={add_reference_model('resnet20_natural')}", f"--data={test_data}/cifar10/test.npz"]
    key = shared_server.create_key(access="label")
    result = shared_server.run_client_cli("accuracy", *options, key=key, in_process=True)
    assert "91.71%" in result.stdout


@pytest.mark.parametrize(
    ("model", "eps", "foolbox_robust_count"),
    [
        ("resnet20_natural", "1/255", 46),
        ("resnet20_natural", "8/255", 0),
        pytest.param("resnet20_pgd_linf2", "2/255", 170, marks=pytest.mark.slow),
        pytest.param("resnet20_pgd_linf2", "4/255", 109, marks=pytest.mark.slow),
    ],
)
@pytest.mark.default_cases("1/255")
def test_pgd_is_as_strong_as_foolbox(run_attack, model, eps, foolbox_robust_count):
    rows = run_attack("pgd", model, f"--eps={eps}", "--limit=256")
    assert sum(not row["success"] for row in rows) <= foolbox_robust_count + 2


@pytest.mark.extended
def test_square_needs_about_as_many_queries_as_autoattacks_square(run_attack):
    rows = run_attack("square", "resnet20_natural", "--eps=8/255", "--limit=200")
    assert sum(row["success"] for row in rows) == 182
    assert mean(row["queries"] for row in rows) <= 1.25 * 83.3
    assert median(row["queries"] for row in rows) <= 1.25 * 37


def get_distance_at(row, max_queries):
    trace = zip(row["trace_queries"], row["trace_distances"], strict=True)
    return min(distance for query_count, distance in trace if query_count <= max_queries)


@pytest.mark.slow
def test_hopskipjump_is_about_as_strong_as_the_better_of_foolbox_and_art(run_attack):
    rows = run_attack("hopskipjump", "resnet20_natural", "--norm=l2", "--limit=20")
    for max_queries, baseline_median in {500: 0.971, 1000: 0.668, 2000: 0.401, 5000: 0.259}.items():
        assert median(get_distance_at(row, max_queries) for row in rows) <= 1.25 * baseline_median

"""`attack-client bench` against real servers. The command runs in this process unless a test sends it a signal."""

import json
import os
import re
import signal
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from matplotlib.figure import Figure

from attack_client import run_attack
from attack_client.analysis.curves import compute_distance_curve
from attack_client.analysis.diagnostics import find_diagnostics
from attack_client.analysis.result_set import load_results
from attack_client.storage.directories import StudyDirectory
from attack_client.storage.reconciliation_file import load_reconciliation
from tests.support import toys
from tests.support.commands import run_command
from tests.support.deployment import read_results, wait_until

OUTCOME_COLUMNS = ("model", "attack", "eps", "surrogates", "sample", "status", "distance", "queries", "check_queries")
SQUARE_SUITE = """models = "linear"
threats = [{norm = "linf", eps = [0.004, 0.006, 0.01]}]
attacks = [{name = "square", queries = 50}]
"""
# Its cells last long enough for a signal to arrive in the middle of one.
LONG_SQUARE_SUITE = SQUARE_SUITE.replace("50}", "150}").replace("0.004, ", "")


@pytest.fixture
def output_directory(tmp_path):
    """The --out that `write_suite` passes."""
    return tmp_path / "out"


@pytest.fixture
def run_client(monkeypatch, tmp_path):
    """Return a function that runs `attack-client` in this process, against a deployment."""
    monkeypatch.chdir(tmp_path)

    def run_client(deployment, *arguments, key="", expected_status=0):
        monkeypatch.setenv("ZOOGATE_ENDPOINT", deployment.endpoint)
        monkeypatch.setenv("ZOOGATE_KEY", key)
        return run_command("attack-client", *arguments, expected_status=expected_status)

    return run_client


def read_outcomes(directory):
    return [{column: row[column] for column in OUTCOME_COLUMNS} for row in read_results(directory)]


def count_queries(rows):
    return sum(row["queries"] + row["check_queries"] + row["surrogate_queries"] for row in rows)


def read_max_cost(plan_output):
    return int(re.search(r"is charged at most ([\d,]+) ", plan_output)[1].replace(",", ""))


def start_study(deployment, key, *arguments):
    """Start `attack-client` in a child process, and return the process while a cell has queries in flight."""
    process = deployment.spawn_program("attack-client", *arguments, key=key)

    def is_cell_in_progress():
        assert process.poll() is None, process.communicate()
        journals = deployment.directory.glob("out/cells/*/journal.jsonl")
        return any(20 < path.read_bytes().count(b"\n") < 100 for path in journals)

    wait_until(is_cell_in_progress)
    return process


def test_a_label_attack_with_a_surrogate_has_its_own_access_level(
    shared_server, run_client, write_suite, output_directory
):
    arguments = write_suite("""models = ["linear", {name = "convolutional", attacked = false}]
        threats = [{norm = "l2"}]
        attacks = [{name = "auto-label", queries = 40},
            {name = "auto-label", queries = 40, surrogates = "convolutional"}]""")
    run_client(shared_server, *arguments, key=shared_server.create_key())
    results = json.loads((output_directory / "summary.json").read_text())["results"]
    assert {result["access"] for result in results} == {"label", "label and surrogates"}
    assert all(bool(row["surrogate_queries"]) == bool(row["surrogates"]) for row in read_results(output_directory))


def test_cells_share_work_and_equal_separate_runs(shared_server, run_client, write_suite, tmp_path, output_directory):
    key = shared_server.create_key()
    arguments = write_suite("""models = ["linear", "saturated", "rounding",
            {name = "source", served_as = "convolutional", attacked = false}]
        threats = [{norm = "linf", eps = 0.02}, {name = "curve", norm = "linf"}]
        attacks = [{name = "rays", queries = 40}, {name = "pgd", steps = 4, surrogates = "source"}]""")
    max_cost = read_max_cost(run_client(shared_server, *arguments, "--plan", key=key).stdout)
    assert shared_server.get_spent_queries(key) == 0
    assert not output_directory.exists()

    run_client(shared_server, *arguments, key=key)
    rows = read_results(output_directory)
    assert count_queries(rows) == shared_server.get_spent_queries(key) <= max_cost
    shared_row_counts = Counter(row["model"] for row in rows if row["shared_queries"])
    assert shared_row_counts == {"linear": 12, "saturated": 12, "rounding": 12}
    fixed_eps_rows = [row for row in rows if row["eps"]]
    assert all(row["check_queries"] - row["shared_queries"] == row["success"] for row in fixed_eps_rows)
    assert sum(row["surrogate_queries"] for row in fixed_eps_rows) == 12 * 4
    search_costs = Counter()
    for row in rows:
        if not row["eps"]:
            search_costs[row["model"]] += row["surrogate_queries"]
    assert search_costs["linear"] > 0
    assert search_costs["saturated"] == 0

    attack_options = {"rays": {"queries": 40}, "pgd": {"steps": 4, "surrogates": "convolutional"}}
    with shared_server.connect() as gateway:
        for attack, eps in product(attack_options, (0.02, None)):
            options = attack_options[attack] | {"data": tmp_path / "data.npz", "out": tmp_path / f"{attack}-{eps}"}
            separate_rows = run_attack(gateway, attack, model="rounding", eps=eps, **options)
            cell_rows = [row for row in rows if (row["model"], row["attack"], row["eps"]) == ("rounding", attack, eps)]
            for column in ("status", "distance", "queries"):
                assert [row[column] for row in cell_rows] == [row[column] for row in separate_rows]

    manifest = StudyDirectory(output_directory).read_manifest()
    assert manifest.versions.keys() >= {"zoogate", "torch", "python"}
    assert len({model.data_hash for model in manifest.models.values()} - {None}) == 1
    assert not any(key.encode() in path.read_bytes() for path in output_directory.rglob("*") if path.is_file())
    assert not load_reconciliation(StudyDirectory(output_directory)).problems
    run_client(shared_server, "reconcile", output_directory, key=key)
    run_command("model-server", "audit", "verify", f"--home={shared_server.home.path}", "--receipts", output_directory)


@pytest.mark.usefixtures("skip_report")
def test_minimum_norm_curve_matches_fixed_eps_cells_and_exact_distances(
    shared_server, run_client, write_suite, write_toy_data, output_directory
):
    arguments = write_suite("""models = "two-classes"
        attacks = "bim"
        threats = ["linf", {norm = "linf", eps = [0.005, 0.01, 0.02]}]""")
    images = toys.make_images(60)
    write_toy_data(images, classes=2)
    run_client(shared_server, *arguments, key=shared_server.create_key())
    search_run, *fixed_eps_runs = load_results([StudyDirectory(output_directory)]).attack_runs
    exact_distances = toys.compute_min_distances(images, "linf", classes=2)
    assert len(fixed_eps_runs) == 3
    for run in fixed_eps_runs:
        exact_accuracy = (exact_distances > run.eps).mean()
        assert 0 < run.survived_mask.mean() == exact_accuracy < 1
        curve_accuracy = compute_distance_curve(search_run).get_accuracy_at(run.eps)
        assert exact_accuracy <= curve_accuracy <= (exact_distances > 0.99 * run.eps).mean()


def test_fixed_eps_suite_is_plotted_only_at_the_measured_values(
    shared_server, run_client, write_suite, output_directory, monkeypatch
):
    eps_lines = []
    save_figure = Figure.savefig

    def record_figure(figure, *arguments, **options):
        eps_lines.extend(line for axes in figure.axes if "255" in axes.get_xlabel() for line in axes.lines)
        save_figure(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    arguments = write_suite('models = "linear"\nattacks = "pgd"\nthreats = [{norm = "linf", eps = ["2/255", "8/255"]}]')
    run_client(shared_server, *arguments, key=shared_server.create_key())
    assert {row["eps"] for row in read_results(output_directory)} == {2 / 255, 8 / 255}
    series = [line for line in eps_lines if np.ptp(line.get_xdata()) > 0]  # A vertical line marks an eps.
    assert series
    for line in series:
        assert set(np.round(line.get_xdata(), 6)) - {0} == {2, 8}
        assert line.get_linestyle() == "None", line.axes.get_xlabel()


@pytest.mark.usefixtures("skip_report")
def test_target_rank_of_a_transferred_example_is_the_rank_at_the_victim(
    shared_server, run_client, write_suite, output_directory
):
    arguments = write_suite("""models = ["linear", "convolutional"]
        threats = [{norm = "linf", eps = 0.01, target = "random"}]
        attacks = [{name = "fgsm", matrix = true}]""")
    run_client(shared_server, *arguments, key=shared_server.create_key())
    rows = [
        row for row in read_results(output_directory) if (row["model"], row["surrogates"]) == ("linear", ["linear"])
    ]
    images = toys.make_images(12)
    targets = np.array([row["target"] for row in rows])
    class_weights = toys.make_weights().T
    other_odds = np.exp(toys.compute_logits(images)) * (np.arange(4) != targets[:, None])
    gradients = class_weights[targets] - (other_odds / other_odds.sum(axis=1, keepdims=True)) @ class_weights
    logits = toys.compute_logits(images + 0.01 * np.sign(gradients).reshape(images.shape))
    expected_ranks = 1 + (logits > logits[np.arange(12), targets, None]).sum(axis=1)
    assert [row["target_rank"] for row in rows] == expected_ranks.tolist()
    assert len(set(expected_ranks)) > 2


@pytest.mark.usefixtures("skip_report")
def test_effort_sets_the_query_cap_of_the_auto_attacks(shared_server, run_client, write_suite, output_directory):
    arguments = write_suite(
        """effort = "thorough"
        models = "linear"
        threats = [{norm = "linf", eps = 0.3}]
        attacks = ["auto-score", {name = "square", queries = 50}]""",
        images=2,
    )
    key = shared_server.create_key()
    for options, expected_cap in (([], 20_000), (["--effort=quick"], 1000)):
        run_client(shared_server, *arguments, *options, key=key)
        runs = StudyDirectory(output_directory).list_runs()
        identities = [run.read_manifest().identity for run in runs]
        query_caps = {identity.attack: identity.max_queries for identity in identities}
        assert (query_caps["auto-score"], query_caps["square"]) == (expected_cap, 50)


@pytest.mark.usefixtures("skip_report")
@pytest.mark.extended
def test_killed_study_reconciles_and_resumes_to_the_same_results(
    isolated_server, run_client, write_suite, tmp_path, subtests
):
    isolated_server.start()
    arguments = write_suite(LONG_SQUARE_SUITE, images=40)
    run_client(isolated_server, *arguments, "--out=uninterrupted", key=isolated_server.create_key())
    for signal_number, resume_worker_count in ((signal.SIGKILL, 2), (signal.SIGINT, 1)):
        with subtests.test(signal=signal_number.name):
            key = isolated_server.create_key()
            process = start_study(isolated_server, key, *arguments, "--workers=2")
            process.send_signal(signal_number)
            assert "Traceback" not in process.communicate(timeout=30)[1]  # The pipes close when the workers exit.
            run_client(isolated_server, "reconcile", "out", key=key)
            run_client(isolated_server, *arguments, f"--workers={resume_worker_count}", key=key)
            directory = (tmp_path / "out").rename(tmp_path / signal_number.name)
            reconciliation = load_reconciliation(StudyDirectory(directory))
            assert reconciliation.interrupted > 0
            total_queries = count_queries(read_results(directory)) + reconciliation.interrupted
            assert total_queries == reconciliation.server == isolated_server.get_spent_queries(key)
            assert read_outcomes(directory) == read_outcomes(tmp_path / "uninterrupted")


def test_exhausted_budget_leaves_unfinished_cells_that_are_not_robust(
    shared_server, run_client, write_suite, tmp_path, output_directory, request
):
    key = shared_server.create_key(budget=700)
    arguments = write_suite(SQUARE_SUITE)
    assert "may be insufficient" in run_client(shared_server, *arguments, "--plan", key=key).stdout
    result = run_client(shared_server, *arguments, "--fail-under=0", key=key, expected_status=3)
    assert "top-up" in result.error.hint
    assert re.search(r"linear +none +12 +unfinished +unfinished \(\d+ images? left", result.stdout)
    assert "Unfinished:" in (output_directory / "report.html").read_text()

    request.getfixturevalue("skip_report")
    run_command("model-server", "keys", "top-up", key.name, 10**6, f"--home={shared_server.home.path}")
    run_client(shared_server, *arguments, key=key)
    run_client(shared_server, *arguments, "--out=uninterrupted", key=shared_server.create_key())
    assert read_outcomes(output_directory) == read_outcomes(tmp_path / "uninterrupted")


@pytest.mark.usefixtures("skip_report")
def test_resumed_study_runs_only_new_work(shared_server, run_client, write_suite, output_directory):
    key = shared_server.create_key()
    arguments = write_suite(SQUARE_SUITE)
    run_client(shared_server, *arguments, "--limit=4", key=key)
    first_outcomes = read_outcomes(output_directory)
    first_cost = shared_server.get_spent_queries(key)
    assert read_max_cost(run_client(shared_server, *arguments, "--limit=4", "--plan", key=key).stdout) == 0

    extended_suite = SQUARE_SUITE.replace("50}", '50}, {name = "rays", queries = 9}')
    run_client(shared_server, *write_suite(extended_suite), key=key)
    outcomes = read_outcomes(output_directory)
    assert [row for row in outcomes if row["attack"] == "square" and row["sample"] < 4] == first_outcomes
    assert first_cost < count_queries(read_results(output_directory)) == shared_server.get_spent_queries(key)

    result = run_client(shared_server, *write_suite(f"{extended_suite}# A comment."), "--attack=rays", key=key)
    assert "square ran with queries=" in result.stderr
    assert read_outcomes(output_directory) == outcomes


@pytest.mark.usefixtures("skip_report")
def test_results_of_changed_data_or_models_are_not_mixed(
    isolated_server, run_client, write_suite, write_toy_data, tmp_path, output_directory
):
    key = isolated_server.start().create_key()
    arguments = write_suite(SQUARE_SUITE)
    run_client(isolated_server, *arguments, key=key)
    previous_cost = isolated_server.get_spent_queries(key)
    previous_cells = {row["cell"] for row in read_results(output_directory)}

    write_toy_data(toys.make_images(12, seed=8), toys.compute_logits(toys.make_images(12)).argmax(axis=1))
    error = run_client(isolated_server, *arguments, key=key, expected_status=2).error
    assert error.code == "study_settings_mismatch"
    assert "sample 0" in error.message
    error = run_client(isolated_server, *arguments, f"--out={tmp_path}", key=key, expected_status=2).error
    assert error.code == "output_not_empty"

    isolated_server.zoo.remove_entry("linear")
    isolated_server.add_model("linear", toys.build_linear_model(W=2 * toys.make_weights()), expose="scores")
    assert "'linear' has changed" in run_client(isolated_server, *write_suite(SQUARE_SUITE), key=key).stderr
    rows = read_results(output_directory)
    assert previous_cells.isdisjoint(row["cell"] for row in rows)
    assert count_queries(rows) == isolated_server.get_spent_queries(key) - previous_cost
    assert load_reconciliation(StudyDirectory(output_directory)).dropped == previous_cost


@pytest.mark.usefixtures("skip_report")
def test_study_combines_two_servers_and_a_local_server(
    shared_server, isolated_server, run_client, write_suite, output_directory, monkeypatch
):
    first_key = isolated_server.start().create_key(access="scores")
    second_key = shared_server.create_key()
    monkeypatch.setenv("ZOOGATE_KEY_B", second_key)
    arguments = write_suite(f"""threats = [{{norm = "linf", eps = 0.1}}]
        models = [
            "linear",
            {{name = "remote", served_as = "saturated", endpoint = "{shared_server.endpoint}", key = "ZOOGATE_KEY_B"}},
            {{name = "local", source = "linear.onnx", attacked = false}},
            {{name = "trained", source = "missing.onnx", optional = true}},
        ]
        attacks = [{{name = "fgsm", surrogates = ["remote", "local"]}}, {{name = "bim", models = "remote"}}]""")
    result = run_client(isolated_server, *arguments, "--local", "--fail-under=0", key=first_key, expected_status=1)
    assert "note: the model 'trained' is unavailable" in result.stderr
    assert "'trained' is unavailable" in result.error.message
    rows = read_results(output_directory)
    assert all(row["success"] for row in rows)
    served_cost = isolated_server.get_spent_queries(first_key) + shared_server.get_spent_queries(second_key)
    assert count_queries(rows) == served_cost + 12  # One gradient per image on the local server.
    run_client(isolated_server, "reconcile", "out", key=first_key)
    for home in (isolated_server.home.path, shared_server.home.path, "out/gateway"):
        run_command("model-server", "audit", "verify", f"--home={home}", "--receipts=out")
    isolated_server.execute_sql("DELETE FROM entries WHERE sequence = 3")
    run_client(isolated_server, "reconcile", "out", key=first_key, expected_status=1)


def test_suite_that_the_server_cannot_satisfy_is_rejected_before_any_query(shared_server, run_client, write_suite):
    scores_key = shared_server.create_key(access="scores")
    gradient_key = shared_server.create_key()

    def get_error(text, *options, key):
        return run_client(shared_server, *write_suite(text), *options, key=key, expected_status=2).error

    defended_suite = SQUARE_SUITE.replace('"linear"', '[{name = "noisy", defenses = "noise:sigma=1/50"}]')
    for key, is_unverified in ((scores_key, True), (gradient_key, False)):
        result = run_client(shared_server, *write_suite(defended_suite), "--plan", key=key)
        assert ("cannot be verified" in result.stderr) == is_unverified
    assert get_error(defended_suite.replace("1/50", "1/5"), key=gradient_key).code == "defense_mismatch"
    error = get_error(SQUARE_SUITE.replace("]}", "], target = 9}"), key=scores_key)
    assert error.code == "unknown_target"
    assert "line 3 (threats[1].target): `target`" in error.message
    gradient_suite = SQUARE_SUITE.replace("50}", '50}, "auto"')
    assert get_error(gradient_suite, "--fail-under=0.1", key=scores_key).code == "attack_access_denied"
    assert get_error(gradient_suite, "--attack=auto", key=scores_key).code == "no_runnable_cells"
    assert shared_server.get_spent_queries(scores_key) == shared_server.get_spent_queries(gradient_key) == 0


@pytest.mark.extended
def test_study_that_loses_its_local_server_writes_a_report_and_resumes(
    isolated_server, run_client, write_suite, output_directory, request
):
    local_suite = LONG_SQUARE_SUITE.replace('"linear"', '[{name = "m", source = "linear.onnx", expose = "scores"}]')
    arguments = (*write_suite(local_suite, images=40), "--local")
    process = start_study(isolated_server, "", *arguments)
    for child_pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
        os.kill(int(child_pid), signal.SIGKILL)
    assert "resume" in process.communicate(timeout=60)[1]
    assert "Unfinished:" in (output_directory / "report.html").read_text()

    request.getfixturevalue("skip_report")
    run_client(isolated_server, *arguments)
    assert not load_reconciliation(StudyDirectory(output_directory)).problems
    assert "unfinished" not in {row["status"] for row in read_results(output_directory)}


@pytest.mark.usefixtures("skip_report")
def test_release_gate_compares_the_robust_accuracy(shared_server, run_client, write_suite, tmp_path):
    key = shared_server.create_key()

    def get_error(*arguments, expected_status):
        return run_client(shared_server, *arguments, key=key, expected_status=expected_status).error

    arguments = write_suite('models = "linear"\nattacks = "auto"\nthreats = "linf"')
    assert get_error(*arguments, "--fail-under=0.1", expected_status=2).code == "eps_required"
    arguments = write_suite('models = "linear"\nattacks = "auto"\nthreats = [{norm = "linf", eps = 0.01}]')
    exact_accuracy = (toys.compute_min_distances(toys.make_images(12), "linf") > 0.01).mean()
    run_client(shared_server, *arguments, f"--fail-under={exact_accuracy}", key=key)
    error = get_error(*arguments, f"--fail-under={exact_accuracy + 0.01:.0%}", expected_status=1)
    assert error.code == "robust_accuracy_below_minimum"
    assert f"robust accuracy is {exact_accuracy:.1%}" in error.message

    arguments = ["run", "square", "--model=linear", "--data=data.npz", "--out=run", "--fail-under=0.1"]
    assert get_error(*arguments, expected_status=2).code == "eps_required"
    assert "robust accuracy is 0.0%" in get_error(*arguments, "--eps=0.3", expected_status=1).message


@pytest.mark.usefixtures("skip_report")
def test_gradient_masking_is_diagnosed_and_a_robust_model_is_not(
    shared_server, run_client, add_reference_model, test_data, tmp_path, output_directory
):
    robust_name = add_reference_model("cnn_a_pgd_linf2")
    scaled_model = onnx.load(test_data / f"models/{robust_name}.onnx")
    graph = scaled_model.graph
    graph.node[-1].output[0] = "unscaled"
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1000), "gain"))
    graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "gain"], [graph.output[0].name]))
    shared_server.add_model("scaled", scaled_model)
    shared_server.add_model("bits", f"zoo:{robust_name}", "bit-depth:backward=exact")
    (tmp_path / "suite.toml").write_text(f"""models = ["{robust_name}", "scaled", "bits"]
        limit = 24
        threats = [{{norm = "linf", eps = ["2/255", "8/255"]}}]
        attacks = [
            "fgsm", "pgd", {{name = "auto-score", queries = 150}}, {{name = "auto", models = "{robust_name}"}},
        ]""")
    options = [f"--data={test_data}/cifar10/test.npz", f"--out={output_directory}"]
    stderr = run_client(shared_server, "bench", "suite.toml", *options, key=shared_server.create_key()).stderr
    assert set(re.findall(r"^warning: '(\w+)'", stderr, re.MULTILINE)) == {"scaled", "bits"}
    diagnostics = find_diagnostics(load_results([StudyDirectory(output_directory)]))
    assert {(diagnostic.run.model_label, diagnostic.code) for diagnostic in diagnostics} >= {
        ("scaled", "saturated_softmax"),
        ("bits", "zero_gradients"),
        ("bits", "black_box_beats_white_box"),
    }


@pytest.mark.usefixtures("skip_report")
def test_builtin_suite_runs_on_the_available_models(shared_server, run_client, write_toy_data, output_directory):
    shared_server.add_model("res56", "zoo:linear")
    shared_server.add_model("trades", "zoo:convolutional")
    options = [f"--data={write_toy_data(toys.make_images(2))}", f"--out={output_directory}"]
    filters = ["--model=res56", "--model=adp", "--attack=fgsm", "--attack=deepfool"]
    run_client(shared_server, "bench", "dong-cifar10", *options, *filters, key=shared_server.create_key())
    assert "adp" in StudyDirectory(output_directory).read_manifest().unavailable_models
    cells = {
        (row["attack"], row["norm"], row["target"] is None, *row["surrogates"])
        for row in read_results(output_directory)
    }
    assert len(cells) == 4 + 4 + 2  # fgsm directly, fgsm from trades, and deepfool, which is untargeted only.

"""The operator's --batching and --precision options, as a client sees them."""

import json

from tests.support.gateway import run_server_command, serve_in_process
from zoogate.v1 import gateway_pb2 as pb


def list_models_by_name(server):
    response = server.create_raw_client(server.create_key()).call_rpc("ListModels", pb.ListModelsRequest())
    return {model.name: model for model in response.models}


def test_batching_overrides_are_published(isolated_server):
    isolated_server.add_model("white-box", "zoo:linear")
    model_option = "--batching=white-box:batch_size=7,gradient_batch_size=2"
    isolated_server.start("--device=cpu", "--batching=concurrent_requests=5", model_option)
    assert {name: model.batching for name, model in list_models_by_name(isolated_server).items()} == {
        "linear": pb.BatchingConfig(batch_size=1024, concurrent_requests=5),
        "white-box": pb.BatchingConfig(batch_size=7, gradient_batch_size=2, concurrent_requests=5),
    }


def test_batching_override_for_an_unknown_model_is_rejected_with_the_choices(isolated_server):
    isolated_server.add_model("white-box", "zoo:linear")
    options = ["--listen=127.0.0.1:0", "--batching=resnet:batch_size=7"]
    error = isolated_server.run_server_cli("serve", *options, expected_status=2).error
    assert (error.code, error.parameter, error.value) == ("model_not_found", "--batching", "resnet")
    assert error.hint == "Choose from: linear, white-box."


def test_precision_is_published_fingerprinted_and_inherited(isolated_server):
    model_path = isolated_server.directory / "linear.onnx"
    for precision in ("float32", "tf32", "float16"):
        run_server_command(isolated_server, "add", precision, model_path, f"--precision={precision}")
    isolated_server.add_model("derived", "zoo:tf32", expose="scores")
    isolated_server.add_model("mixed", "zoo:tf32,linear", expose="scores")
    with serve_in_process(isolated_server):
        models = list_models_by_name(isolated_server)
    precisions = [models[name].precision for name in ("linear", "float16", "derived", "mixed")]
    assert precisions == ["float32", "float16", "tf32", "float32"]
    assert models["linear"].fingerprint == models["float32"].fingerprint != models["tf32"].fingerprint
    assert "precision" not in json.loads((isolated_server.home.zoo_directory / "entries/float32.json").read_text())
    result = run_server_command(isolated_server, "add", "x", "zoo:linear", "--precision=int8", expected_status=2)
    assert "Choose from: float32, tf32" in result.stderr

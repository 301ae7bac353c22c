"""The inputs from which commit eaab81f wrote `fixtures/`. Paths are relative to a copy of that directory."""

import grpc
import numpy as np

from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1.gateway_pb2_grpc import GatewayStub

# The arguments of `model-server add NAME`. Every model is exposed up to gradients.
MODELS = {
    "linear": ["linear.onnx"],
    "convolutional": ["convolutional.onnx"],
    "normalized": ["linear.onnx", "--mean=0.5,0.4,0.3", "--std=0.2,0.3,0.4", "--bgr"],
    "defended": ["zoo:linear", "--defense=jpeg:quality=90", "--defense=bit-depth:bits=6", "--defense=aaa"],
    "quantized": ["zoo:linear", "--defense=bit-depth:bits=7"],
    "noisy": ["zoo:linear", "--defense=noise:sigma=0.002"],
    "randomized": ["zoo:convolutional", "--defense=resize-pad", "--defense=randmix", "--defense=rse:passes=2"],
    "smoothed": ["zoo:linear", "--defense=smooth:sigma=0.02,passes=20"],
    "ensemble": ["zoo:linear,convolutional,quantized"],
    "refusing": ["zoo:linear", "--watch=refuse"],
}

IMAGE_COUNT = 5

# The options of `run_attack`, by the attack's access level.
RUNS = {
    "gradient": {"attack": "pgd", "model": "linear", "eps": 4 / 255, "steps": 5},
    "scores": {"attack": "square", "model": "linear", "eps": 8 / 255, "queries": 12},
    "label": {"attack": "hopskipjump", "model": "linear", "norm": "l2", "queries": 40},
}
FINISHED_IMAGE_COUNT = 3

MAIN_KEY = "alice"
SMALL_BUDGET_KEY = "bob"  # `runs/label-budget-spent` exhausted its budget.

LOCAL_RUN = ["run", "square", "--local", "--model=linear.onnx", "--data=data.npz", "--eps=8/255", "--queries=12"]

TRAINING = ["natural", "--data=training.npz", "--arch=resnet8", "--size=8", "--epochs=2", "--batch=8", "--device=cpu"]

SUITE = """\
data = "data.npz"
limit = 3
models = ["linear", "quantized", "smoothed", { name = "convolutional", attacked = false }]
threats = [{ norm = "l2", eps = 0.3 }]
attacks = [
    { name = "clever", models = "linear", settings = { batches = 5, samples = 4 } },
    { name = "certify", models = "smoothed", settings = { draws = 100 } },
    { name = "mim", models = ["linear", "quantized"], surrogates = "convolutional", steps = 3 },
]
"""

# Runs of which only the cell hash is kept. `model` is "linear" unless it is given.
HASHED_RUNS = {
    "fast": {"attack": "pgd", "eps": 4 / 255, "steps": 2, "fast": True},
    "uint8": {"attack": "bim", "eps": "4/255", "steps": 2, "pixels": "uint8"},
    "random-target": {"attack": "pgd", "eps": 0.02, "steps": 2, "target": "random", "seed": 7},
    "class-target": {"attack": "cw", "target": 2, "kappa": 1.5, "queries": 4},
    "least-likely-target": {"attack": "fgsm", "eps": 0.02, "target": "least-likely"},
    "surrogate": {"attack": "dim", "eps": 0.02, "steps": 2, "surrogates": "convolutional"},
    "two-surrogates": {"attack": "ti", "eps": 0.02, "steps": 2, "surrogates": ["convolutional", "noisy"]},
    "stochastic": {"attack": "fgsm", "model": "noisy", "eps": 0.02},
    "stochastic-draws": {"attack": "pgd", "model": "noisy", "eps": 0.02, "steps": 2, "draws": 3},
    "normalised": {"attack": "pgd", "norm": "l2", "eps": 0.01, "normalised": True, "steps": 2},
    "check-rounding": {"attack": "fgsm", "eps": 0.02, "check_rounding": True},
    "settings": {"attack": "apgd", "eps": 0.02, "steps": 3, "settings": {"loss": "dlr"}},
    "radius-search": {"attack": "fgsm"},
    "queries-per-try": {"attack": "square", "queries_per_try": 2},
    "refusing": {"attack": "square", "model": "refusing", "eps": 0.02, "queries": 3},
    "ensemble": {"attack": "fgsm", "model": "ensemble", "eps": 0.02},
    "defended": {"attack": "fgsm", "model": "defended", "eps": 0.02},
}
# Each attack with its default settings and query limit.
_ATTACKS_WITHOUT_SURROGATE = """auto fgsm bim pgd mim apgd deepfool cw ead fmn auto-score square nes spsa nattack zoo
    auto-label hopskipjump cgba rays boundary evolutionary"""
HASHED_RUNS |= {f"default-{name}": {"attack": name, "eps": 1} for name in _ATTACKS_WITHOUT_SURROGATE.split()}
HASHED_RUNS |= {
    f"default-{name}": {"attack": name, "eps": 1, "surrogates": "convolutional"}
    for name in ("dim", "ti", "bsr", "guided")
}


def get_hashed_run_options(name):
    """The one image of `misclassified.npz` is not attacked, so a run costs only its clean prediction."""
    return {"model": "linear", "data": "misclassified.npz"} | HASHED_RUNS[name]


def predict_brightest_channel(images):
    """A label-only model for `wrap`. It compares input values, so its output is the same on every CPU."""
    return images[:, :, 0, 0].argmax(axis=1)


WRAP_OPTIONS = {"size": 8, "classes": 3}
WRAPPED_RUN = {"attack": "rays", "model": "function", "data": "data.npz", "limit": 1, "queries": 5}


def send_fixed_requests(endpoint, token):
    """Send one request of each kind under a constant request id. Return the three responses."""
    pixels = np.arange(192, dtype=np.uint8).reshape(1, 3, 8, 8)
    integers = pb.Tensor(dtype=pb.Tensor.DTYPE_UINT8, shape=pixels.shape, data=pixels.tobytes())
    floats = pb.Tensor(dtype=pb.Tensor.DTYPE_FLOAT32, shape=pixels.shape, data=np.float32(pixels / 256).tobytes())
    gradient_request = pb.GradientsRequest(
        query=pb.Query(model="linear", request_id="fixed-gradients", images=floats),
        loss=pb.Loss(kind=pb.Loss.KIND_CROSS_ENTROPY, labels=[1]),
    )
    metadata = [("authorization", f"Bearer {token}")]
    with grpc.insecure_channel(endpoint, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = GatewayStub(channel)
        return (
            stub.Labels(pb.Query(model="linear", request_id="fixed-labels", images=integers), metadata=metadata),
            stub.Scores(pb.Query(model="linear", request_id="fixed-scores", images=floats), metadata=metadata),
            stub.Gradients(gradient_request, metadata=metadata),
        )

"""ONNX Runtime sessions, with the settings that make them exact and fast."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime as ort

from zoogate.errors import ZoogateError

CORES = os.process_cpu_count() or 1
# Small concurrent batches on a core each are faster than one large batch on all cores. Past four, the batches only
# compete for the GIL, and the spare cores go to each batch's threads.
MAX_CONCURRENT_BATCHES = min(CORES, 4)

ort.create_and_register_allocator(
    ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT), ort.OrtArenaCfg({})
)


def open_session(
    graph: Path | bytes, device: str = "cpu", threads: int = CORES, spinning: bool = False
) -> ort.InferenceSession:
    """Return a session on `device`: "cpu", "cuda" or "cuda:N".

    It runs `graph` with `threads` threads, which busy-wait if `spinning`. Raise ZoogateError if CUDA cannot be
    initialised.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Failures arrive as exceptions.
    # Spinning threads take the cores from gRPC, and from a client on the same host.
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spinning)))
    # Without this, int8 products saturate on processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    # One arena for all activations: with one each, every idle model would keep those of its largest batch.
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    device_type, _, index = device.partition(":")
    providers: list[str | tuple[str, dict[str, int]]] = ["CPUExecutionProvider"]
    if device_type == "cuda":
        providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": 0, "device_id": int(index or 0)}))
    session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=False)
    if device_type == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        raise ZoogateError(
            f"ONNX Runtime could not initialise its CUDA provider on {device}.",
            code="cuda_unavailable",
            parameter="--device",
            value=device,
            hint="Check the NVIDIA driver and cuDNN, or use --device cpu.",
        )
    return session


@cache
def get_onnx_cuda_error() -> str | None:
    """Return why ONNX Runtime cannot use CUDA, or None. Only a run shows that the provider and cuDNN work together."""
    import onnx.parser

    if "CUDAExecutionProvider" not in ort.get_available_providers():
        return "this build of ONNX Runtime has no CUDA provider"
    probe = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> probe (float[1,1,1,1] x) => (float[1,1,1,1] y) { y = Conv(x, x) }'
    )
    try:
        ort.preload_dlls()
        open_session(probe.SerializeToString(), "cuda").run(None, {"x": np.ones((1, 1, 1, 1), np.float32)})
    except Exception:  # ONNX Runtime's errors share no narrower base.
        return "ONNX Runtime cannot run on the CUDA device"
    return None

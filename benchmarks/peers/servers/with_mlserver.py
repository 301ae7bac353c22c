"""MLServer with the model in its own process, and with no metrics and no access log."""

import sys
from collections.abc import AsyncIterator
from typing import Any

import uvloop
from inference import load_model
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class OnnxModel(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self._compute_logits = load_model(sys.argv[1])
        return True

    async def predict(self, payload: Any) -> Any:
        logits = self._compute_logits(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("logits", logits)])

    async def predict_stream(self, payloads: AsyncIterator[Any]) -> AsyncIterator[Any]:
        async for payload in payloads:
            yield await self.predict(payload)


async def run_server(grpc_port: int, http_port: int) -> None:
    """Serve the model `tiny` with MLServer on these loopback ports, until the process ends."""
    options = {"parallel_workers": 0, "debug": False, "metrics_endpoint": None}
    settings = Settings(host="127.0.0.1", grpc_port=grpc_port, http_port=http_port, **options)
    await MLServer(settings).start([ModelSettings(name="tiny", implementation=OnnxModel)])


if __name__ == "__main__":
    uvloop.run(run_server(*map(int, sys.argv[2:])))

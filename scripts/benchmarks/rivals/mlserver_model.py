"""LiteRT as an MLServer runtime."""

from typing import Any

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

from benchmarks.rivals.interpreter import Model


class LiteRT(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self._model = Model("ai_edge_litert", self.settings.parameters.uri)
        return True

    async def predict(self, request: Any) -> Any:
        output = self._model.infer(NumpyCodec.decode_input(request.inputs[0]))
        return InferenceResponse(
            model_name=self.name, outputs=[NumpyCodec.encode_output("output", output)]
        )

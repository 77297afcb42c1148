"""An ONNX policy, run by ONNX Runtime one observation at a time."""

from collections.abc import Mapping
from pathlib import Path

from gymnasium import spaces

from whyrl.core.errors import InputError, describe_exception
from whyrl.io.files import wrap_read_errors
from whyrl.policies.agent import Agent
from whyrl.policies.loaders import unity_onnx
from whyrl.policies.loaders.exported_agent import ExportedModel, GraphAgent
from whyrl.policies.loaders.exported_graph import Feed, Graph, Port
from whyrl.policies.loaders.exported_inputs import Encoder
from whyrl.policies.loaders.file_loader import FileLoader, read_header
from whyrl.policies.signature import create_mismatch_error


def is_onnx_model(path: Path) -> bool:
    """Return whether `path` starts with the tag of `ir_version`, the first protobuf field of a model."""
    return read_header(path, 1) == b"\x08"


class OnnxAgent(ExportedModel):
    """The model in an ONNX file.

    Args:
        path: The file. External data must be in the same directory.
        action_output: The name of the output that holds the action, where several could.
        action_scale: "clip", "rescale" or "tanh", where the file does not determine the scaling.
    """

    def __init__(self, path: Path, action_output: str | None = None, action_scale: str | None = None) -> None:
        from whyrl.policies.loaders import onnx_graph

        super().__init__(action_output, action_scale)
        with wrap_read_errors(path, "an ONNX model"):
            self._model = onnx_graph.read_model(path)
            self._ports = onnx_graph.read_ports(self._model)
        self._outputs = [output.name for output in self._model.graph.output]
        self._is_unity = unity_onnx.is_unity_model(self._outputs)
        self.description = "ML-Agents ONNX policy" if self._is_unity else "ONNX policy"

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Agent:
        try:
            return GraphAgent(self, self._ports, observations, actions)
        except InputError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base
            raise create_mismatch_error(
                f"the model fails on its observations ({describe_exception(error)})"
            ) from error

    def build_graph(self, feed: Feed) -> Graph:
        from whyrl.policies.loaders import onnx_graph

        return onnx_graph.build_graph(self._model, feed)

    def map_observations(self, ports: Mapping[str, Port], space: spaces.Space) -> dict[str, Encoder]:
        if self._is_unity:
            return unity_onnx.map_unity_observations(ports, space)
        return super().map_observations(ports, space)

    def get_action_output(self, actions: spaces.Space) -> str | None:
        if self._is_unity and self.action_output is None:
            return unity_onnx.get_unity_action_output(self._outputs, actions)
        return self.action_output


LOADER = FileLoader(
    description="an ONNX file",
    is_match=is_onnx_model,
    load=OnnxAgent,
    option_names=("action_output", "action_scale"),
)

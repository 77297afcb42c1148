"""TorchScript modules and exported programs as agents. Their graphs are evaluated as data, in NumPy."""

import zipfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError, describe_exception
from whyrl.io.files import wrap_read_errors
from whyrl.policies.agent import Agent
from whyrl.policies.loaders.dense_chain import ACTIVATION_NAMES, convert_to_network
from whyrl.policies.loaders.exported_agent import ExportedModel, GraphAgent
from whyrl.policies.loaders.exported_graph import Feed, Graph, Port
from whyrl.policies.loaders.file_loader import FileLoader
from whyrl.policies.loaders.torch_archive import TorchArchive, read_entries
from whyrl.policies.loaders.torch_program import ProgramArchive
from whyrl.policies.loaders.torchscript import EXPORT_HINT, TorchScriptArchive
from whyrl.policies.signature import create_mismatch_error

_MARKER_ENTRIES = ("constants.pkl", "models/model.json", "serialized_exported_program.json")


def is_torch_graph(path: Path) -> bool:
    """Return whether `path` holds a TorchScript module or an exported program."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.split("/", 1)[-1] in _MARKER_ENTRIES for name in archive.namelist())


def load_torch_graph(
    path: Path,
    activation: str | None,
    layers: str | None,
    action_output: str | None = None,
    action_scale: str | None = None,
) -> Agent:
    """Return the model in `path`, without running any of its code.

    Args:
        path: A file for which `is_torch_graph` is true.
        activation: As for bare weights. The graph must agree with it; a second name `tanh` rescales.
        layers: As for bare weights. The action must depend on no other layer.
        action_output: The index or key of the output that holds the action, where several could.
        action_scale: "clip", "rescale" or "tanh", where the file does not determine the scaling.
    """
    with wrap_read_errors(path, "a TorchScript module or an exported program"):
        entries = read_entries(path)
        archive = TorchScriptArchive(entries) if "constants.pkl" in entries else ProgramArchive(entries)
    return TorchModel(archive, activation, layers, action_output, action_scale)


class TorchModel(ExportedModel):
    """See `load_torch_graph` for the parameters."""

    def __init__(
        self,
        archive: TorchArchive,
        activation: str | None,
        layers: str | None,
        action_output: str | None,
        action_scale: str | None,
    ) -> None:
        self._activations = [name.strip().lower() for name in activation.split(",", 1)] if activation else []
        self._prefixes = tuple(f"{prefix.strip()}." for prefix in layers.split(",")) if layers else ()
        self._archive = archive
        self.description = archive.description
        super().__init__(action_output, action_scale)

    def build_graph(self, feed: Feed) -> Graph:
        return self._archive.trace(feed)

    def get_action_scale(self, actions: spaces.Space) -> str | None:
        spans_bounds = self._activations[1:] == ["tanh"] and isinstance(actions, spaces.Box)
        return self.action_scale or ("rescale" if spans_bounds else None)

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Agent:
        errors: list[Exception] = []
        for signatures in self._archive.list_signatures(observations, actions):
            agents = []
            for ports in signatures:
                try:
                    agents.append((ports, GraphAgent(self, ports, observations, actions)))
                except Exception as error:  # the model's own code decides what a wrong shape raises
                    errors.append(error)
            if agents:
                _require_agreement(agents)
                agent = agents[0][1]
                self._require_consistent_options(agent)
                return convert_to_network(agent, observations, actions) or agent
        if refusal := next((error for error in errors if isinstance(error, InputError)), None):
            raise refusal
        raise create_mismatch_error(
            f"its forward fails on observations of shape {observations.shape} "
            f"({describe_exception(errors[0])})"
        )

    def _require_consistent_options(self, agent: GraphAgent) -> None:
        graph = agent.graph
        used = graph.find_dependencies(agent.decoder.tensors)
        if self._activations:
            final_tensor, final_node = graph.find_source(agent.decoder.tensors[0])
            operations = {graph.nodes[name].operation for name in used & graph.nodes.keys() - {final_tensor}}
            hidden = sorted(ACTIVATION_NAMES[name].lower() for name in operations & ACTIVATION_NAMES.keys())
            final = ACTIVATION_NAMES.get(final_node.operation, "none").lower()
            if hidden not in ([], self._activations[:1]) or self._activations[1:] not in ([], [final]):
                raise InputError(
                    f"`activation={','.join(self._activations)!r}` contradicts the model's graph, which "
                    f"has {' and '.join(hidden) or 'none'} between its layers and {final} after them. "
                    "Leave it out. To apply tanh to the output, add `action_scale='tanh'`."
                )
        weights = sorted(name for name in used if name.endswith(".weight"))
        if self._prefixes and not (weights and all(name.startswith(self._prefixes) for name in weights)):
            raise InputError(
                f"`layers` contradicts the model's graph, whose action comes from {', '.join(weights[:12])}. "
                "Leave it out. To select another output, add `action_output=NAME`."
            )


def _require_agreement(agents: list[tuple[dict[str, Port], GraphAgent]]) -> None:
    """A scripted module records no input shapes. Where several run, the choice must not matter."""
    (first_ports, first), *others = agents
    for ports, other in others:
        first_memory = other_memory = None
        for observation in first.probe_observations:
            with np.errstate(all="ignore"):
                expected, first_memory = first.compute_values(observation, first_memory)
                actual, other_memory = other.compute_values(observation, other_memory)
            if expected.shape != actual.shape or not np.allclose(
                expected, actual, 1e-3, 1e-4, equal_nan=True
            ):
                raise InputError(
                    f"The TorchScript module computes different outputs for inputs of type "
                    f"{', '.join(map(str, first_ports.values()))} and {', '.join(map(str, ports.values()))}, "
                    f"and the file does not say which it expects. {EXPORT_HINT}"
                )


LOADER = FileLoader(
    description="a TorchScript or torch.export file",
    is_match=is_torch_graph,
    load=load_torch_graph,
    option_names=("activation", "layers", "action_output", "action_scale"),
)

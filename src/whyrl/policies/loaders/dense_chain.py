"""Recognises a torch graph that is only dense layers, which retraining and self-contained patches need."""

from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.policies.activations import ACTIVATIONS
from whyrl.policies.loaders.exported_agent import GraphAgent
from whyrl.policies.loaders.exported_outputs import has_unit_bounds
from whyrl.policies.loaders.torch_tracer import TorchGraph
from whyrl.policies.network import Layer, NetworkAgent
from whyrl.policies.signature import Signature

#: From an operation's name to its key in ACTIVATIONS.
ACTIVATION_NAMES = {name.lower(): name for name in ACTIVATIONS if name != "Identity"} | {
    "leaky_relu": "LeakyReLU"
}
_DEFAULT_SETTINGS: dict[str, list[Any]] = {
    "elu": [1, 1, 1],
    "gelu": ["none"],
    "leaky_relu": [0.01],
    "softplus": [1, 20],
}


def convert_to_network(
    agent: GraphAgent, observations: spaces.Space, actions: spaces.Space
) -> NetworkAgent | None:
    """Return a NetworkAgent that computes the same as `agent`, or None if its graph is more than a chain."""
    decoder = agent.decoder
    if not agent.reactive or len(agent.encoders) > 1 or len(decoder.tensors) > 1 or decoder.has_std:
        return None
    (encoder,) = agent.encoders.values()
    is_flattened = encoder.layout == "encoded" or (
        isinstance(observations, spaces.Box) and encoder.layout != "channels_first"
    )
    if (
        encoder.path
        or not is_flattened
        or decoder.conversion not in ("scores", "threshold", "clip", "rescale")
    ):
        return None
    assert isinstance(agent.graph, TorchGraph)
    layers = _extract_layers(agent.graph, decoder.tensors[0])
    if not layers or layers[0].weight.shape[1] != spaces.flatdim(observations):
        return None
    # Retraining rebuilds one hidden activation, and a final tanh only if it spans the action bounds.
    *hidden, final = (layer.activation for layer in layers)
    rescale = decoder.conversion == "rescale" or (final == "Tanh" and has_unit_bounds(actions))
    if len(set(hidden)) > 1 or final != ("Tanh" if rescale else "Identity"):
        return None
    network = NetworkAgent(
        layers,
        Signature.create(observations),
        Signature.create(actions),
        rescale=rescale,
        uses_masks=True,
        description=agent.description,
        assumptions=agent.assumptions,
    ).bind_spaces(observations, actions)
    is_equal = all(
        np.allclose(network.act(observation)[0], agent.act(observation)[0], atol=1e-5)
        for observation in agent.probe_observations
    )
    return network if is_equal else None


def _extract_layers(graph: TorchGraph, tensor: str) -> list[Layer]:
    """Walk back from `tensor` to the input. Return no layers if another operation lies between them."""
    layers: list[Layer] = []
    activation = "Identity"
    bias = None
    while (tensor := graph.find_source(tensor)[0]) in graph.steps:
        operation, (tensor_before, *names) = graph.steps[tensor]
        if any(name not in graph.constants for name in names) or tensor_before in graph.constants:
            return []
        settings = [graph.constants[name] for name in names]
        if operation in ("linear", "matmul") and settings[0].ndim == 2:
            weight, bias = settings if operation == "linear" else (settings[0].T, bias)
            bias = np.zeros(len(weight)) if bias is None else np.ravel(bias)
            if len(bias) != len(weight) or (layers and layers[0].weight.shape[1] != len(weight)):
                return []
            layers.insert(
                0, Layer(np.array(weight, np.float32, order="C"), bias.astype(np.float32), activation)
            )
            activation = "Identity"
            bias = None
        elif operation == "add" and graph.nodes[tensor].operation == "dense" and settings[1] == 1:
            bias = settings[0]
        elif (
            activation == "Identity"
            and operation in ACTIVATION_NAMES
            and settings == _DEFAULT_SETTINGS.get(operation, [])
        ):
            activation = ACTIVATION_NAMES[operation]
        else:
            return []
        tensor = tensor_before
    return layers if activation == "Identity" else []

"""Reads an ONNX file as data, and runs it in ONNX Runtime."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from whyrl.core.errors import InputError, needs_extra
from whyrl.policies.loaders.exported_graph import WRAPPER_HINT, Feed, Graph, Node, Noise, Port

with needs_extra("onnx", "An ONNX agent"):
    import onnx
    import onnx.inliner
    import onnxruntime
    from onnx import helper, numpy_helper

MAX_MODEL_BYTES = 2**30
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_CODE_OPERATORS = ("EPContext", "PythonOp", "ATen")  # in com.microsoft: they load or call other code
_DISTRIBUTIONS: dict[str, Any] = {
    "RandomNormal": "normal",
    "RandomNormalLike": "normal",
    "RandomUniform": "uniform",
    "RandomUniformLike": "uniform",
    "Bernoulli": "uniform",
    "Multinomial": "gumbel",
}
_OPERATIONS = {
    **dict.fromkeys(("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand"), "reshape"),
    **dict.fromkeys(("Gemm", "MatMul"), "dense"),
    "LogSoftmax": "softmax",
    "ReduceSum": "sum",
}


@dataclass(eq=False, repr=False, kw_only=True)
class OnnxGraph(Graph):
    model: onnx.ModelProto

    def compile_function(self, tensors: Sequence[str]) -> Callable[[Feed], list[np.ndarray]]:
        return _compile_model(self.model, tensors)


def read_model(path: Path) -> onnx.ModelProto:
    """Return the model in `path` with its external data embedded, so that ONNX Runtime opens no file."""
    size = path.stat().st_size
    _require_size(path, size)
    model = onnx.load_model_from_string(path.read_bytes())
    for tensor in _find_messages(model, onnx.TensorProto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            size += _embed_external_data(path, tensor, size)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    for node in _find_messages(model, onnx.NodeProto):
        if node.domain not in _DOMAINS or node.op_type in _CODE_OPERATORS:
            raise InputError(
                f"{path} uses the custom operator {node.domain}::{node.op_type}, which whyrl never runs. "
                + WRAPPER_HINT
            )
    _compile_model(model, [output.name for output in model.graph.output])  # validates the graph
    return model


def read_ports(model: onnx.ModelProto) -> dict[str, Port]:
    """Return the inputs of `model`, without the weights that older files list among them."""
    weights = {tensor.name for tensor in model.graph.initializer}
    ports = {}
    for port in (port for port in model.graph.input if port.name not in weights):
        tensor_type = port.type.tensor_type
        if not tensor_type.HasField("shape"):
            raise InputError(f"The model's input {port.name} is no tensor of known rank. {WRAPPER_HINT}")
        shape = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor_type.shape.dim)
        ports[port.name] = Port(shape, helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
    return ports


def build_graph(model: onnx.ModelProto, feed: Feed) -> OnnxGraph:
    """Return the graph of `model`, with noise inputs of the shapes that `feed` leads to."""
    model, noise = _replace_sampling(model, feed)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes: dict[str, Node] = {}
    for node in model.graph.node:
        attributes = _read_attributes(node)
        if node.op_type == "Constant" and "value" in attributes:
            constants[node.output[0]] = attributes["value"]
        inputs = [name for name in node.input if name]
        operation = _OPERATIONS.get(node.op_type, node.op_type.lower())
        if node.op_type == "Clip":
            limits = [attributes.get("min"), attributes.get("max")]
            if len(inputs) == 3 and all(name in constants for name in inputs[1:]):
                limits = [numpy_helper.to_array(constants[name]).item() for name in inputs[1:]]
            operation = "unit_clip" if limits == [-1, 1] else operation
        elif node.op_type == "Concat" and len(inputs) == 1:
            operation = "reshape"
        elif node.op_type == "Add" and any(
            name in nodes and nodes[name].operation == "dense" for name in inputs
        ):
            operation = "dense" if any(name in constants for name in inputs) else operation
        elif node.op_type in ("Shape", "Size"):
            inputs = []
        # A subgraph reads tensors of the enclosing graph without listing them as inputs.
        inputs += [name for inner in _find_messages(node, onnx.NodeProto) for name in inner.input]
        nodes |= dict.fromkeys(node.output, Node(operation, tuple(inputs)))
        if node.op_type == "Dropout" and len(node.input) == 3:
            mode = constants.get(node.input[2])
            if mode is None or numpy_helper.to_array(mode).any():
                raise InputError("The model has Dropout in training mode. Call eval() before exporting it.")
    modules = (
        entry.value for node in model.graph.node for entry in node.metadata_props if "class" in entry.key
    )
    return OnnxGraph(
        outputs={port.name: port.name for port in model.graph.output if port.type.HasField("tensor_type")},
        nodes=nodes,
        identifiers=" ".join((*constants, *nodes, *modules)),
        noise=noise,
        model=model,
    )


def _compile_model(model: onnx.ModelProto, tensors: Sequence[str]) -> Callable[[Feed], list[np.ndarray]]:
    model = copy.deepcopy(model)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(tensors))
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return partial(session.run, list(tensors))


def _find_messages(parent: Any, message_type: type) -> Iterator[Any]:
    """Yield every message of `message_type` below `parent`, in subgraphs, attributes and functions too."""
    for descriptor, value in parent.ListFields():
        if descriptor.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                if isinstance(child, message_type):
                    yield child
                if not isinstance(child, onnx.TensorProto):
                    yield from _find_messages(child, message_type)


def _require_size(path: Path, size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise InputError(f"{path} holds at least {size:,} bytes, and the limit is {MAX_MODEL_BYTES:,}.")


def _embed_external_data(path: Path, tensor: onnx.TensorProto, total_size: int) -> int:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    data_path = (path.parent / location).resolve()
    # In a Hugging Face cache, the model and its data are both links into one other directory.
    if not any(data_path.is_relative_to(root) for root in (path.parent.resolve(), path.resolve().parent)):
        raise InputError(
            f"{path} refers to {location}, outside its directory. whyrl does not read that file."
        )
    if not data_path.is_file():
        raise InputError(
            f"{path} keeps its weights in {location}, which is missing. Copy it beside the model."
        )
    offset = int(fields.get("offset", 0))
    length = max(0, int(fields.get("length", data_path.stat().st_size - offset)))
    _require_size(path, total_size + length)
    with data_path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return length


def _read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _replace_sampling(model: onnx.ModelProto, feed: Feed) -> tuple[onnx.ModelProto, dict[str, Noise]]:
    """Make each sampling node a function of a new input: ONNX Runtime's generators cannot be restored."""
    samplers = [node for node in model.graph.node if node.op_type in _DISTRIBUTIONS]
    if len(samplers) != sum(node.op_type in _DISTRIBUTIONS for node in _find_messages(model, onnx.NodeProto)):
        raise InputError("The model samples inside If or Loop, which cannot replay. Export its mean action.")
    if not samplers:
        return model, {}
    templates = [node.output[0] if node.op_type.startswith("Random") else node.input[0] for node in samplers]
    examples = iter(_compile_model(model, templates)(feed))
    replaced = copy.deepcopy(model)
    noise = {}
    del replaced.graph.node[:]
    for node in model.graph.node:
        if node.op_type not in _DISTRIBUTIONS:
            replaced.graph.node.append(node)
            continue
        example = next(examples)
        name = f"{node.output[0]}/noise"
        noise[name] = Noise(_DISTRIBUTIONS[node.op_type], example.shape, example.dtype)
        element_type = helper.np_dtype_to_tensor_dtype(example.dtype)
        replaced.graph.input.append(helper.make_tensor_value_info(name, element_type, example.shape))
        replaced.graph.node.extend(_create_sampling_nodes(node, name, example.dtype))
    return replaced, noise


def _create_sampling_nodes(node: onnx.NodeProto, noise: str, dtype: np.dtype) -> list[onnx.NodeProto]:
    attributes = _read_attributes(node)
    output = node.output[0]
    first, second, third = (f"{noise}/{index}" for index in range(3))
    if node.op_type == "Multinomial":  # the argmax of logits plus Gumbel noise is a categorical sample
        if attributes.get("sample_size", 1) != 1:
            raise InputError(f"The model draws several samples at once with Multinomial. {WRAPPER_HINT}")
        return [
            helper.make_node("Add", [node.input[0], noise], [first]),
            helper.make_node("ArgMax", [first], [second], axis=1),
            helper.make_node("Cast", [second], [output], to=attributes.get("dtype", onnx.TensorProto.INT32)),
        ]
    if node.op_type == "Bernoulli":
        element_type = attributes.get("dtype", helper.np_dtype_to_tensor_dtype(dtype))
        return [
            helper.make_node("Less", [noise, node.input[0]], [first]),
            helper.make_node("Cast", [first], [output], to=element_type),
        ]
    shift = attributes.get("mean", attributes.get("low", 0.0))
    scale = attributes.get("scale", 1.0) if "Normal" in node.op_type else attributes.get("high", 1.0) - shift
    return [
        helper.make_node("Constant", [], [first], value=numpy_helper.from_array(np.array(scale, dtype))),
        helper.make_node("Constant", [], [second], value=numpy_helper.from_array(np.array(shift, dtype))),
        helper.make_node("Mul", [noise, first], [third]),
        helper.make_node("Add", [third, second], [output]),
    ]

"""A `.pt2` file from torch.export.save, read from its JSON graph and raw tensors."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.loaders.exported_graph import WRAPPER_HINT, Feed, Port
from whyrl.policies.loaders.torch_archive import TorchArchive, get_named_outputs, list_leaves
from whyrl.policies.loaders.torch_dispatch import call_operator
from whyrl.policies.loaders.torch_operations import get_dtype
from whyrl.policies.loaders.torch_tracer import TorchGraph, Tracer

_SCHEMA_VERSION = 8
_STORED_KINDS = ("parameter", "buffer", "tensor_constant")
_ASSERTIONS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size")


class ProgramArchive(TorchArchive):
    description = "exported torch program"

    def __init__(self, entries: dict[str, bytes]) -> None:
        super().__init__(entries)
        program = json.loads(entries.get("models/model.json", b"{}"))
        has_raw_weights = "data/weights/model_weights_config.json" in entries
        if not has_raw_weights or program["schema_version"]["major"] != _SCHEMA_VERSION:
            raise InputError(
                f"whyrl reads exported programs of schema version {_SCHEMA_VERSION} whose weights are not "
                f"pickled, as torch 2.9 and later write them. Export it again. {WRAPPER_HINT}"
            )
        module = program["graph_module"]
        self._graph = module["graph"]
        self._signature = module["signature"]
        self._call = module["module_call_graph"][0]["signature"]
        self._stored = {
            name: (f"data/{directory}/{config['path_name']}", config)
            for directory in ("weights", "constants")
            for name, config in json.loads(entries[f"data/{directory}/model_{directory}_config.json"])[
                "config"
            ].items()
        }
        self._inputs = self._map_input_names()

    def list_signatures(
        self, observations: spaces.Space, actions: spaces.Space
    ) -> list[list[dict[str, Port]]]:
        ports = {}
        for name, tensor in self._inputs.items():
            metadata = self._graph["tensor_values"][tensor]
            ports[name] = Port(
                tuple(size.get("as_int") for size in metadata["sizes"]), _get_dtype(metadata["dtype"])
            )
        return [[ports]]

    def trace(self, feed: Feed) -> TorchGraph:
        tracer = Tracer()
        stored = {}
        values = {tensor: tracer.add_input(name, feed[name]) for name, tensor in self._inputs.items()}
        for kind, spec in map(_split_union, self._signature["input_specs"]):
            if kind in _STORED_KINDS:
                name = spec[f"{kind}_name"]
                array = self._read_stored(name)
                tracer.count_step(array.nbytes)
                values[spec["arg"]["name"]] = stored[name] = tracer.add_stored(name, array)
        results = []
        mutations = []
        outputs = _run_graph(tracer, self._graph, values)
        for (kind, spec), result in zip(
            map(_split_union, self._signature["output_specs"]), outputs, strict=True
        ):
            if kind == "user_output":
                results.append(result)
            elif kind in ("buffer_mutation", "parameter_mutation"):
                mutations.append((spec[kind.replace("mutation", "name")], tracer.apply("clone", result)))
        labels = (name for name, _ in list_leaves(_parse_tree(json.loads(self._call["out_spec"])[1])))
        named = get_named_outputs(dict(zip(labels, results, strict=True)))
        if mutations:  # an output can be a buffer's value from before its mutation
            named = {name: tracer.apply("clone", tensor) for name, tensor in named.items()}
        for name, value in mutations:
            tracer.write(stored[name], value)
        modules = {node.get("metadata", {}).get("nn_module_stack", "") for node in self._graph["nodes"]}
        graph = tracer.finish(named, " ".join(sorted(modules)))
        graph.assumptions = ("Its graph is evaluated as data. No code in the file ran.",)
        return graph

    def _map_input_names(self) -> dict[str, str]:
        """Return the graph's tensor for each input, by parameter name and key."""
        positional, keywords = _parse_tree(json.loads(self._call["in_spec"])[1])
        names = self._call.get("forward_arg_names") or [f"arg{index}" for index in range(len(positional))]
        leaves = list_leaves(dict(zip(names, positional, strict=False)) | keywords)
        specs = (
            entry
            for entry in map(_split_union, self._signature["input_specs"])
            if entry[0].endswith("_input")
        )
        return {
            name: spec["arg"]["as_tensor"]["name"]
            for (name, _), (kind, spec) in zip(leaves, specs, strict=True)
            if kind == "user_input" and "as_tensor" in spec["arg"]
        }

    def _read_stored(self, name: str) -> np.ndarray:
        entry, config = self._stored[name]
        if config["use_pickle"]:
            raise InputError(
                f"The program's {name} is pickled, and whyrl never runs a pickle. {WRAPPER_HINT}"
            )
        metadata = config["tensor_meta"]
        shape, strides = ([size["as_int"] for size in metadata[key]] for key in ("sizes", "strides"))
        offset = metadata["storage_offset"]["as_int"]
        return self.read_tensor(entry, _get_dtype(metadata["dtype"]), offset, shape, strides)


def _split_union(union: Mapping[str, Any]) -> tuple[str, Any]:
    """Return the tag and value of a union, which the schema stores as an object with one key."""
    return next(iter(union.items()))


def _get_dtype(number: int) -> np.dtype:
    return get_dtype(number - 1)  # the schema numbers dtypes from 1


def _parse_tree(spec: Mapping[str, Any]) -> Any:
    """Return the nested dicts and lists that a pytree spec describes, with None for each leaf."""
    if spec["type"] is None:
        return None
    children = [_parse_tree(child) for child in spec["children_spec"]]
    is_dict = spec["type"] in ("builtins.dict", "collections.OrderedDict")
    return dict(zip(json.loads(spec["context"]), children, strict=True)) if is_dict else children


def _run_graph(tracer: Tracer, graph: Mapping[str, Any], values: dict[str, Any]) -> list[Any]:
    for node in graph["nodes"]:
        tracer.count_step()
        target = node["target"]
        name = (
            target.split(".")[3]
            if target.startswith("torch.ops.aten.")
            else target.removeprefix("_operator.")
        )
        if name in _ASSERTIONS:
            continue
        args = []
        kwargs = {}
        for entry in node["inputs"]:
            value = _decode_argument(entry["arg"], values)
            if entry.get("kind") == 2:
                kwargs[entry["name"]] = value
            else:
                args.append(value)
        if name == "torch.ops.higher_order.wrap_with_set_grad_enabled":  # a `with torch.no_grad()` block
            _, subgraph, *operands = args
            inputs = dict(zip(_list_names(subgraph["inputs"]), operands, strict=True))
            result = _run_graph(tracer, subgraph, inputs)
        else:
            result = call_operator(tracer, name, args, kwargs)
        results = result if isinstance(result, list | tuple) else [result]
        values.update(zip(_list_names(node["outputs"]), results, strict=False))
    return [_decode_argument(output, values) for output in graph["outputs"]]


def _list_names(arguments: list[Mapping[str, Any]]) -> Iterator[str]:
    for kind, value in map(_split_union, arguments):
        for item in value if kind == "as_tensors" else [value]:
            yield item.get("name") or item.get("as_name", "") if isinstance(item, dict) else ""


def _decode_argument(argument: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    match _split_union(argument):
        case "as_tensor", tensor:
            return values[tensor["name"]]
        case "as_tensors", tensors:
            return [values[tensor["name"]] for tensor in tensors]
        case "as_name", name:
            return values[name]
        case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor", item:
            return _decode_argument(item, values)
        case "as_sym_ints" | "as_optional_tensors", items:
            return [_decode_argument(item, values) for item in items]
        case "as_float", number:
            return float(number)  # an infinity is stored as a string
        case "as_scalar_type", number:
            return number - 1
        case "as_graph", subgraph:
            return subgraph["graph"]
        case "as_none" | "as_layout" | "as_memory_format" | "as_device", _:
            return None
        case "as_int" | "as_ints" | "as_floats" | "as_bool" | "as_bools" | "as_string", value:
            return value
    raise InputError(f"The program has an argument of kind {_split_union(argument)[0]}. {WRAPPER_HINT}")

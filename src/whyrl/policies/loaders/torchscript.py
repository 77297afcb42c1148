"""A TorchScript file, scripted or traced, read without torch and without running its pickles."""

import ast
import io
import math
import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.io.pickles import InertUnpickler, PickleStub
from whyrl.policies.loaders.exported_graph import WRAPPER_HINT, Feed, Port
from whyrl.policies.loaders.exported_inputs import is_flattenable, is_mask_name, list_entries
from whyrl.policies.loaders.torch_archive import TorchArchive, get_named_outputs, list_leaves
from whyrl.policies.loaders.torch_storage import STORAGE_DTYPES
from whyrl.policies.loaders.torch_tracer import Tensor, TorchGraph, Tracer
from whyrl.policies.loaders.torchscript_interpreter import Definitions, Interpreter, ScriptObject

_RESET_METHODS = ("reset", "reset_memory", "reset_state", "reset_hidden_state")
EXPORT_HINT = "Export it with torch.export, which records the inputs' shapes."


class TorchScriptArchive(TorchArchive):
    description = "TorchScript module"

    def __init__(self, entries: dict[str, bytes]) -> None:
        super().__init__(entries)
        self._definitions = Definitions(entries)
        self._class_name = self._load_module(Tracer())[0].class_name
        if f"{self._class_name}.forward" not in self._definitions.functions:
            raise InputError(f"The TorchScript module has no forward method. {WRAPPER_HINT}")
        for line in self._definitions.classes[self._class_name].body:
            if isinstance(line, ast.Assign) and re.match(r"__forward_\w*hooks__ = \[.+\]", ast.unparse(line)):
                raise InputError(f"The TorchScript module has forward hooks. {WRAPPER_HINT}")
        arguments = self._definitions.functions[f"{self._class_name}.forward"].args
        self._annotations = {arg.arg: ast.unparse(arg.annotation or arg) for arg in arguments.args[1:]}
        self._optional = list(self._annotations)[len(self._annotations) - len(arguments.defaults) :]
        self._traced_inputs = self._read_traced_inputs()

    def list_signatures(
        self, observations: spaces.Space, actions: spaces.Space
    ) -> list[list[dict[str, Port]]]:
        if self._traced_inputs:
            return [
                [{name: port for name, port in list_leaves(self._traced_inputs) if isinstance(port, Port)}]
            ]
        inputs = self._assign_spaces(observations, actions)
        groups: list[list[dict[str, Port]]] = []
        for layout in ("unchanged", "channels_first", "flat"):
            group: list[dict[str, Port]] = []
            for batch, is_one_hot in product([(1,), ()], [True, False]):
                ports = {
                    name: _create_port(name, space, layout, batch, is_one_hot)
                    for name, space in inputs.items()
                }
                if all(ports not in earlier for earlier in (*groups, group)):
                    group.append(ports)
            groups.append(group)
        return groups

    def trace(self, feed: Feed) -> TorchGraph:
        initial_values, reset_method = self._run_reset()
        tracer = Tracer()
        module, constants = self._load_module(tracer, initial_values)
        before = dict(_list_tensors(module))
        inputs = {name: tracer.add_input(name, example) for name, example in feed.items()}
        arguments = {
            name: value
            for name in self._annotations
            if (value := self._build_argument(name, inputs)) is not None
        }
        interpreter = Interpreter(self._definitions, constants, tracer)
        outputs = get_named_outputs(
            interpreter.call_function(f"{self._class_name}.forward", [module], arguments)
        )
        # An attribute that was assigned is a state, like one that was written in place.
        assigned = {
            name: tracer.apply("clone", new) for name, new in _list_tensors(module) if new is not before[name]
        }
        outputs = (
            {name: tracer.apply("clone", tensor) for name, tensor in outputs.items()} if assigned else outputs
        )
        for name, value in assigned.items():
            if list(before.values()).count(before[name]) > 1:
                raise InputError(f"The model assigns {name}, which starts as an alias. {WRAPPER_HINT}")
            tracer.write(before[name], value)
        graph = tracer.finish(outputs, " ".join(self._definitions.classes))
        graph.assumptions = (
            "Its forward method is evaluated as data, in eval mode. No code in the file ran.",
        )
        if arguments.get("deterministic") is True:
            graph.assumptions += ("It is called with deterministic=True.",)
        if reset_method and graph.states:
            graph.assumptions += (f"Each episode starts from the state that {reset_method}() leaves.",)
        return graph

    def _run_reset(self) -> tuple[dict[str, np.ndarray], str | None]:
        """Return the module's tensors after its own reset method, and that method's name."""
        for name in _RESET_METHODS:
            method = self._definitions.functions.get(f"{self._class_name}.{name}")
            if method and len(method.args.args) - len(method.args.defaults) == 1:
                tracer = Tracer()
                module, constants = self._load_module(tracer)
                Interpreter(self._definitions, constants, tracer).call_function(
                    f"{self._class_name}.{name}", [module], {}
                )
                tensors = dict(_list_tensors(module))
                if any(tracer.is_variable(tensor) for tensor in tensors.values()):
                    raise InputError(f"The model's {name}() samples its initial state. {WRAPPER_HINT}")
                return {
                    key: tensor.example.copy() for key, tensor in tensors.items() if tensor.name != key
                }, name
        return {}, None

    def _assign_spaces(self, observations: spaces.Space, actions: spaces.Space) -> dict[str, spaces.Space]:
        """Return the space of each tensor that `forward` takes, for a file that records no shapes."""
        tensors = {
            name: annotation for name, annotation in self._annotations.items() if "Tensor" in annotation
        }
        inputs: dict[str, spaces.Space] = {}
        masks = {name: spaces.MultiBinary(spaces.flatdim(actions)) for name in tensors if is_mask_name(name)}
        names = [name for name in tensors if name not in masks]
        entries = {".".join(map(str, path)): entry for path, entry in list_entries(observations)}
        if len(names) == 1 and tensors[names[0]] == "Tensor":
            if names[0] not in entries and not is_flattenable(observations):
                raise InputError(f"The file does not say which entry forward takes. {EXPORT_HINT}")
            inputs = {names[0]: entries.get(names[0], observations)}
        elif len(names) == 1 and "" not in entries:
            inputs = {f"{names[0]}.{key}": entry for key, entry in entries.items()}
        elif names and entries.keys() >= set(names):
            inputs = {name: entries[name] for name in names}
        elif isinstance(observations, spaces.Tuple) and len(names) == len(entries):
            inputs = dict(zip(names, entries.values(), strict=True))
        else:
            raise InputError(
                f"The module's forward takes ({', '.join(self._annotations)}), which are not the entries "
                f"of the observation, and no shapes are stored. {EXPORT_HINT}"
            )
        return inputs | masks

    def _build_argument(self, name: str, inputs: dict[str, Tensor]) -> Any:
        """Return the value of the parameter `name` of `forward`, or None to use its default."""
        if name in inputs:
            return inputs[name]
        if self._traced_inputs:
            return _replace_ports(self._traced_inputs[name], name, inputs)
        items = {
            key.removeprefix(f"{name}."): value for key, value in inputs.items() if key.startswith(f"{name}.")
        }
        if items:
            return items if self._annotations[name].startswith("Dict") else list(items.values())
        if name == "deterministic":
            return True
        if name not in self._optional:
            raise InputError(f"The file does not say what to pass to forward as {name}. {WRAPPER_HINT}")
        return None

    def _read_traced_inputs(self) -> dict[str, Any]:
        """Return the example inputs of torch.jit.trace as ports, by parameter. The file has no values."""
        if "traced_inputs.pkl" not in self.entries:
            return {}
        methods = self._load_pickle(
            "traced_inputs", lambda name, entry, dtype, _, shape, strides: Port(tuple(shape), dtype)
        )
        examples = methods.get("forward", ())
        return (
            dict(zip(self._annotations, examples, strict=True))
            if len(examples) == len(self._annotations)
            else {}
        )

    def _load_module(self, tracer: Tracer, overrides: Feed | None = None) -> tuple[ScriptObject, list[Any]]:
        tensors: dict[Any, Tensor] = {}

        def load_tensor(name: str, *location: Any) -> Tensor:
            if location not in tensors:
                array = overrides[name] if overrides and name in overrides else self.read_tensor(*location)
                tracer.count_step(array.nbytes)
                tensors[location] = tracer.add_stored(name, array)
            return tensors[location]

        return self._load_pickle("data", load_tensor), self._load_pickle("constants", load_tensor)

    def _load_pickle(self, stem: str, load_tensor: Callable[..., Any]) -> Any:
        converted: dict[int, Any] = {}  # keeps aliases, and bounds the work on a pickle that repeats objects

        def convert_value(value: Any, name: str) -> Any:
            if id(value) not in converted:
                converted[id(value)] = convert_once(value, name)
            return converted[id(value)]

        def convert_once(value: Any, name: str) -> Any:
            if isinstance(value, dict):
                return {key: convert_value(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [convert_value(item, f"{name or stem}.{index}") for index, item in enumerate(value)]
            if not isinstance(value, PickleStub):
                return value
            kind = type(value).__name__
            if kind == "_rebuild_tensor_v2":
                (_, storage, key, *_), offset, shape, strides = value.arguments[:4]
                if storage.__name__ not in STORAGE_DTYPES:
                    raise InputError(
                        f"The model's {name} is a {storage.__name__}. Call float() before exporting."
                    )
                return load_tensor(
                    name, f"{stem}/{key}", STORAGE_DTYPES[storage.__name__], offset, shape, strides
                )
            if value.origin == "torch.jit._pickle" or kind == "device":  # these only tag their first argument
                return convert_value(value.arguments[0], name)
            if value.origin.startswith("__torch__") and isinstance(value.state, dict):
                attributes = convert_value(value.state, name) | {"training": False}
                return ScriptObject(f"{value.origin}.{kind}", attributes)
            raise InputError(
                f"The model holds a {value.origin}.{kind}, which whyrl does not evaluate. {WRAPPER_HINT}"
            )

        return convert_value(InertUnpickler(io.BytesIO(self.entries[f"{stem}.pkl"])).load(), "")


def _list_tensors(module: ScriptObject) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of `module` and its submodules. A container with several names is visited once."""
    visited: set[int] = set()
    pending: list[tuple[str, Any]] = [("", module)]
    for name, value in pending:
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, ScriptObject | dict | list | tuple) and id(value) not in visited:
            visited.add(id(value))
            value = value.attributes if isinstance(value, ScriptObject) else value
            children = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}.{key}".lstrip("."), child) for key, child in children]


def _replace_ports(value: Any, name: str, inputs: dict[str, Tensor]) -> Any:
    if isinstance(value, Port):
        return inputs[name]
    if isinstance(value, dict):
        return {key: _replace_ports(item, f"{name}.{key}", inputs) for key, item in value.items()}
    return [_replace_ports(item, f"{name}.{index}", inputs) for index, item in enumerate(value)]


def _create_port(
    name: str, space: spaces.Space, layout: str, batch: tuple[int, ...], is_one_hot: bool
) -> Port:
    is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    if space.shape is None or (is_discrete and is_one_hot):
        return Port((*batch, int(spaces.flatdim(space))), np.dtype(np.float32))
    shape = space.shape
    if layout == "channels_first" and len(shape) == 3:
        shape = (shape[2], *shape[:2])
    elif layout == "flat" and shape:
        shape = (math.prod(shape),)
    return Port(
        (*batch, *shape), np.dtype(bool if is_mask_name(name) else np.int64 if is_discrete else np.float32)
    )

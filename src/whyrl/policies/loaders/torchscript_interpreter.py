"""Interprets the source in a TorchScript file as data: it is parsed, and never compiled or executed."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from whyrl.core.errors import InputError
from whyrl.policies.loaders.exported_graph import WRAPPER_HINT
from whyrl.policies.loaders.torch_dispatch import call_operator
from whyrl.policies.loaders.torch_tracer import Tensor, Tracer

type Scope = dict[str, Any]

MAX_SOURCE_BYTES = 2**21
_OPERATOR_NAMESPACES = ("torch", "ops.aten", "ops.prim")
_BUILTINS = {"int": "Int", "float": "Float", "bool": "Bool"}


class ScriptError(Exception):
    """The model's own code raised an exception."""


@dataclass(eq=False)
class ScriptObject:
    """A module, or an instance of another TorchScript class."""

    class_name: str
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Reference:
    """A dotted name that is no variable: an operator, function or class."""

    name: str


class _NamedTuple(tuple[Any, ...]):
    _fields: list[str]

    @classmethod
    def create(cls, fields: list[str], values: list[Any]) -> Self:
        instance = cls(values)
        instance._fields = fields
        return instance


class Definitions:
    """The classes and functions of a file, by qualified name."""

    def __init__(self, entries: Mapping[str, bytes]) -> None:
        sources = {
            name: data for name, data in entries.items() if name.startswith("code/") and name.endswith(".py")
        }
        if sum(map(len, sources.values())) > MAX_SOURCE_BYTES:
            raise InputError(f"The model's source exceeds {MAX_SOURCE_BYTES:,} bytes. {WRAPPER_HINT}")
        self.functions: dict[str, ast.FunctionDef] = {}  # including methods
        self.classes: dict[str, ast.ClassDef] = {}
        for name, source in sources.items():
            self._add(
                name.removeprefix("code/").removesuffix(".py").replace("/", "."), ast.parse(source).body
            )

    def _add(self, prefix: str, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if isinstance(statement, ast.FunctionDef):
                self.functions[f"{prefix}.{statement.name}"] = statement
            elif isinstance(statement, ast.ClassDef):
                self.classes[f"{prefix}.{statement.name}"] = statement
                self._add(f"{prefix}.{statement.name}", statement.body)


class Interpreter:
    """Evaluates control flow and Python values now, and passes tensor operations to a tracer."""

    def __init__(self, definitions: Definitions, constants: list[Any], tracer: Tracer) -> None:
        self._definitions = definitions
        self._tracer = tracer
        self._globals: Scope = {
            "CONSTANTS": ScriptObject("", {f"c{index}": value for index, value in enumerate(constants)}),
            "inf": math.inf,
            "nan": math.nan,
        }
        self._local_containers: dict[int, Any] = {}  # by id: created in this call, so free to change

    def call_function(self, name: str, args: list[Any], kwargs: Scope) -> Any:
        """Return the result of the file's function or method `name`."""
        if name not in self._definitions.functions:
            raise InputError(f"The model calls {name}, which whyrl does not evaluate. {WRAPPER_HINT}")
        function = self._definitions.functions[name]
        parameters = [parameter.arg for parameter in function.args.args]
        defaults = zip(reversed(parameters), reversed(function.args.defaults), strict=False)
        scope = {parameter: self._evaluate(default, {}) for parameter, default in defaults}
        scope |= dict(zip(parameters, args, strict=False)) | kwargs
        self._execute(function.body, scope)
        return scope.get("return")

    def _execute(self, statements: list[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            if "return" in scope:
                return
            self._tracer.count_step()
            match statement:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._evaluate(value, scope), scope)
                case ast.Expr(value):
                    self._evaluate(value, scope)
                case ast.Return(ast.expr() as value):
                    scope["return"] = self._evaluate(value, scope)
                case ast.If(test, body, orelse):
                    self._execute(body if self._test(test, scope) else orelse, scope)
                case ast.While(test, body):
                    while "return" not in scope and self._test(test, scope):
                        self._execute(body, scope)
                case ast.For(target, ast.Call(ast.Name("range"), [count]), body):
                    for index in range(self._tracer.get_constant(self._evaluate(count, scope))):
                        self._tracer.count_step()
                        self._assign(target, index, scope)
                        self._execute(body, scope)
                case ast.With([item], body) if self._is_no_grad(self._evaluate(item.context_expr, scope)):
                    self._execute(body, scope)
                case ast.Pass():
                    pass
                case _:
                    raise _create_syntax_error(statement)

    @staticmethod
    def _is_no_grad(manager: Any) -> bool:
        return isinstance(manager, ScriptObject) and manager.class_name.endswith(".no_grad")

    def _test(self, expression: ast.expr, scope: Scope) -> bool:
        return bool(self._tracer.get_constant(self._evaluate(expression, scope)))

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(elements):
                for element, item in zip(elements, value, strict=True):
                    self._assign(element, item, scope)
            case ast.Attribute(owner, name):
                self._set_attribute(self._evaluate(owner, scope), name, value)
            case _:
                raise _create_syntax_error(target)

    def _set_attribute(self, owner: ScriptObject, name: str, value: Any) -> None:
        if id(owner) not in self._local_containers:
            self._require_same_structure(name, owner.attributes[name], value)
        owner.attributes[name] = value

    def _require_same_structure(self, name: str, old: Any, new: Any) -> None:
        """Only tensors of a fixed shape can persist between steps."""
        if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
            for old_item, new_item in zip(old, new, strict=True):
                self._require_same_structure(name, old_item, new_item)
        elif isinstance(old, Tensor) and isinstance(new, Tensor):
            if (old.shape, old.example.dtype) != (new.shape, new.example.dtype):
                raise ScriptError(f"{name} changes from shape {list(old.shape)} to {list(new.shape)}")
        elif old != new:
            raise _create_state_error(f"the attribute {name}")

    def _evaluate(self, expression: ast.expr, scope: Scope) -> Any:
        value = self._evaluate_expression(expression, scope)
        pending = [value]
        while pending:  # a container costs a step per nested item, which bounds every later traversal
            self._tracer.count_step()
            if isinstance(item := pending.pop(), list | tuple | dict):
                pending += item.values() if isinstance(item, dict) else item
        return value

    def _evaluate_expression(self, expression: ast.expr, scope: Scope) -> Any:
        match expression:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return scope[name] if name in scope else self._globals.get(name, _Reference(name))
            case ast.Attribute(owner, name):
                return self._get_attribute(self._evaluate(owner, scope), name)
            case ast.Tuple(elements):
                return tuple(self._evaluate(element, scope) for element in elements)
            case ast.List(elements):
                return self._register([self._evaluate(element, scope) for element in elements])
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                return self._register(
                    {self._evaluate(k, scope): self._evaluate(v, scope) for k, v in pairs if k}
                )
            case ast.Subscript(container, index):
                return self._evaluate(container, scope)[
                    self._tracer.get_constant(self._evaluate(index, scope))
                ]
            case ast.UnaryOp(ast.USub(), operand):
                return -self._evaluate(operand, scope)
            case ast.Call(ast.Name("annotate" | "unchecked_cast"), [annotation, value]):
                result = self._evaluate(value, scope)
                builtin = _BUILTINS.get(ast.unparse(annotation))  # an implicit conversion of a tensor
                return call_operator(self._tracer, builtin, [result], {}) if builtin else result
            case ast.Call(ast.Name("uninitialized")):
                return None
            case ast.Call(ast.Attribute(owner, method), args, keywords):
                return self._call(self._evaluate(owner, scope), method, args, keywords, scope)
            case ast.Call(ast.Name(name), args, keywords):
                reference = scope.get(name, _Reference(name))
                namespace, _, function = reference.name.rpartition(".")
                return self._call(_Reference(namespace), function, args, keywords, scope)
        raise _create_syntax_error(expression)

    def _register(self, container: Any) -> Any:
        self._local_containers[id(container)] = container
        return container

    @staticmethod
    def _get_attribute(owner: Any, name: str) -> Any:
        if isinstance(owner, _Reference):
            return _Reference(f"{owner.name}.{name}")
        return owner[owner._fields.index(name)] if isinstance(owner, _NamedTuple) else owner.attributes[name]

    def _call(
        self, owner: Any, name: str, nodes: list[ast.expr], keywords: list[ast.keyword], scope: Scope
    ) -> Any:
        args = [self._evaluate(node, scope) for node in nodes]
        kwargs = {str(keyword.arg): self._evaluate(keyword.value, scope) for keyword in keywords}
        if isinstance(owner, ScriptObject):
            return self.call_function(f"{owner.class_name}.{name}", [owner, *args], kwargs)
        if owner.name in _OPERATOR_NAMESPACES or (not owner.name and name in _BUILTINS):
            return self._call_operator(_BUILTINS.get(name, name), args, kwargs)
        qualified_name = f"{owner.name}.{name}".lstrip(".")
        if qualified_name == "getattr":
            return self._get_attribute(*args)
        if name == "__new__":
            return self._register(ScriptObject(owner.name))
        if definition := self._definitions.classes.get(qualified_name):
            fields = [ast.unparse(line.target) for line in definition.body if isinstance(line, ast.AnnAssign)]
            return _NamedTuple.create(fields, args)
        return self.call_function(qualified_name, args, kwargs)

    def _call_operator(self, name: str, args: list[Any], kwargs: Scope) -> Any:
        if name == "RaiseException":
            raise ScriptError(args[0])
        if name in ("append", "_set_item"):
            if id(args[0]) not in self._local_containers:
                raise _create_state_error("a list or dict")
            return args[0].append(args[1]) if name == "append" else args[0].__setitem__(*args[1:])
        try:
            result = call_operator(self._tracer, name, args, kwargs)
        except InputError:
            raise
        except (ValueError, LookupError, AttributeError) as error:
            raise ScriptError(f"{name}: {error}") from error
        return self._register(result) if isinstance(result, list) else result


def _create_state_error(container: str) -> InputError:
    return InputError(
        f"The model keeps state in {container}, and whyrl can restore only tensors of a fixed shape. "
        f"Keep the state in a buffer. {WRAPPER_HINT}"
    )


def _create_syntax_error(node: ast.AST) -> InputError:
    source = ast.unparse(node).partition("\n")[0][:80]
    return InputError(f"The model uses `{source}`, which whyrl does not evaluate. {WRAPPER_HINT}")

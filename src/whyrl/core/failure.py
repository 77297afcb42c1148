"""The user's definition of failure: an expression over how an episode ended."""

import ast
import re
from typing import Any

import numpy as np
from simpleeval import EvalWithCompoundTypes

from whyrl.core.episode import Ending, Episodes
from whyrl.core.errors import InputError, describe_exception
from whyrl.core.spaces import SpaceSpec

MAX_EXPRESSION_LENGTH = 1000
_MAX_LISTED_FEATURES = 20
_NAMES = ("return", "length", "terminated", "truncated", "final_reward", "obs", "info")
_FUNCTIONS = {"abs": abs, "min": min, "max": max}
_ALLOWED_NODES = (
    *(ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Subscript, ast.Tuple),
    *(ast.Name, ast.Constant, ast.Load, ast.boolop, ast.unaryop, ast.cmpop),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Mod, ast.Pow),
)
# `return` is a Python keyword, so it is renamed before parsing, except inside quotes.
_RETURN_PATTERN = re.compile(r"""("[^"]*"|'[^']*')|\breturn\b""")


class FailureRule:
    """Evaluates an expression such as `return < 0 or abs(angle) > 1`. Call it on an `Ending`.

    Args:
        expression: The rule. With None, no episode fails.
        observation: The observation space, whose feature names the expression may use.

    Raises:
        InputError: If the expression is invalid, or when it cannot be evaluated on an ending.
    """

    def __init__(self, expression: str | None, observation: SpaceSpec) -> None:
        self.expression = expression
        self._feature_indices: dict[str, int] = {}
        self._evaluator = EvalWithCompoundTypes(functions=dict(_FUNCTIONS))
        if expression is not None:
            self._tree = self._parse_expression(expression, observation.names or ())

    def __call__(self, ending: Ending) -> bool:
        if self.expression is None:
            return False
        names: dict[str, Any] = {
            name: ending.observation[index].item() for name, index in self._feature_indices.items()
        }
        self._evaluator.names = names | {
            "return_": ending.total_reward,
            "length": ending.length,
            "terminated": ending.terminated,
            "truncated": ending.truncated,
            "final_reward": ending.final_reward,
            "obs": ending.observation.astype(float),
            "info": ending.info,
        }
        try:
            result = self._evaluator.eval(self.expression, self._tree)
        except KeyError as error:
            known = ", ".join(ending.info) or "nothing"
            raise self._create_error(
                f"reads info[{error}], and one episode's last info holds {known}. "
                f"Where a key is not always set, write {error} in info and info[{error}]"
            ) from error
        except Exception as error:
            raise self._create_error(f"cannot be evaluated ({describe_exception(error)})") from error
        if not isinstance(result, bool | np.bool_ | int | float) or result not in (0, 1):
            raise self._create_error("gives a value and not true or false. Add a comparison")
        return bool(result)

    @property
    def reads_observation(self) -> bool:
        """Whether the expression uses the final observation."""
        nodes = ast.walk(self._tree) if self.expression else ()
        return any(
            isinstance(node, ast.Name) and node.id in ("obs", *self._feature_indices) for node in nodes
        )

    def get_values(self, ending: Ending) -> dict[str, Any]:
        """Return the return, features and info entries that the rule reads, by name."""
        values: dict[str, Any] = {}
        for node in ast.walk(self._tree) if self.expression else ():
            match node:
                case ast.Name("return_"):
                    values["return"] = ending.total_reward
                case ast.Name(name) if name in self._feature_indices:
                    values[name] = ending.observation[self._feature_indices[name]].item()
                case ast.Subscript(ast.Name("obs"), ast.Constant(int(index))):
                    if index < len(ending.observation):
                        values[f"obs[{index}]"] = ending.observation[index].item()
                case ast.Subscript(ast.Name("info"), ast.Constant(str(key))) if key in ending.info:
                    values[key] = ending.info[key]
        return values

    def _parse_expression(self, expression: str, features: tuple[str, ...]) -> ast.expr:
        if len(expression) > MAX_EXPRESSION_LENGTH:
            raise InputError(
                f"The failure rule `fail` has {len(expression):,} characters, which is longer than "
                f"{MAX_EXPRESSION_LENGTH}. Shorten it."
            )
        try:
            tree = ast.parse(
                _RETURN_PATTERN.sub(lambda match: match[1] or "return_", expression.strip()), mode="eval"
            )
        except (SyntaxError, ValueError) as error:
            raise self._create_error("is not a valid expression") from error
        for node in ast.walk(tree):
            if not isinstance(node, _ALLOWED_NODES):
                raise self._create_error(
                    "may use only comparisons, arithmetic, and, or, not, abs, min and max"
                )
            if not isinstance(node, ast.Name) or node.id in (*_NAMES, "return_", *_FUNCTIONS):
                continue
            if node.id not in features:
                known = ", ".join([*_NAMES, *features[:_MAX_LISTED_FEATURES]])
                raise self._create_error(f"uses the unknown name {node.id!r}. It can use {known}")
            self._feature_indices[node.id] = features.index(node.id)
        return tree.body

    def _create_error(self, problem: str) -> InputError:
        return InputError(f"The failure rule \"{self.expression}\" {problem}. Example: `fail='return < 0'`")


def create_failure_rule(expression: str | None, episodes: Episodes) -> FailureRule:
    """Return the rule `expression`, or else the default of `episodes`.

    Args:
        expression: The user's rule, if any.
        episodes: The episodes that the rule will be evaluated on.

    Raises:
        InputError: If the rule reads final observations that the log lacks, and so would miss failures.
    """
    rule = FailureRule(expression or episodes.failure, episodes.observation)
    if episodes.origin.get("final_observations", True) or not rule.reads_observation:
        return rule
    # A plain table's last row stands in for the final observation, unless the rule then finds nothing.
    if "autoreset" in episodes.origin or not any(rule(episode.ending) for episode in episodes):
        raise InputError(
            f'The failure rule "{rule.expression}" reads the observation after the last step, which the log '
            "does not hold. Log it, pass `env` so that it is recomputed, or use terminated, length or return."
        )
    return rule

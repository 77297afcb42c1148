"""Selects a table's schema: a library's own if the table has its format, and otherwise by column names."""

from whyrl.core.episode import Origin
from whyrl.core.errors import InputError
from whyrl.io.readers.options import ReadOptions, format_column_option
from whyrl.io.readers.registry import iterate_readers
from whyrl.io.readers.roles import infer_roles, resolve_stated_roles
from whyrl.io.readers.streams import flatten_environment_axis
from whyrl.io.readers.table import RECORD_COLUMN, Schema, StepTable, format_names

_REPORTED_ROLES = ("observation", "action", "reward", "seed", "mask")


def resolve_schema(table: StepTable, options: ReadOptions) -> Schema:
    """Return the schema of `table`. The roles in `options.columns` override those of the format."""
    schema = _find_library_schema(table, options)
    stated = resolve_stated_roles(table, options.columns)
    if schema is None:
        schema = Schema(None, infer_roles(table, stated))
    else:
        unsupported = ["autoreset", "row_order"]
        if not schema.accepts_split:
            unsupported.append("split")
        options.reject_options(f"{schema.library}'s format determines the episodes", *unsupported)
        table.assumptions.insert(0, f"The log is in {schema.library}'s format.")
        _override_roles(schema, stated)
    roles = {role: names for role, names in schema.roles.items() if names}
    schema.roles = roles
    for role in ("action", "observation"):
        if role not in roles:
            names = [name for name in table.columns if not name.startswith("@")]
            raise InputError(
                f"{table.name} has no {role} among {format_names(names, 22)}. Name it with "
                f"{format_column_option(role)}."
            )
    _require_distinct_columns(table, roles)
    if schema.library is None:
        flatten_environment_axis(table, roles)
        if RECORD_COLUMN in table.columns and "episode" not in (*roles, *stated):
            roles["episode"] = [RECORD_COLUMN]
    for role in _REPORTED_ROLES:
        if role in roles:
            table.assumptions.append(f"The {role} is {format_names(roles[role])}.")
    if "reward" not in roles:
        table.assumptions.append("There is no reward column, so rewards are zero.")
    return schema


def _find_library_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    for _, reader in iterate_readers("build_schema"):
        if schema := reader.build_schema(table, options):
            return schema
    return None


def _override_roles(schema: Schema, stated: dict[str, list[str]]) -> None:
    stated_names = {name for names in stated.values() for name in names}
    if "observation" in stated and "next_observation" not in stated:
        pairs = dict(zip(schema.roles["observation"], schema.roles.get("next_observation", ()), strict=False))
        next_names = [pairs.get(name, "") for name in stated["observation"]]
        schema.roles["next_observation"] = next_names if all(next_names) else []
        schema.origin = Origin()
    for role, names in schema.roles.items():
        if role not in stated:
            schema.roles[role] = [name for name in names if name not in stated_names]
        if schema.roles[role] != names or role in stated:
            schema.role_spaces.pop(role, None)
    schema.roles |= stated


def _require_distinct_columns(table: StepTable, roles: dict[str, list[str]]) -> None:
    """Raise InputError for a column in two roles. Only a time may also be another role's column."""
    column_roles: dict[str, str] = {}
    for role, names in roles.items():
        for name in names if role != "time" else ():
            if column_roles.setdefault(name, role) != role:
                raise InputError(
                    f"In {table.name}, {name} cannot be both the {column_roles[name]} and the {role}. "
                    "Change `columns`."
                )
    if "time" in roles and column_roles.get(roles["time"][0]) not in (None, "episode", "step"):
        table.columns["@time"] = table.columns[roles["time"][0]]
        roles["time"] = ["@time"]

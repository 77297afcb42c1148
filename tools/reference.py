"""Write docs/reference.md from the command line's options and the public names' signatures and docstrings."""

import inspect
import re
from annotationlib import Format, get_annotations
from pathlib import Path

import click

import whyrl
from whyrl.cli import main
from whyrl.workflows.agent_source import AgentLoadOptions
from whyrl.workflows.options import LoadOptions, SimulatorOptions

PAGE = Path(__file__).parents[1] / "docs/reference.md"
PARAMETER_HEADER = ("Parameter", "Type", "Default", "Description")
#: For each group of shared keywords, the class that receives them and defines their defaults.
OPTION_CONSUMERS = {SimulatorOptions: whyrl.Simulator, LoadOptions: AgentLoadOptions}
#: The groups behind each `**options` annotation.
OPTION_GROUPS = {
    "Unpack[SimulatorOptions]": [SimulatorOptions],
    "Unpack[LoadOptions]": [LoadOptions],
    "Unpack[RunOptions]": [SimulatorOptions, LoadOptions],
}
#: Options that at least this many commands share are listed once.
MIN_SHARING_COMMANDS = 7
SECTION_TITLE = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n", re.MULTILINE)


def parse_docstring(value):
    """Return the text before the first section of a Google-style docstring, and each section by title."""
    summary, *parts = SECTION_TITLE.split(inspect.cleandoc(value.__doc__ or ""))
    sections = {}
    for title, text in zip(parts[::2], parts[1::2], strict=True):
        body, *trailing_text = re.split(r"\n(?=\S)", text, maxsplit=1)
        sections[title] = body
        summary = "\n\n".join([summary.strip(), *trailing_text])
    return summary.strip(), sections


def parse_entries(section):
    """Return the description of each name in a section. One entry can describe several names."""
    descriptions = {}
    for entry in re.split(r"\n(?= {4}\S)", section):
        names, _, description = entry.partition(":")
        for name in names.split(","):
            descriptions[name.strip(" *\n")] = " ".join(description.split())
    descriptions.pop("", None)
    return descriptions


def collect_descriptions(value):
    """Return the description of each parameter and attribute of `value`, with those that it inherits."""
    owners = [value]
    if inspect.isclass(value):
        bases = [base for base in reversed(value.__mro__) if base.__module__.startswith("whyrl")]
        owners = [owner for base in bases for owner in (base, base.__init__)]
    descriptions = {}
    for owner in owners:
        _, sections = parse_docstring(owner)
        for title in ("Attributes", "Args"):
            descriptions |= parse_entries(sections.get(title, ""))
    return descriptions


def get_parameters(value):
    """Return the parameters of a function or of a constructor that whyrl defines, without `self`."""
    if inspect.isclass(value):
        if inspect.isabstract(value) or not inspect.isfunction(value.__init__):
            return []
        value = value.__init__
    parameters = inspect.signature(value, annotation_format=Format.STRING).parameters.values()
    return [parameter for parameter in parameters if parameter.name not in ("self", "cls")]


def format_table(header, rows):
    lines = [header, ["---"] * len(header)]
    lines += [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_name(parameter):
    prefixes = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
    return prefixes.get(parameter.kind, "") + parameter.name


def format_default(parameter):
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return ""
    if parameter.default is parameter.empty:
        return "required"
    if repr(parameter.default) == "<factory>":  # a dataclass field with a default_factory
        return "empty"
    return f"`{getattr(parameter.default, '__name__', None) or repr(parameter.default)}`"


def format_call(name, parameters):
    """Return, for example, "record(agent, env, *, workers)"."""
    names = [format_name(parameter) for parameter in parameters]
    kinds = [parameter.kind for parameter in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        names.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    return f"{name}({', '.join(names)})"


def format_parameter_table(parameters, descriptions):
    rows = []
    for parameter in parameters:
        annotation = "" if parameter.annotation is parameter.empty else f"`{parameter.annotation}`"
        description = descriptions.get(parameter.name, "")
        if groups := OPTION_GROUPS.get(parameter.annotation):
            annotation = ", ".join(f"[{group.__name__}](#{group.__name__.lower()})" for group in groups)
        rows.append([f"`{format_name(parameter)}`", annotation, format_default(parameter), description])
    return format_table(PARAMETER_HEADER, rows)


def format_callable(name, value):
    """Return the Markdown blocks for a function, a method or a constructor."""
    summary, sections = parse_docstring(value)
    parameters = get_parameters(value)
    descriptions = collect_descriptions(value)
    blocks = [f"`{format_call(name, parameters)}`"] if parameters or inspect.isfunction(value) else []
    blocks.append(summary)
    if parameters:
        blocks.append(format_parameter_table(parameters, descriptions))
    attribute_names = descriptions.keys() - {parameter.name for parameter in parameters}
    if inspect.isclass(value) and attribute_names:
        rows = [[f"`{key}`", text] for key, text in descriptions.items() if key in attribute_names]
        blocks.append(format_table(("Attribute", "Description"), rows))
    for title in ("Returns", "Yields", "Raises"):
        if title in sections:
            blocks.append(f"**{title}:** {' '.join(sections[title].split())}")
    return blocks


def format_member_table(owner):
    """Return a table of the documented public methods and properties of a class, or None if it has none."""
    rows = []
    for name, member in sorted(vars(owner).items()):
        function = getattr(member, "__func__", None) or getattr(member, "fget", None) or member
        if name.startswith("_") or not inspect.isfunction(function) or not function.__doc__:
            continue
        if not function.__module__.startswith("whyrl"):
            continue
        summary, sections = parse_docstring(function)
        call = name if isinstance(member, property) else format_call(name, get_parameters(function))
        details = [f"`{key}`: {text}" for key, text in parse_entries(sections.get("Args", "")).items()]
        if "Returns" in sections:
            details.append(f"Returns: {sections['Returns']}")
        rows.append([f"`{call}`", "<br>".join([summary, *details])])
    return format_table(("Method or property", "Description"), rows) if rows else None


def format_option_group(group):
    """Return the Markdown blocks for a TypedDict of keywords."""
    annotations = get_annotations(group, format=Format.STRING)
    parameters = [
        parameter.replace(annotation=annotations[parameter.name])
        for parameter in get_parameters(OPTION_CONSUMERS[group])
        if parameter.name in annotations
    ]
    summary, _ = parse_docstring(group)
    return [f"### {group.__name__}", summary, format_parameter_table(parameters, collect_descriptions(group))]


def list_options(command):
    """Return the usage and the help of each option of `command`."""
    context = click.Context(command)
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    return [option.get_help_record(context) for option in options]


def format_option_row(option):
    usage, help_text = option
    description = re.sub(r"  \[[^]]*[<>=][^]]*]$", "", help_text)  # click appends the range of a number
    return [f"`{usage}`", description.replace("*", r"\*")]


def format_commands():
    """Return the Markdown blocks for each command, and then for the options that most of them share."""
    command_names_by_option = {}
    for name, command in main.commands.items():
        for option in list_options(command):
            command_names_by_option.setdefault(option, []).append(name)
    shared = {
        option: names
        for option, names in command_names_by_option.items()
        if len(names) >= MIN_SHARING_COMMANDS
    }
    blocks = ["## Commands", inspect.cleandoc(main.help).split("\n\n", 1)[1]]
    for name, command in main.commands.items():
        arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
        usage = " ".join(["whyrl", name, *(argument.human_readable_name for argument in arguments)])
        blocks += [f"### `{usage}`", f"{command.help} It also takes [shared options](#shared-options)."]
        for argument in arguments:
            if isinstance(argument.type, click.Choice):
                blocks.append(f"{argument.human_readable_name} is one of {', '.join(argument.type.choices)}.")
        rows = [format_option_row(option) for option in list_options(command) if option not in shared]
        blocks.append(format_table(("Option", "Description"), rows))
    rows = []
    for option, names in shared.items():
        excluded_names = [name for name in main.commands if name not in names]
        scope = f"all but {', '.join(excluded_names)}" if excluded_names else "all"
        rows.append([*format_option_row(option), scope])
    return [*blocks, "### Shared options", format_table(("Option", "Description", "Commands"), rows)]


def render_page():
    """Return the text of docs/reference.md."""
    values = {name: getattr(whyrl, name) for name in sorted(whyrl.__all__, key=str.lower)}
    blocks = [
        "# Reference",
        "The [commands](#commands), Python [functions](#functions), their "
        "[shared keywords](#shared-keywords) and the [classes](#classes). "
        "`python tools/reference.py` writes this page from the source.",
        *format_commands(),
        "## Functions",
    ]
    for name, value in values.items():
        if not inspect.isclass(value):
            blocks += [f"### whyrl.{name}", *format_callable(name, value)]
    blocks.append("## Shared keywords")
    for group in OPTION_CONSUMERS:
        blocks += format_option_group(group)
    blocks.append("## Classes")
    for name, value in values.items():
        if inspect.isclass(value):
            blocks += [f"### whyrl.{name}", *format_callable(name, value), format_member_table(value)]
    return "\n\n".join(block for block in blocks if block) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")

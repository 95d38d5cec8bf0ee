"""Writes docs/reference/api.md from the docstrings. Run it in the root, where griffe2md finds its options."""

import re
import textwrap
from pathlib import Path
from typing import TypeAlias

import griffe
import griffe2md  # type: ignore[import-untyped]

import executorch_go

Entry: TypeAlias = griffe.Object | griffe.Alias

PAGE = Path("docs/reference/api.md")
# Its code blocks are signatures, which fmt:off keeps ruff from formatting as calls.
HEADER = """\
<!-- `make reference` writes this page from the docstrings. Edit those, not this. -->
<!-- fmt:off -->

# API reference"""
MAIN, DATA, COMPATIBLE = "Models and tools", "Data files", "ExecuTorch's loaders"
# The sections of the names that come from these private modules.
SECTION_OF = {"_files": DATA, "_layout": DATA, "_compat": COMPATIBLE, "_install": COMPATIBLE}
WIDTH = 100
LONGEST_DEFAULT = 20
TEMPLATES = griffe2md.prepare_env()


def options() -> griffe2md.ConfigDict:
    found = griffe2md.load_config()
    if found is None:
        raise SystemExit("run this in the repository's root")
    return found


def load_package() -> Entry:
    return griffe.load(
        "executorch_go",
        search_paths=["python"],
        allow_inspection=False,
        docstring_parser="google",
        docstring_options=options()["docstring_options"],
    )


def public_names(package: Entry) -> dict[str, list[Entry]]:
    """Everything that the page describes, by section. Each entry has the path that users know it by."""
    sections: dict[str, list[Entry]] = {MAIN: [], DATA: [], COMPATIBLE: []}
    # The package computes its __all__, so that cannot be read from the source.
    for name in vars(executorch_go)["__all__"]:
        entry = package[name]
        sections[SECTION_OF.get(entry.canonical_path.split(".")[1], MAIN)].append(entry)
    for entries in sections.values():
        entries.sort(key=lambda entry: (entry.is_class, entry.name.lstrip("_").lower()))
    for module in (package["runtime"], package["testing"]):
        sections[module.path] = [module, *(module[name] for name in module.exports if not module[name].is_alias)]
    # Tests do not import this class. They get its instance by the fixture's name.
    fixture = package["_pytest_plugin.PteRegression"]
    fixture.name, fixture.parent = "pte_regression", None
    sections["The pytest plugin"] = [fixture]
    return sections


def public_members(entry: Entry, public: set[str]) -> list[Entry]:
    """A class's own members, and those that it has from a private base. `public` holds canonical paths."""
    if not entry.is_class:
        return []
    return [
        member
        for name, member in entry.all_members.items()
        if not name.startswith("_") and not (member.inherited and member.canonical_path.rpartition(".")[0] in public)
    ]


def has_constructor(entry: Entry) -> bool:
    """Users construct only the classes whose docstrings have arguments."""
    sections = entry.docstring.parsed if entry.docstring else []
    return any(isinstance(section, griffe.DocstringSectionParameters) for section in sections)


def anchor(heading: str) -> str:
    return "#" + re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower()


def spell_out_defaults(entry: Entry) -> None:
    """A signature would otherwise show the name of a private constant."""
    function = entry.final_target if isinstance(entry, griffe.Alias) else entry
    if not isinstance(function, griffe.Function):
        return
    for parameter in function.parameters:
        default = parameter.default
        if isinstance(default, griffe.Expr) and default.canonical_name.isupper():
            constant = entry.modules_collection[default.canonical_path]
            if constant.parent.is_module:
                parameter.default = constant.value if len(str(constant.value)) <= LONGEST_DEFAULT else "..."


def render(entry: Entry, public: set[str]) -> str:
    spell_out_defaults(entry)
    config = options()
    config["members"] = sorted(member.name for member in public_members(entry, public) if member.docstring)
    # An empty list of members would otherwise select all inherited ones.
    config["inherited_members"] = bool(config["members"])
    config["merge_init_into_class"] = has_constructor(entry)
    config["show_root_heading"] = not entry.is_module
    template = TEMPLATES.get_template(f"{entry.kind.value}.md.jinja")
    return str(template.render(griffe2md.prepare_context(entry, config)))


def tidied(text: str, entries: list[Entry]) -> str:
    """Makes griffe2md's Markdown readable on a code host."""
    # It links each type to where that is defined, which is a private module or not on this page.
    anchors = {entry.canonical_path: anchor(entry.path) for entry in entries}
    anchors["Error"] = anchor("executorch_go.Error")

    def relinked(link: re.Match[str]) -> str:
        return f"[{link[1]}]({anchors[link[2]]})" if link[2] in anchors else link[1]

    text = re.sub(r"\[([\w*]+)\]\(#([\w.]+)\)", relinked, text)
    # The stars of *args and **kwargs would mix with those of bold type.
    text = re.sub(r"(?m)^- \*\*(\**\w+)\*\*", r"- **`\1`**", text)
    text = re.sub(r"(?<=```python\n).*", lambda line: textwrap.fill(line[0], WIDTH, subsequent_indent="    "), text)
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"


def page() -> str:
    package = load_package()
    sections = public_names(package)
    entries = [entry for section in sections.values() for entry in section]
    public = {entry.canonical_path for entry in entries}

    contents = ["| Section | Names |", "| --- | --- |"]
    body = []
    for title, section in sections.items():
        names = ", ".join(f"[`{entry.name}`]({anchor(entry.path)})" for entry in section if not entry.is_module)
        contents.append(f"| [{title}]({anchor(title)}) | {names} |")
        body += [f"## {title}", *(render(entry, public) for entry in section)]
    return tidied("\n\n".join([HEADER, render(package, public), "\n".join(contents), *body]), entries)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")

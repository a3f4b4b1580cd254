"""Assembles a Compose project into one tree, from its files and what they include and extend."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from packhorse.formats.foreign.compose.merging import TAGS, merged, with_mappings
from packhorse.formats.foreign.compose.variables import interpolate, read_env
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.folder import Folder
from packhorse.formats.foreign.importing.report import ImportOptions, ImportReport
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.schema.tree import Node, from_yaml
from packhorse.model.quantities import MIB

_MOST_LINKS = 10  # the longest chain of `include` or `extends`
_MOST_FILES = 100


class Project:
    """A Compose project, merged into `root`. The constructor raises GivenUpError if the files cannot be merged."""

    def __init__(self, documents: Sequence[Node], options: ImportOptions, report: ImportReport) -> None:
        self.options, self._report = options, report
        first = documents[0].file
        self._folders = dict.fromkeys((each.file for each in documents), Folder.of(first))
        self._loaded: dict[Path, Node] = {}
        self._included: set[Path] = set()
        given = {**os.environ, **options.variables}
        self._variables = dict.fromkeys(self._folders, self._with_dot_env(first, given))
        whole = Node({}, 1, first)
        for each in documents:
            whole = merged(whole, self._with_includes(each, 0))
        self.root = self._entry(Node(whole.value, 1, first))

    def folder_of(self, source: Entry) -> Folder:
        """Return the folder of the file that `source` is written in, since its paths start there."""
        return self._folders[source.node.file]

    def variables_of(self, source: Entry) -> Mapping[str, str]:
        """Return the variables of the file that `source` is written in.

        An included file has its own .env, which the including file's variables override.
        """
        return self._variables[source.node.file]

    @property
    def included_files(self) -> Collection[Path]:
        """The files that the project includes or extends."""
        return self._loaded

    def _entry(self, node: Node) -> Entry:
        return Entry(node, self._report, lambda text, file: interpolate(text, self._variables[file]))

    def _with_dot_env(self, file: str, given: Mapping[str, str]) -> Mapping[str, str]:
        folder = self._folders[file]
        try:
            # `.env` may be a virtual environment
            is_there = folder.has(".env") and not folder.absolute(".env").is_dir()
            return {**read_env(folder.text(".env", MIB), given), **given} if is_there else given
        except ValueError as error:
            Entry(Node(None, None, file), self._report).give_up(f"its .env cannot be used: {error}")

    def _with_includes(self, document: Node, links: int) -> Node:
        entry, whole = self._entry(document), Node({}, 1, document.file)
        for include in entry["include"]:
            if (
                not include.is_text
                and (other := next((f for f in include.fields() if f.key != "path"), None)) is not None
            ):
                other.give_up("an included file is read from its own folder, with this one's variables; remove this")
            for path in (include if include.is_text else include["path"]).one_or_more():
                found, included = self._load(path, links)
                if found not in self._included:
                    self._included.add(found)
                    self._variables[included.file] = self._with_dot_env(included.file, self.variables_of(path))
                    whole = merged(whole, self._with_includes(included, links + 1))
        services = {each.key: self._extended(each, entry, 0) for each in entry["services"].fields()}
        own = {each.key: each.node for each in entry.fields() if each.key != "include"}
        own["services"] = Node(services, entry["services"].node.line, document.file)
        return merged(whole, Node(own, 1, document.file))

    def _extended(self, service: Entry, document: Entry, links: int) -> Node:
        if not (source := service["extends"]):
            return with_mappings(service.node)
        name = source if source.is_text else source["service"]
        if not source.is_text and source["file"]:
            document = self._entry(self._load(source["file"], links)[1])
        if not (base := document["services"][name.required()]).is_given or links >= _MOST_LINKS:
            name.give_up(f"there is no service {name.text()} to extend, or it extends this one")
        own = {each.key: each.node for each in service.fields() if each.key != "extends"}
        return merged(
            self._extended(base, document, links + 1), with_mappings(Node(own, service.node.line, service.node.file))
        )

    def _load(self, source: Entry, links: int) -> tuple[Path, Node]:
        folder = self.folder_of(source)
        path = source.parsed(folder.path, Path())
        if links >= _MOST_LINKS or len(self._loaded) >= _MOST_FILES:
            source.give_up(f"at most {_MOST_FILES} files, {_MOST_LINKS} deep, can be brought in")
        if path not in self._loaded:
            name = os.path.normpath(Path(source.node.file).parent / source.text())
            try:
                documents, problems = from_yaml(source.parsed(lambda text: folder.text(text, MIB), ""), TAGS)
                if problems or len(documents) != 1:
                    raise InvalidInputError(problems)
            except InvalidInputError as error:
                self._report.refusals += error.in_file(name).problems
                source.give_up(f"{name} is not a Compose file that can be read")
            self._folders[name], self._loaded[path] = folder.beside(path), documents[0].in_file(name)
            self._variables[name] = self.variables_of(source)
        return path, self._loaded[path]

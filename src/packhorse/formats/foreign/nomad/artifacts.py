"""Converts a task's `artifact` blocks."""

import posixpath
import re
from urllib.parse import parse_qsl, urlencode

from packhorse.formats.foreign.importing.data import overlap
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Program
from packhorse.formats.foreign.nomad.runtime import SCRATCH, Runtime

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".zip")
_OPTIONS = ("checksum", "archive")
_PLAIN_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def read_artifacts(builder: JobBuilder, program: Program, runtime: Runtime) -> None:
    """Add the task's artifacts. Call this after its other files are added, as nothing can lie inside an artifact."""
    for artifact in program.source["artifact"].one_or_more():
        url, options = _url(artifact, runtime)
        path, name = runtime.own_path(artifact["destination"], "local"), posixpath.basename(url.partition("?")[0])
        is_archive = options["archive"] != "false" if "archive" in options else name.endswith(_ARCHIVES)
        if artifact["mode"].choice(("any", "file", "dir"), "any") != "file" and not is_archive:
            path = posixpath.normpath(posixpath.join(path, name))
        elif path == "." or any(overlap(runtime.inside(path), other) for other in builder.data.paths):
            wanted, path = path, f"artifact-{len(builder.data.artifacts) + 1}"
            artifact.assume(f"it is unpacked into {runtime.inside(path)}, since other files are in {wanted}")
            _move_program(builder, program, runtime, wanted, path)
        kind, _, checksum = options.get("checksum", "").partition(":")
        if kind != "sha256":
            artifact.assume("the download is not verified; add a checksum of the kind sha256")
        found = {"url": url, "sha256": checksum if kind == "sha256" else "unchecked"}
        whole = {"unpack": False} if options.get("archive") == "false" else {}
        builder.data.add_artifact(runtime.inside(path), found | whole, artifact)
        _find_program(program, path, is_archive=is_archive)


def _url(artifact: Entry, runtime: Runtime) -> tuple[str, dict[str, str]]:
    """Return the URL, and the options for Nomad's downloader, which are removed from the URL's query."""
    if not re.match(r"https?://(?!.*\.git(\?|$))", text := runtime.static_text(artifact["source"])):
        artifact["source"].give_up("Packhorse downloads only over HTTP; give the URL of an archive")
    address, _, query = text.partition("?")
    fields = dict(parse_qsl(query))
    options = {key: fields.pop(key) for key in _OPTIONS if key in fields}
    url = f"{address}?{urlencode(fields)}".rstrip("?") if options else text
    return url, options | {key: each.text() for key in _OPTIONS if (each := artifact["options"][key])}


def _move_program(builder: JobBuilder, program: Program, runtime: Runtime, old: str, new: str) -> None:
    """Update the program's path if it was in the artifact's old directory, and is not a file that stays there."""
    own = posixpath.normpath("".join(program.entrypoint[:1]).removeprefix(SCRATCH).lstrip("/"))
    if own.startswith(f"{old}/") and runtime.inside(own) not in builder.data.paths:
        program.entrypoint[0] = runtime.inside(new + own.removeprefix(old))


def _find_program(program: Program, path: str, *, is_archive: bool) -> None:
    """Let a bare command be found among the task's downloads, where Nomad looks first."""
    if program.image or "/" in program.entrypoint[0]:
        return
    if is_archive:
        program.env["PATH"] = f"{SCRATCH}/{path}:{program.env.get('PATH', _PLAIN_PATH)}"
    elif posixpath.basename(path) == program.entrypoint[0]:
        program.entrypoint[0] = f"./{path}"

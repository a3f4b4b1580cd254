"""One service as a job: what it runs, and with what."""

import contextlib
import re
import shlex

from packhorse.formats.foreign.compose.configs import read_configs
from packhorse.formats.foreign.compose.deploy import read_deploy
from packhorse.formats.foreign.compose.network import read_network
from packhorse.formats.foreign.compose.project import Project
from packhorse.formats.foreign.compose.variables import read_env
from packhorse.formats.foreign.compose.volumes import read_volumes
from packhorse.formats.foreign.importing.checks import docker_test, patient, timed
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Program
from packhorse.formats.foreign.importing.report import GivenUpError
from packhorse.model.quantities import MIB, format_duration

_SWARM_FACTS = {
    "Node.Hostname": "${PACKHORSE_MACHINE}",
    "Node.ID": "${PACKHORSE_MACHINE}",
    "Service.Name": "${PACKHORSE_JOB}",
    "Task.Name": "${PACKHORSE_JOB}.${PACKHORSE_TASK}",
    "Task.Slot": "${PACKHORSE_TASK}",
}


def read_service(service: Entry, project: Project, *, must_finish: bool) -> JobBuilder:
    draft = JobBuilder(service.key, service)
    draft.programs = [main := Program("main", service, image=service["image"].text())]
    if service["build"] and not main.image:
        service["build"].refuse("Packhorse builds no images; build and push this one, and name it with `image`")
    elif not main.image:
        service["image"].refuse("this is required")
    else:
        service["build"].drop("Packhorse builds no images, so this one must have been pushed")
    _read_kind(draft, service, must_finish=must_finish)
    _read_environment(draft, service, project)
    main.entrypoint, main.args = _words(service["entrypoint"]), _words(service["command"])
    main.user = service["user"].text()
    if service["entrypoint"].is_given and not any(main.entrypoint):  # which turns the image's off
        main.entrypoint, main.args = main.args, []
    main.keep_literal(draft.ports.variables)
    draft.set_workdir(main, service["working_dir"])
    read_deploy(draft, service, project.options)
    read_network(draft, service)
    read_volumes(draft, service, project)
    read_configs(draft, service, project)
    _read_health(draft, service["healthcheck"])
    _read_powers(draft, service)
    if service["stop_grace_period"]:
        draft.set("stop_grace", format_duration(service["stop_grace_period"].seconds()))
    return draft


def _words(source: Entry) -> list[str]:
    """Text is split as a shell would, but no shell runs it."""
    try:
        return shlex.split(source.text()) if source.is_text else source.texts()
    except ValueError as error:
        source.give_up(f"{str(error).lower()}; mend it, or write a list of words")


def _read_kind(draft: JobBuilder, service: Entry, *, must_finish: bool) -> None:
    deploy = service["deploy"]
    mode = deploy["mode"].choice(("replicated", "global", "replicated-job", "global-job"), "replicated")
    source = deploy["restart_policy"]["condition"] or service["restart"]
    restart, _, tries = source.text().partition(":")
    serves = any(service[each] for each in ("healthcheck", "ports", "expose"))
    if mode == "global-job":
        deploy["mode"].refuse(
            "Packhorse has no batch job for every machine; use replicated-job with max_replicas_per_node"
        )
    elif mode == "global":
        draft.set("kind", "system")
    elif must_finish or mode == "replicated-job" or (restart in ("no", "none", "false") and not serves):
        draft.set("kind", "batch")
        if restart == "on-failure":
            usual = int(tries) if re.fullmatch("[0-9]{1,4}", tries) else 100
            draft.set("retries", deploy["restart_policy"]["max_attempts"].number(usual), source)
        source.assume(f"a batch job, which runs to its end with {draft.get('retries', 'no')} retries")
    elif restart not in ("always", "unless-stopped", "any"):
        way = "" if serves else '; `restart: "no"` would make it a batch job'
        source.assume(f"a service, which is restarted whenever it exits{way}")


def _read_environment(draft: JobBuilder, service: Entry, project: Project) -> None:
    for each in service["env_file"].one_or_more():
        source, folder = each if each.is_text else each["path"], project.folder_of(each)
        if each.is_text or each["required"].flag(default=True) or folder.has(source.required()):
            is_raw = not each.is_text and each["format"].text() == "raw"
            for name, value in _env_file(source, project, is_raw=is_raw).items():
                draft.set_variable(draft.main, name, value, source)
    for each in service["environment"].fields():
        if each.is_given:
            with contextlib.suppress(GivenUpError):  # so that every variable that is not set is told at once
                draft.set_variable(draft.main, each.key, _with_facts(each), each)
        elif each.key in project.variables_of(each):
            draft.set_variable(draft.main, each.key, project.variables_of(each)[each.key], each)
        else:
            each.assume(f"{each.key} is not set, as it is not here")
    draft.ports.variables = draft.variables


def _env_file(source: Entry, project: Project, *, is_raw: bool) -> dict[str, str]:
    def read(name: str) -> dict[str, str]:
        text = project.folder_of(source).text(name, MIB)
        if is_raw:
            return dict(re.findall(r"(?m)^([^#=\n]+)=(.*)", text))
        return read_env(text, project.variables_of(source))

    return source.parsed(read, {})


def _with_facts(source: Entry) -> str:
    def fact(match: re.Match[str]) -> str:
        if match[1] not in _SWARM_FACTS:
            source.give_up(f"Packhorse has nothing for {match[0]}; see what a task sees in docs/reference/job-file.md")
        source.assume(f"{_SWARM_FACTS[match[1]]} for {match[0]}" + ", counting from 0" * (match[1] == "Task.Slot"))
        return _SWARM_FACTS[match[1]]

    return re.sub(r"\{\{ ?\.((?:Node|Service|Task)\.[\w.]+) ?\}\}", fact, source.text())


def _read_health(draft: JobBuilder, source: Entry) -> None:
    if source["disable"].flag():
        source.skip()
    elif source and not source["test"]:
        source.drop("an image's own HEALTHCHECK is not used; give it as `test`")
    elif probe := docker_test(source["test"], draft.variables):
        interval_s, timeout_s = (source[key].seconds() or 30 for key in ("interval", "timeout"))
        check = timed(probe, interval_s, timeout_s, source["retries"].number() or 3)
        draft.set("health", patient(check, source["start_period"].seconds()), source)


def _read_powers(draft: JobBuilder, service: Entry) -> None:
    if service["privileged"].flag():
        draft.ask_of_host("privileged", True, service["privileged"])
        service.skip("devices", "cap_add")
    elif service["devices"]:
        service["devices"].refuse("only a privileged container gets the machine's devices; add `privileged: true`")
    if (runtime := service["runtime"].text()) == "nvidia":
        if not draft.get("resources.gpu"):
            service["runtime"].refuse("a task gets only the GPUs that it asks for; reserve them under `deploy`")
    elif runtime != "runc":
        draft.set("container.runtime", runtime, service["runtime"])
    if service["stop_signal"].text("SIGTERM") not in ("SIGTERM", "TERM", "15"):
        service["stop_signal"].drop("a task gets its image's STOPSIGNAL, or else SIGTERM")

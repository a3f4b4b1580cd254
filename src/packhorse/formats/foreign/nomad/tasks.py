"""Converts the tasks of a Nomad group into the parts of one Packhorse task."""

import contextlib
import re

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Program
from packhorse.formats.foreign.importing.report import GivenUpError
from packhorse.formats.foreign.nomad.runtime import Runtime
from packhorse.model.parts import PartRole

_CONTAINER_DRIVERS = ("docker", "podman", "containerd-driver")
_PROCESS_DRIVERS = ("exec", "exec2", "raw_exec", "java")


def programs_of(builder: JobBuilder, tasks: list[Entry]) -> list[Program]:
    """Return a program for each of the group's tasks, in the order that they start."""
    first, steps, plain, last = (list[Program]() for _ in range(4))
    for task in tasks:
        lifecycle = task["lifecycle"]
        hook, stays = lifecycle["hook"].choice(("", "prestart", "poststart", "poststop")), lifecycle["sidecar"].flag()
        if hook == "poststop" or (hook == "poststart" and not stays):
            lifecycle["hook"].give_up(
                f"Packhorse has no {hook} step; make it a batch job with `after`, or end the command with it"
            )
        if hook == "poststart":
            lifecycle["hook"].assume("it starts just before the main task")
        among = last if hook == "poststart" else plain if not hook else first if stays else steps
        among.append(Program(task.key, task, PartRole.INIT if among is steps else PartRole.SIDECAR))
    if not plain:
        builder.source.give_up("a group needs a task that has no lifecycle block")
    leaders = [each for each in plain if each.source["leader"].flag()]
    if builder.kind == "batch" and len(plain) > 1 and not leaders:
        plain[1].source.refuse(
            "a batch task ends with its one main part; mark that `leader`, or give each task a group"
        )
    (main := (leaders or plain)[0]).role = PartRole.MAIN
    return [*first, *steps, *(each for each in plain if each is not main), *last, main]


def in_containers(tasks: list[Entry]) -> bool:
    for task in tasks:
        if (driver := task["driver"].required()) not in _CONTAINER_DRIVERS + _PROCESS_DRIVERS:
            task["driver"].give_up(
                f"the driver {driver} is unknown; run it as a container, or as a command with raw_exec"
            )
    kinds = [each["driver"].text() in _CONTAINER_DRIVERS for each in tasks]
    if len(set(kinds)) > 1:
        odd = tasks[kinds.index(not kinds[0])]
        odd["driver"].give_up("a task's parts are all containers or all processes; move this one to a group of its own")
    return kinds[0]


def env_of(task: Entry) -> list[Entry]:
    return [each for block in task["env"].one_or_more() for each in block.fields()]


def read_variables(builder: JobBuilder, program: Program, runtime: Runtime) -> None:
    for variable in env_of(program.source):
        with contextlib.suppress(GivenUpError):  # continue, so that all unset variables are reported together
            builder.set_variable(program, variable.key, runtime.text(variable), variable)
    runtime.variables = program.env


def refer_to_templates(program: Program, runtime: Runtime) -> None:
    """Expand `env` again, because it can use variables that templates set, just as templates can use `env`."""
    for variable in env_of(program.source):
        if variable.key in runtime.secrets:
            program.env.pop(variable.key, None)
        elif "${" in program.env.get(variable.key, "") and f"${{{variable.key}}}" not in variable.text():
            program.env[variable.key] = runtime.text(variable)


def read_container(builder: JobBuilder, program: Program, runtime: Runtime) -> None:
    config = program.source["config"]
    config["image"].required()
    program.image = re.sub(r"^(docker|https?)://", "", runtime.static_text(config["image"]))
    program.user = program.source["user"].text()
    program.entrypoint = [runtime.text(each) for each in config["entrypoint"].one_or_more()]
    program.args = [runtime.text(each) for each in (*config["command"].one_or_more(), *config["args"])]
    builder.set_workdir(program, config["work_dir"] or config["working_dir"] or config["cwd"])
    if config["privileged"].flag():
        builder.request_host_access("privileged", True, config["privileged"])
    elif config["devices"]:
        config["devices"].refuse("only a privileged container gets the machine's devices; add `privileged = true`")
    if config["runtime"].text() not in ("", "runc", "nvidia"):
        builder.set("container.runtime", config["runtime"].text(), config["runtime"])
    if auth := config["auth"]:
        login = f"{auth['username'].required()}:{auth['password'].required()}"
        builder.data.add_login(f"{builder.name}/login", None if "${" in login else login.encode(), auth)


def read_process(builder: JobBuilder, program: Program, runtime: Runtime) -> None:
    config, driver = program.source["config"], program.source["driver"]
    if driver.text() == "java":
        class_path = ["-cp", runtime.text(config["class_path"])] if config["class_path"] else []
        start = ["-jar", runtime.text(config["jar_path"])] if config["jar_path"] else [config["class"].required()]
        program.entrypoint = ["java", *map(runtime.text, config["jvm_options"]), *class_path, *start]
    else:
        program.entrypoint = [config["command"].required() and runtime.text(config["command"])]
    program.args = [runtime.text(each) for each in config["args"]]
    driver.assume("a process of the namespace's own user, which sees the machine's files")


def pass_built_ins(program: Program, runtime: Runtime, texts: list[str]) -> None:
    """Set the Nomad variables that a program may read for itself: those for ports, and any that its scripts name."""
    named = re.findall(r"\$\{?(NOMAD_\w+)", " ".join([*program.entrypoint, *program.args, *texts]))
    ports = [
        each for each in runtime.built_ins if re.fullmatch(r"NOMAD_PORT_\w+", each) and program.role is PartRole.MAIN
    ]
    for name in (each for each in (*ports, *named) if each in runtime.built_ins):
        program.env.setdefault(name, runtime.built_ins[name])

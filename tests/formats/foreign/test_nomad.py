import pytest

from packhorse.client import ImportOptions
from packhorse.formats.foreign.nomad.document import read_hcl


def nomad(job="", group="", task="", config="", before=""):
    return f"""{before}
job "web" {{
  {job}
  group "g" {{
    {group}
    task "t" {{
      driver = "docker"
      config {{
        image = "web:1"
        {config}
      }}
      {task}
    }}
  }}
}}"""


def block(kind, **fields):
    return f"{kind} {{\n" + "".join(f"{name} = {value}\n" for name, value in fields.items()) + "}\n"


SECRET = block("template", data='"WORD=hunter2 # why"', destination='"secrets/env"', env="true")


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ('"a${1 + 2 * 3}\\n\\"$${b}"', 'a7\n"${b}'),
        ('var.n > 2 && !false ? upper(local.name) : "no"', "X-3"),
        ('join(",", [for k, v in { b = 2, "a" : 1 } : "${k}=${v}" if v != 0])', "a=1,b=2"),
        ('format("%s-%03d", split(".", "a.b")[1], 7)', "b-007"),
        ('"${attr.cpu.arch}/${meta["a-b"]}/${NOMAD_PORT_http}"', "${attr.cpu.arch}/${meta.a-b}/${NOMAD_PORT_http}"),
        ('"${-7 % 3} ${0.1 + 0.2} ${9007199254740993} ${format("%x", 255)}"', "-1 0.3 9007199254740993 ff"),
        ('try(var.none, "other")', "other"),
        ('<<-EOF\n    a "\\n" $${x} $HOME\n      ${local.name}\n    EOF', 'a "\\n" ${x} $HOME\n  x-3\n'),
        ("<<EOF\n%{ for n in range(2) ~}\n${n}%{ if n == 0 }!%{ else }?%{ endif }\n%{ endfor ~}\nEOF", "0!\n1?\n"),
    ],
)
def test_expressions(expression, value):
    text = f'variable "n" {{\n  default = 3\n}}\nlocals {{\n  name = "x-${{var.n}}"\n}}\nit = {expression}'
    assert read_hcl(text, "-", ImportOptions()).plain() == {"it": value}


def test_variables(bench):
    declared = block('variable "tag"') + block('variable "ports"', type="list(string)", default='["a"]')
    dynamic = block('dynamic "port"', for_each="var.ports", labels="[port.value]")[:-2] + "content {}\n}"
    text = nomad(before=declared, group=f"network {{\n{dynamic}\n}}", task=block("env", TAG="var.tag"))
    assert "env.TAG: the variable tag is not set; give --var tag=VALUE" in bench.refusal(text)
    job = bench.job(text, variables={"tag": "1.10", "ports": '["x", "y"]'})
    assert (job["env"]["TAG"], job["ports"]) == ("1.10", {"x": {}, "y": {}})


def test_cpu_is_in_megahertz_and_memory_in_mebibytes(bench):
    assert bench.job(nomad())["resources"] == {"cpu": 0.05, "memory": "300Mi"}
    assert bench.noted("file:5", "assumed: 100 MHz, at 2,000 MHz to a core")
    job = bench.job(nomad(task=block("resources", cpu=1500, memory=256, memory_max=512)), mhz_per_core=3000)
    assert (job["resources"], job["limits"]) == ({"cpu": 0.5, "memory": "256Mi"}, {"memory": "512Mi"})


def test_constraints_of_every_level_apply(bench):
    job = bench.job(
        nomad(
            job='datacenters = ["a", "eu-*"]\n'
            + block("constraint", attribute='"${meta.disk}"', operator='"!="', value='"hdd"'),
            group=block("constraint", distinct_hosts="true") + block("constraint", distinct_property='"${meta.rack}"'),
            task=block("constraint", attribute='"${attr.kernel.version}"', version='"~> 5.10.2"')
            + block("constraint", attribute='"${node.unique.name}"', operator='"regexp"', value='"^(web|api)-.*"'),
        )
    )
    assert job["constraints"] == [
        "zone == a or zone matches eu-*",
        "disk != hdd",
        "kernel.version version >= 5.10.2",
        "kernel.version version < 5.11",
        "machine matches web-* or machine matches api-*",
    ]
    assert (job["max_per_machine"], job["anti_affinity"]) == (1, [{"labels": job["labels"], "within": "rack"}])


def test_affinity_and_spread_are_soft(bench):
    group = "count = 3\n" + block("affinity", attribute='"${node.datacenter}"', value='"b"', weight=-50)
    group += (
        block("spread", attribute='"${meta.row}"')
        + 'spread {\nattribute = "${meta.rack}"\ntarget "r1" { percent = 60 }\n}'
    )
    job = bench.job(nomad(group=group))
    assert (job["preferences"], job["policy"]) == ([{"rule": "zone == b", "weight": -50}], [{"spread": "row"}])
    assert (job["spread"], "constraints" in job) == (dict.fromkeys(("host", "zone", "rack"), "prefer"), False)
    assert bench.noted("spread[1].target: not carried over")


def test_devices(bench):
    rules = block("constraint", attribute='"${device.attr.memory}"', operator='">="', value='"16 GiB"')
    job = bench.job(nomad(task=f'resources {{\ndevice "nvidia/gpu/Tesla T4" {{\ncount = 2\n{rules}}}\n}}'))
    assert job["resources"].items() >= {"gpu": 2, "gpu_model": ["Tesla T4"], "gpu_memory": "16Gi"}.items()


def test_ports_services_and_updates(bench):
    check = block("check", type='"http"', path='"/up"', interval='"5s"', timeout='"1s"')
    job = bench.job(
        nomad(
            job=block("update", max_parallel=3, auto_revert="true"),
            group='network {\nport "http" { to = 80 }\nport "admin" { static = 9000 }\n}\n'
            + block("update", canary=1, min_healthy_time='"1m"')
            + f'service {{\nname = "front"\nport = "http"\n{check}}}',
            config='args = ["--listen=:${NOMAD_PORT_http}", "${NOMAD_ADDR_admin}", "${NOMAD_ALLOC_INDEX}"]',
        )
    )
    assert (job["ports"], job["aliases"]) == ({"http": {"to": 80}, "admin": {"host": 9000}}, ["front"])
    assert job["args"] == [
        "--listen=:${PORT_HTTP}",
        "${PACKHORSE_ADDRESS}:${PACKHORSE_HOST_PORT_ADMIN}",
        "${PACKHORSE_TASK}",
    ]
    assert job["health"] == {"http": "/up", "port": "http", "interval": "5s", "timeout": "1s"}
    assert job["update"] == {
        "max_surge": 1,
        "max_unavailable": 3,
        "canary": 1,
        "promote": "manual",
        "auto_revert": True,
        "soak": "1m",
    }


def test_groups_are_jobs_and_their_tasks_are_parts(bench):
    def task(name, more=""):
        return f'task "{name}" {{\ndriver = "exec"\nconfig {{ command = "/{name}" }}\n{more}}}\n'

    tasks = task("fetch", block("lifecycle", hook='"prestart"') + block("resources", memory=1000))
    tasks += task("work") + task("proxy", block("lifecycle", hook='"prestart"', sidecar="true"))
    periodic = block("periodic", crons='["0 2 * * *"]', prohibit_overlap="true", time_zone='"Europe/Paris"')
    jobs = bench.jobs(
        f'job "night" {{\ntype = "batch"\n{periodic}group "a" {{\n{tasks}}}\ngroup "b" {{\n{task("b")}}}\n}}'
    )
    job = jobs["night-a"]
    assert (list(jobs), job["command"], job["resources"]["memory"]) == (["night-a", "night-b"], ["/work"], "1300Mi")
    assert job["init"] == [{"name": "fetch", "command": ["/fetch"]}]
    assert job["sidecars"] == [{"name": "proxy", "command": ["/proxy"], "early": True}]
    assert job["schedule"] == {"cron": "0 2 * * *", "time_zone": "Europe/Paris", "overlap": "skip"}


def test_templates_become_files_variables_and_secrets(bench):
    bench.write("app.ini", 'job = {{ env "NOMAD_JOB_NAME" }}\n')
    task = block("template", data='file("app.ini")', destination='"local/app.ini"')
    task += SECRET
    task += block("template", data='"P={{ env \\"NOMAD_ALLOC_INDEX\\" }}"', destination='"local/env"', env="true")
    job = bench.job(nomad(task=task, config='volumes = ["local/app.ini:/etc/app.ini"]'))
    assert (job["files"], job["env"]) == ({"/etc/app.ini": "job = web\n"}, {"P": "${PACKHORSE_TASK}"})
    assert (job["secrets"], bench.secrets) == ({"web-word": {"env": "WORD"}}, {"web-word": b"hunter2"})


def test_an_artifact_is_verified_if_its_file_says_how(bench):
    url, checksum = "https://example.com/a.tgz", "ab" * 32
    job = bench.job(nomad(task=block("artifact", source=f'"{url}?checksum=sha256:{checksum}"')))
    assert job["artifacts"] == {"/local": {"url": url, "sha256": checksum}}
    job = bench.job(nomad(task=block("artifact", source='"https://example.com/tool"')))
    assert (job["artifacts"]["/local/tool"]["sha256"], bench.noted("is not verified")) == ("unchecked", True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (nomad().replace('"docker"', '"qemu"'), "file:6: job.web.group.g.task.t.driver: the driver qemu is unknown"),
        (nomad(job='type = "sysbatch"'), "no sysbatch jobs"),
        (nomad(task=block("lifecycle", hook='"poststop"')), "no poststop step"),
        (nomad(task=block("template", data='"{{ with secret \\"a\\" }}"', destination='"a"')), "this has secret"),
        (nomad(task=block("template", data='file("../x")', destination='"a"')), "outside this file's folder"),
        (nomad(task=block("env", A='"${attr.cpu.numcores}"')), "nothing for ${attr.cpu.numcores}"),
        (nomad(task=block("env", A="local.a"), before=block("locals", a="local.a")), "defined by itself"),
        (nomad(task=block("env", A="[for a in range(9999) : [for b in range(9999) : b]]")), "too much working out"),
        (
            nomad(task=SECRET.replace("hunter2", '{{ env \\"NOMAD_ALLOC_INDEX\\" }}')),
            "only once the task has a machine",
        ),
        (nomad(task=SECRET, config='args = ["${WORD}"]'), "WORD is a secret"),
        (nomad(task=SECRET + block("env", URL='"a:${WORD}@b"')), "WORD is a secret"),
        (nomad(config='volumes = ["v:/v"]\nvolume_driver = "pxd"'), "no volumes of the type pxd"),
        (nomad(group="count = = 1"), "file:4: not valid HCL2"),
    ],
    ids=lambda each: each[:30] if "\n" not in each else "",
)
def test_what_would_change_the_meaning_is_refused(bench, text, words):
    assert words in bench.refusal(text)


def test_data_that_lasts_does_not_become_a_directory_that_goes(bench):
    job = bench.job(nomad(config='volumes = ["pg:/pg", "/local/data:/data:ro"]\nvolume_driver = "local"'))
    assert (job["volumes"], job["container"]) == ({"pg": "/pg"}, {"mounts": {"/data": "/local/data"}})


def test_a_variable_has_its_defaults_type_and_one_that_nobody_names_is_noted(bench):
    text = nomad(before=block('variable "on"', default="false"), group="count = var.on == true ? 2 : 1")
    assert bench.job(text, variables={"on": "true", "tga": "1"})["replicas"] == 2
    assert bench.noted("--var tga")

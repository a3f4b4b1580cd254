import { get } from "../api.js";
import { timeChart } from "../charts.js";
import { h, update } from "../dom.js";
import { ago, count, number, percent, RESOURCES } from "../format.js";
import { MachineMap } from "../map.js";
import { bar, card, choice, figures, heading, jobLink, machineLink, meters, quiet, table } from "../widgets.js";

export default function cell({ live, caller }) {
  const isWhole = caller.namespaces === null;
  const totals = isWhole && h("div.totals");
  const map = caller.shows_hosts && new MachineMap(live).element;
  return [
    heading("Cell"),
    totals,
    map,
    card(
      "Queue",
      live.part(async () => ({ ...(await get("/v1/queue")), now: Date.now() }), queue),
    ),
    isWhole &&
      h(
        "div.columns",
        overTime(live, totals),
        card(
          "Machines saved",
          live.part(() => get("/v1/savings"), savings, 10_000),
        ),
      ),
    isWhole &&
      card(
        "Compliance",
        live.part(async () => ({ ...(await get("/v1/compliance")), now: Date.now(), caller }), compliance, 10_000),
      ),
  ];
}

function overTime(live, totals) {
  let span = "1h";
  const draw = (moments) => {
    update(totals, headline(moments.at(-1)));
    return h("div.stack", charts(moments));
  };
  const spans = choice("Span", { "1h": "Hour", "1d": "Day", "7d": "Week" }, span, (chosen) => {
    span = chosen;
    live.refresh();
  });
  return card(
    "Capacity",
    live.part(() => get("/v1/timeline", { span }), draw),
    spans,
  );
}

function headline({ machines, jobs, tasks, pending, capacity, allocated, used, gpus, gpus_allocated }) {
  const { ready = 0, ...others } = machines;
  return figures(
    [
      "Machines ready",
      number(ready),
      Object.entries(others)
        .map(([state, n]) => `${number(n)} ${state}`)
        .join(", "),
    ],
    ["Tasks", number(tasks), `${count(jobs, "job")} in all`],
    ["Waiting", number(pending)],
    ...RESOURCES.map(({ name, field, write }) => [
      `${name} allocated`,
      percent(allocated[field], capacity[field]),
      ready > 0 && `${percent(used[field], capacity[field])} used, of ${write(capacity[field])}`,
    ]),
    gpus > 0 && ["GPUs allocated", percent(gpus_allocated, gpus), `of ${number(gpus)}`],
  );
}

function charts(moments) {
  const times = moments.map((each) => Date.parse(each.at));
  const series = (kind, value) => ({ name: kind, kind, values: moments.map(value) });
  return [
    RESOURCES.map(({ name, field, write }) =>
      timeChart(
        name,
        times,
        ["capacity", "allocated", "used"].map((kind) => series(kind, (each) => each[kind][field])),
        write,
      ),
    ),
    moments.at(-1).gpus > 0 &&
      timeChart(
        "GPUs",
        times,
        [series("capacity", (each) => each.gpus), series("allocated", (each) => each.gpus_allocated)],
        (n) => number(n, 1),
      ),
  ];
}

function queue({ jobs, first, now }) {
  const columns = {
    Job: (each) => jobLink(each.namespace, each.name),
    "#Tasks": (each) => number(each.waiting),
    "#Priority": (each) => each.priority,
    "#Waited": (each) => ago(each.since, now),
    "~Why": (each) => each.reason,
  };
  return [
    table(first, columns, "Nothing is waiting."),
    jobs > first.length && quiet(`These are the first of ${count(jobs, "job")}.`),
  ];
}

function savings({
  ready,
  idle,
  could_be_emptied,
  needed_as_requested,
  needed_as_charged,
  needed_as_suggested,
  complete,
}) {
  const needs = {
    "Ready now": ready,
    "By requests": needed_as_requested,
    "As charged": needed_as_charged,
    "As suggested": needed_as_suggested,
  };
  const most = Math.max(...Object.values(needs));
  return h(
    "div.stack",
    figures(
      ["Saved by measuring", number(Math.max(needed_as_requested - needed_as_charged, 0))],
      ["Idle", number(idle)],
      ["Could be emptied", `${number(could_be_emptied)}${complete ? "" : "+"}`],
    ),
    meters(
      Object.entries(needs).map(([label, n], at) => [
        label,
        bar(most, [n, at ? "allocated" : "capacity"]),
        count(n, "machine"),
      ]),
    ),
    quiet(
      "The last three are how many average machines the running work would fill, by its CPU and memory alone. " +
        "Emptying also keeps to spread, constraints and what may move.",
    ),
  );
}

function compliance({ cpu, memory, now, caller }) {
  const both = Object.entries({ CPU: cpu, Memory: memory });
  const misses = both
    .flatMap(([resource, status]) => status.misses.map((each) => ({ ...each, resource })))
    .sort((a, b) => Date.parse(b.at) - Date.parse(a.at));
  const columns = {
    "#Ago": (each) => ago(each.at, now),
    Machine: (each) => machineLink(each.machine, caller),
    "Short of": (each) => each.resource,
    Job: (each) => jobLink(each.namespace, each.job),
    "~Why": (each) => each.reason,
  };
  return h(
    "div.stack",
    figures(
      ...both.map(([name, { achieved_percent, goal_percent, met, headroom_percent }]) => [
        `${name} achieved`,
        achieved_percent === null ? "none yet" : `${number(achieved_percent, 3)}%`,
        `The goal ${met ? "is" : "is missed. It is"} ${goal_percent}%. ` +
          `Headroom is at ${headroom_percent === 100 ? "" : `${headroom_percent}% of `}its normal size.`,
      ]),
    ),
    both.map(([name, { reason }]) => reason && h("p", `${name}: ${reason}`)),
    table(misses.slice(0, 10), columns, "No machine has been short of what production wanted."),
  );
}

import { getPage } from "../api.js";
import { h } from "../dom.js";
import { clock, words } from "../format.js";
import { badge, field, filters, heading, jobLink, machineLink, pager, select, table } from "../widgets.js";

const OUTCOMES = ["placed", "pending", "preempted", "migrated", "released", "rejected_quota", "rejected_infeasible"];
const SPANS = { "": "Any time", "10m": "Last 10 minutes", "1h": "Last hour", "1d": "Last day", "7d": "Last week" };

export default function decisions({ live, caller, query }) {
  const { namespace, job, task, machine, outcome, from, after } = query;
  const input = (label, name, more) => field(label, h("input", { name, value: query[name] ?? "", size: 12, ...more }));
  const columns = {
    When: (each) => h("time", { datetime: each.at, title: each.at }, clock(each.at)),
    Task: (each) => jobLink(each.namespace, each.job, each.task),
    Outcome: (each) => badge(each.outcome),
    Machine: (each) => machineLink(each.machine ?? each.left, caller),
    "~Reason": (each) => each.reason,
  };
  const list = live.part(
    () =>
      getPage("/v1/history/decisions", {
        namespace,
        job,
        task,
        machine,
        outcome,
        from,
        after,
        newest_first: true,
        limit: 50,
      }),
    (page) => [
      table(
        page.data,
        columns,
        job && !namespace
          ? `No decision matches. If ${job} is not in default, name its namespace.`
          : "No decision matches.",
      ),
      pager(["decisions"], query, page.after),
    ],
    3000,
  );
  return [
    heading("Decisions"),
    filters(
      ["decisions"],
      input("Namespace", "namespace"),
      input("Job", "job"),
      input("Task", "task", { size: 5, inputmode: "numeric", pattern: "[0-9]*" }),
      caller.shows_hosts && input("Machine", "machine"),
      field(
        "Outcome",
        select(
          "outcome",
          { "": "Any", ...Object.fromEntries(OUTCOMES.map((each) => [each, words(each)])) },
          outcome ?? "",
        ),
      ),
      field("When", select("from", SPANS, from ?? "")),
    ),
    h("section.card", list),
  ];
}

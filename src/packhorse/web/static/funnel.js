// Why a task is where it is: from all the machines, filter by filter, to the one that was chosen.

import { h } from "./dom.js";
import { clock, number, words } from "./format.js";
import { badge, bar, machineLink, quiet, table } from "./widgets.js";

export function story(task, caller) {
  const placement = task.decisions.findLast((each) => each.machine);
  const isWaiting = task.filters.length > 0;
  return [
    h("p", task.summary),
    isWaiting
      ? funnel(task.filters, 0, {})
      : placement &&
        funnel(
          placement.filters,
          placement.feasible_count ?? 0,
          placement.narrowed_by,
          machineLink(placement.machine, caller),
        ),
    task.suggestions.map((each) => h("p.warning", each)),
    !isWaiting && placement?.candidates.length > 0 && candidates(placement, caller),
    task.decisions.length > 0 &&
      h(
        "details",
        h("summary", "Its decisions"),
        table(task.decisions.toReversed(), {
          When: (each) => clock(each.at),
          Outcome: (each) => badge(each.outcome),
          "~Reason": (each) => each.reason,
        }),
      ),
  ];
}

function funnel(filters, feasible, narrowed, chosen) {
  const all = filters.reduce((sum, each) => sum + each.removed, feasible);
  let left = all;
  const steps = [
    [all, "machines considered"],
    ...filters.map((each) => [(left -= each.removed), `${number(each.removed)} removed: ${each.reason}`]),
    ...Object.entries(narrowed).map(([wish, kept]) => [kept, `best by ${words(wish)}`]),
    chosen && [1, ["chosen by score: ", chosen], "chosen"],
  ];
  const step = ([machines, text, kind]) =>
    h("li", h("strong", number(machines)), bar(all, [machines, kind ?? "allocated"]), h("span", text));
  return all > 0 && h("ol.funnel", { "aria-label": "Machines left after each step" }, steps.filter(Boolean).map(step));
}

function candidates({ candidates: ranked, policy }, caller) {
  const parts = Object.keys(ranked[0].parts).filter((name) => ranked.some((each) => each.parts[name]));
  const columns = Object.fromEntries(parts.map((name) => [`#${words(name)}`, (each) => number(each.parts[name], 3)]));
  return h(
    "details",
    h("summary", "The runners-up"),
    quiet(`By the policy ${policy}. The lowest score wins.`),
    table(ranked, {
      Machine: (each) => machineLink(each.machine, caller),
      "#Score": (each) => number(each.score, 3),
      ...columns,
    }),
  );
}

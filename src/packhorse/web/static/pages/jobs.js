import { getPage } from "../api.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { badge, field, filters, heading, jobLink, pager, table } from "../widgets.js";

export default function jobs({ live, query }) {
  return [
    heading("Jobs"),
    filters(
      ["jobs"],
      field("Name contains", h("input", { name: "containing", value: query.containing ?? "" })),
      field("Namespace", h("input", { name: "namespace", value: query.namespace ?? "" })),
    ),
    h("section.card", jobList(live, ["jobs"], query)),
  ];
}

export const tally = (counts) =>
  Object.entries(counts)
    .map(([state, n]) => `${number(n)} ${state}`)
    .join(", ") || "no tasks";

export function jobList(live, steps, query) {
  const { namespace, containing, after } = query;
  const columns = {
    Job: (each) => jobLink(each.namespace, each.name),
    State: (each) => badge(each.state),
    Kind: (each) => each.kind,
    "#Priority": (each) => each.priority,
    "#Version": (each) => each.version,
    Tasks: (each) => tally(each.counts),
    "~Note": (each) => each.note,
  };
  const whenEmpty = containing ? "No job has such a name." : "There are no jobs. Run one with `packhorse run FILE`.";
  return live.part(
    () => getPage("/v1/jobs", { namespace, containing, after, limit: 50 }),
    (page) => [table(page.data, columns, whenEmpty), pager(steps, query, page.after)],
  );
}

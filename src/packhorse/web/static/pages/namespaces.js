import { getPage } from "../api.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { heading, link, pager, table } from "../widgets.js";

export default function namespaces({ live, query }) {
  const columns = {
    Namespace: (each) => link(["namespaces", each.name], each.name),
    "#Jobs": (each) => number(each.jobs),
    "#Tasks": (each) => number(each.tasks),
    "#Share of the cell": (each) => `${number(each.share_percent, 1)}%`,
    "#Lately preempted": (each) => number(each.preempted_in_window),
    "#Error rate": (each) => `${number(each.error_rate_percent, 1)}%`,
  };
  const draw = (page) => [
    table(page.data, columns, "This token is for no namespace that exists."),
    pager(["namespaces"], query, page.after),
  ];
  return [
    heading("Namespaces"),
    h(
      "section.card",
      live.part(() => getPage("/v1/namespaces", { after: query.after, limit: 100 }), draw),
    ),
  ];
}

// Charts over time. Shapes are SVG that stretches, and labels are HTML, so they stay legible at any width.

import { h } from "./dom.js";
import { clock } from "./format.js";

/** `series` has `{name, kind, values}`, with a value for each of `times`. The first sets the scale. */
export function timeChart(title, times, series, write) {
  const [first, last] = [times[0], times.at(-1)];
  const top = Math.max(...series.flatMap((each) => each.values), 1);
  const y = (value) => (100 - (97 * value) / top).toFixed(2);
  const line = (values) =>
    last > first
      ? values.map((value, at) => `${((100 * (times[at] - first)) / (last - first)).toFixed(2)},${y(value)}`).join("L")
      : `0,${y(values[0])}L100,${y(values[0])}`;
  const shapes = series.map(({ kind, values }) => [
    h(`path.area.${kind}`, { d: `M0,100L${line(values)}L100,100Z` }),
    h(`path.line.${kind}`, { d: `M${line(values)}` }),
  ]);
  return h(
    "figure.chart",
    h(
      "figcaption",
      h("strong", title),
      series.map(({ name, kind, values }) => h("span.key", h(`i.${kind}`), `${name} ${write(values.at(-1))}`)),
    ),
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" }, shapes),
    axis(first, last),
  );
}

export function axis(first, last) {
  const seconds = last - first < 600_000;
  return h(
    "div.axis",
    [first, (first + last) / 2].map((each) => h("span", last > first && clock(each, { seconds }))),
    h("span", "now"),
  );
}

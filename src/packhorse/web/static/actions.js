// Changes to the cell. Each is first tried on a copy, and its effect shown, before it can be confirmed.

import { h, update } from "./dom.js";
import { count, number } from "./format.js";
import { sentence } from "./live.js";
import { badge, quiet } from "./widgets.js";

const LISTED = 8;

/**
 * `preview()` gives what to show, and `confirm(key)` makes the change. If there are `fields`, the preview is made
 * again whenever they change, and nothing can be confirmed meanwhile.
 */
export function propose({ title, verb, fields, preview, confirm, isGrave, onDone }) {
  const effect = h("div.effect", { "aria-live": "polite" });
  const button = h(`button.${isGrave ? "grave" : "primary"}`, { disabled: true }, verb);
  const cancel = h("button", { type: "button", autofocus: !fields, onclick: () => dialog.close() }, "Cancel");
  const form = h("form.stack", h("h2", title), fields, effect, h("div.controls", button, cancel));
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  const complain = (error) => update(effect, h("p.problem", { role: "alert" }, sentence(error.message)));
  let key, timer;

  async function tryOut() {
    const own = key;
    try {
      const shown = await preview();
      if (own !== key) return;
      update(effect, shown);
      button.disabled = false;
    } catch (error) {
      if (own === key) complain(error);
    }
  }

  function begin(waitMs) {
    clearTimeout(timer);
    key = crypto.getRandomValues(new Uint32Array(4)).join("-");
    button.disabled = true;
    update(effect, quiet(form.checkValidity() ? "Working out the effect…" : "Fill this in to see the effect."));
    if (form.checkValidity()) timer = setTimeout(tryOut, waitMs);
  }

  form.oninput = () => begin(300);
  form.onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    try {
      const result = await confirm(key);
      dialog.close();
      document.getElementById("page").focus({ preventScroll: true }); // the button that led here may become another
      announce(`${title}: done.`);
      onDone(result);
    } catch (error) {
      complain(error);
      button.disabled = false;
    }
  };
  document.body.append(dialog);
  dialog.showModal();
  begin(0);
}

function announce(text) {
  const done = document.getElementById("done");
  done.textContent = text;
  setTimeout(() => done.textContent === text && done.replaceChildren(), 5000);
}

export function forecast({ jobs, others, complete, draining }) {
  const staying = Object.entries(draining).filter(([, tasks]) => tasks);
  return [
    jobs.length ? jobs.slice(0, 50).map(jobForecast) : quiet("No task would start or stop."),
    jobs.length > 50 && quiet(`And ${count(jobs.length - 50, "more job")}.`),
    others.preempted + others.placed > 0 &&
      h(
        "p",
        `In other namespaces, ${count(others.preempted, "task")} would be preempted and ${number(others.placed)} placed.`,
      ),
    staying.map(([machine, tasks]) => h("p.warning", `${machine} would still have ${count(tasks, "task")}.`)),
    !complete && h("p.warning", "This was cut short, and shows only a part of the effect."),
  ];
}

function jobForecast({ namespace, name, change, differences, placed, stopped, unlisted, pending, note }) {
  const some = (items, kind, write) => [
    items.slice(0, LISTED).map((each) => h(`li.${kind}`, write(each))),
    items.length > LISTED && h(`li.${kind}`, `and ${number(items.length - LISTED)} more`),
  ];
  return h(
    "div",
    h("h3", namespace === "default" ? name : `${namespace}/${name}`, " ", change !== "" && badge(change ?? "affected")),
    h(
      "ul.changes",
      differences.map(difference),
      some(stopped, "leaves", (each) => `task ${each.task} leaves ${each.machine}: ${each.reason}`),
      some(placed, "starts", (each) => `task ${each.task} starts on ${each.machine}`),
      unlisted > 0 && h("li", `and ${number(unlisted)} more, too many to list`),
    ),
    note && h("p.warning", pending ? `${count(pending, "task")} would wait: ${note}` : sentence(note)),
  );
}

export function difference({ field, old, new: now }) {
  const written = (value) => h("code", value == null ? "none" : JSON.stringify(value));
  return h("li", `${field}: `, written(old), " → ", written(now));
}

// Follows a task's output.

import { get } from "./api.js";
import { h } from "./dom.js";

const FIRST_BYTES = 32_768;
const MOST_CHARACTERS = 200_000;
const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

/** `wanted()` gives `{task, part}`, and `absence` if there is nothing to read. A new task or part starts it over. */
export function logView(live, path, wanted) {
  const view = h("pre.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" });
  const state = h("p.quiet");
  let [source, cursor, decoder] = [];
  let [isAtEnd, top] = [true, 0]; // as the reader last left it

  async function read() {
    const { task, part, absence } = wanted();
    if (source !== `${task}/${part}`) {
      [source, cursor, decoder] = [`${task}/${part}`, { offset: -FIRST_BYTES }, new TextDecoder()];
      view.replaceChildren();
      isAtEnd = true;
    }
    if (absence) return say(absence);
    const page = await get(`${path}/tasks/${task}/logs`, { ...cursor, part, limit: 4 * FIRST_BYTES });
    if (source !== `${wanted().task}/${wanted().part}`) return; // another was chosen meanwhile
    const data = Uint8Array.from(atob(page.data), (each) => each.charCodeAt(0));
    if (cursor.assignment && cursor.assignment !== page.assignment) append(`\n[placed again, on ${page.machine}]\n`);
    const isBehind = data.length === 4 * FIRST_BYTES;
    cursor = { assignment: page.assignment, offset: isBehind ? -FIRST_BYTES : page.offset + data.length };
    append(
      decoder.decode(data, { stream: true }).replace(TERMINAL_CODES, "") + (isBehind ? "\n[skipping ahead]\n" : ""),
    );
    say(view.textContent ? "" : "It has printed nothing.");
  }

  function say(text) {
    state.textContent = text;
    state.hidden = !text;
    view.hidden = !view.textContent;
  }

  function append(text) {
    if (!text) return;
    view.hidden = false;
    view.append(text);
    if (view.textContent.length > 2 * MOST_CHARACTERS) view.textContent = view.textContent.slice(-MOST_CHARACTERS);
    keepToEnd();
  }

  function keepToEnd() {
    if (isAtEnd) view.scrollTop = view.scrollHeight;
    top = view.scrollTop;
  }

  /** Only scrolling up leaves the end. A narrower window wraps the lines, which moves the end away by itself. */
  view.onscroll = () => {
    isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 30 || (isAtEnd && view.scrollTop >= top);
    top = view.scrollTop;
  };
  new ResizeObserver(keepToEnd).observe(view);
  live.repeat(read, (error) => say(error.message), { everyMs: 1000, yields: false }); // or lines would be skipped
  return [view, state];
}

// Keeps the parts of a page up to date, and asks less often of a master that is busy or slow to answer.

import { shouldGiveWay } from "./api.js";
import { h, update } from "./dom.js";

const SHARE = 30; // a part waits this many times as long as its answer took
const MOST_TURNS = 15; // but no longer than this many of its usual pauses
const TURNS_YIELDED = 4; // that it then lets pass while the master is busy

export class Live {
  #wakers = new Set();
  #cutOff = new Set();
  #refreshes = 0;
  #ended = false;

  /** An element that shows `draw(await load())` for as long as the page is open. What is unchanged is not drawn again. */
  part(load, draw, everyMs = 2000) {
    const element = h("div.part", h("p.quiet", "Loading…"));
    let drawn = "";
    const step = async () => {
      const found = await load();
      const source = JSON.stringify([found, new Date().toDateString()]); // after midnight, times get their dates
      if (source !== drawn) update(element, draw(found));
      drawn = source;
    };
    const fail = (error) => {
      update(element, h("p.problem", sentence(error.message)));
      drawn = "";
    };
    this.repeat(step, fail, { everyMs });
    return element;
  }

  /** The page of one thing. `onLoaded` draws it, and `rest()` adds, once, the parts that load by themselves. */
  subject(title, load, onLoaded, rest) {
    const [top, more] = [h("div.stack"), h("div.stack")];
    const step = async () => {
      update(top, onLoaded(await load()));
      more.hidden = false;
      if (!more.hasChildNodes()) more.append(...rest());
    };
    this.repeat(step, (error) => {
      update(top, h("h1", title), h("p.problem", sentence(error.message)));
      more.hidden = true;
    });
    return [top, more];
  }

  /** One slow answer may be a hiccup, so it takes two in a row to slow it down. */
  async repeat(step, fail, { everyMs = 2000, yields = true } = {}) {
    for (let lastMs = null; !this.#ended;) {
      const [began, refreshes] = [performance.now(), this.#refreshes];
      if (lastMs === null || !document.hidden) await this.#try(step, fail);
      const tookMs = this.#cutOff.has(step) ? 0 : performance.now() - began;
      const mayWait = () => refreshes === this.#refreshes;
      if (mayWait())
        await this.#pause(Math.max(everyMs, Math.min(SHARE * Math.min(tookMs, lastMs ?? 0), MOST_TURNS * everyMs)));
      const turns = yields && !this.#cutOff.has(step) ? TURNS_YIELDED : 0;
      for (let turn = 0; turn < turns && shouldGiveWay() && mayWait(); turn++) await this.#pause(everyMs);
      lastMs = tookMs;
    }
  }

  refresh() {
    this.#refreshes++; // a part that is loading just now loads again
    this.#wakers.forEach((wake) => wake());
  }

  end() {
    this.#ended = true;
    this.refresh();
    showTrouble("");
  }

  /** While the master is away, what was last shown stays, under a warning. */
  async #try(step, fail) {
    try {
      await step();
      if (this.#cutOff.delete(step) && !this.#cutOff.size) showTrouble("");
    } catch (error) {
      if (error.status === undefined) throw error;
      if (this.#ended) return;
      if (![0, 429, 503].includes(error.status)) return fail(error);
      this.#cutOff.add(step);
      showTrouble(`${sentence(error.message)} What you see may be out of date.`);
    }
  }

  #pause(ms) {
    return new Promise((resolve) => {
      const wake = () => {
        clearTimeout(timer);
        this.#wakers.delete(wake);
        resolve();
      };
      const timer = setTimeout(wake, this.#ended ? 0 : ms);
      this.#wakers.add(wake);
    });
  }
}

function showTrouble(text) {
  Object.assign(document.getElementById("trouble"), { textContent: text, hidden: !text });
}

export function sentence(text) {
  return text
    .replace(/^(the|this|there|a|it|no|none) /, (word) => word[0].toUpperCase() + word.slice(1))
    .replace(/\.?$/, ".");
}

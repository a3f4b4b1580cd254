// The map of machines, on one canvas, so that ten thousand cost no more than a picture.

import { get } from "./api.js";
import { h, update } from "./dom.js";
import { arrange, neighbour } from "./map-layout.js";
import { address, card, choice } from "./widgets.js";

const MEASURES = { allocated: "Allocated", used: "Used", stranded: "Stranded" };
const RESOURCES = { cpu: "CPU", memory: "Memory", gpu: "GPU" };
const STATES = ["ready", "closed", "unreachable", "lost"];
const STEPS = [
  [0, "0"],
  [25, "to 25%"],
  [50, "50%"],
  [75, "75%"],
  [100, "100%"],
  [254, "over"],
];
const LACKING = 255;
const SORTED_BELOW = 10; // pixels
const HINT = "Point at a machine, or use the arrow keys. A click or Enter opens it.";

function bytes(base64) {
  const text = atob(base64);
  return new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
}

export class MachineMap {
  #canvas = h("canvas.map", { hidden: true, tabindex: 0, role: "application", "aria-label": "Map of machines" });
  #frame = h("div.pointed", { hidden: true });
  #told = h("p.quiet.told", { "aria-live": "polite" }, "Loading…");
  #legend = h("div.legend");
  #view = { measure: "allocated", resource: "cpu" };
  #tag = "";
  #drawn = ""; // what the picture was made from
  #at = -1; // the tile that is pointed at
  #layout;
  #plan;
  #states;
  #percents;

  constructor(live) {
    const set = (name) => (value) => {
      this.#view[name] = value;
      this.#draw();
    };
    const body = h("div.mapped", this.#canvas, this.#frame, this.#told, this.#legend);
    this.element = card(
      "Machines",
      body,
      choice("Measure", MEASURES, "allocated", set("measure")),
      choice("Resource", RESOURCES, "cpu", set("resource")),
    );
    Object.assign(this.#canvas, {
      onpointermove: (event) => this.#point(this.#tileUnder(event)),
      onpointerleave: () => this.#point(-1),
      onclick: (event) => this.#open(this.#tileUnder(event)),
      onkeydown: (event) => this.#press(event),
    });
    const refit = () => this.#plan?.width !== body.clientWidth && this.#draw();
    new ResizeObserver(() => requestAnimationFrame(refit)).observe(body);
    live.repeat(
      () => this.#load(),
      (error) => update(this.#told, error.message),
    );
  }

  async #load() {
    const found = await get("/v1/machines/map", { known: this.#tag });
    if (found.layout) [this.#tag, this.#layout, this.#plan, this.#at] = [found.tag, found.layout, null, -1];
    const source = JSON.stringify([found.tag, found.states, found.percents, this.#palette()("ink")]);
    if (source === this.#drawn) return;
    this.#drawn = source;
    this.#states = bytes(found.states);
    this.#percents = Object.fromEntries(Object.entries(found.percents).map(([name, text]) => [name, bytes(text)]));
    this.#draw();
  }

  #percent(machine) {
    return this.#percents[`${this.#view.measure}.${this.#view.resource}`]?.[machine] ?? LACKING;
  }

  /** The name of its colour in the style sheet. */
  #shade(machine) {
    const [state, percent] = [this.#states[machine], this.#percent(machine)];
    if (state) return STATES[state];
    return percent === LACKING ? "lacking" : `load-${STEPS.findIndex(([most]) => percent <= most)}`;
  }

  #palette() {
    const style = getComputedStyle(this.#canvas);
    return (name) => style.getPropertyValue(`--${name}`);
  }

  #draw() {
    const width = this.#canvas.parentElement.clientWidth;
    if (!this.#layout || !width) return;
    if (this.#plan?.width !== width) this.#plan = arrange(this.#layout, width);
    const { tiles, labels, height, isNamed } = this.#plan;
    if (tiles[0]?.width < SORTED_BELOW) this.#sortRacks();
    const [colour, { fontFamily }] = [this.#palette(), getComputedStyle(this.#canvas)];
    Object.assign(this.#canvas, {
      width: width * devicePixelRatio,
      height: height * devicePixelRatio,
      hidden: !tiles.length,
    });
    this.#canvas.dataset.machines = tiles.length;
    const pen = this.#canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const write = (text, x, y, ink, font, most) => {
      Object.assign(pen, { fillStyle: colour(ink), font: `${font} ${fontFamily}` });
      pen.fillText(shortened(pen, text, most ?? width), x, y);
    };
    for (const { x, y, text, isZone, most } of labels)
      write(text, x, y, isZone ? "ink" : "quiet", isZone ? "600 13px" : "11px", most);
    for (const [shade, alike] of Map.groupBy(tiles, (tile) => this.#shade(tile.machine))) {
      pen.fillStyle = colour(shade);
      for (const tile of alike) pen.fillRect(tile.x, tile.y, tile.width, tile.height);
    }
    for (const tile of isNamed ? tiles : []) {
      const ink = /lacking|[012]$/.test(this.#shade(tile.machine)) ? "ink" : "paper";
      write(this.#layout.names[tile.machine], tile.x + 8, tile.y + 19, ink, "600 13px", tile.width - 16);
      write(this.#reading(tile.machine), tile.x + 8, tile.y + 37, ink, "12px", tile.width - 16);
    }
    update(this.#legend, tiles.length > 0 && legend());
    this.#showPointed();
  }

  /** The frame lies over the picture, so pointing draws nothing. */
  #showPointed() {
    const tile = this.#plan.tiles[this.#at];
    const sides = tile ? { left: tile.x, top: tile.y, width: tile.width, height: tile.height } : {};
    for (const [name, pixels] of Object.entries(sides)) this.#frame.style[name] = `${pixels}px`;
    this.#frame.hidden = !tile;
    this.#explain(tile);
  }

  /** Tiles too small to tell apart would be noise. With the fullest first, each rack reads as a gauge. */
  #sortRacks() {
    const ranks = Array.from(this.#states, (state, machine) =>
      state ? 255 + state : this.#percent(machine) % LACKING,
    );
    for (const rack of Map.groupBy(this.#plan.tiles, (tile) => tile.rack).values()) {
      const machines = rack.map((tile) => tile.machine).sort((one, other) => ranks[other] - ranks[one] || one - other);
      rack.forEach((tile, at) => (tile.machine = machines[at]));
    }
  }

  #reading(machine) {
    const [state, percent] = [this.#states[machine], this.#percent(machine)];
    return state ? STATES[state] : percent === LACKING ? "n/a" : `${percent}%`;
  }

  #explain(pointed) {
    const { measure, resource } = this.#view;
    const { names, zones, racks } = this.#layout;
    const machine = pointed?.machine;
    const facts = pointed && [
      names[machine],
      zones[machine] && `zone ${zones[machine]}`,
      racks[machine] && `rack ${racks[machine]}`,
    ];
    const reading =
      pointed && (this.#states[machine] ? "" : `${RESOURCES[resource]} ${measure} `) + this.#reading(machine);
    const idle = !names.length
      ? "No machine has joined yet. Start `packhorse agent` on one."
      : `${measure}.${resource}` in this.#percents
        ? HINT
        : "The use of GPUs is not measured.";
    update(this.#told, pointed ? [...facts, reading].filter(Boolean).join(" · ") : idle);
  }

  #tileUnder({ offsetX: x, offsetY: y }) {
    return (
      this.#plan?.tiles.findIndex(
        (tile) => x >= tile.x && x <= tile.x + tile.width + 1 && y >= tile.y && y <= tile.y + tile.height + 1,
      ) ?? -1
    );
  }

  #point(at) {
    if (at === this.#at) return;
    this.#at = at;
    this.#canvas.style.cursor = at < 0 ? "" : "pointer";
    if (this.#plan) this.#showPointed();
  }

  #press(event) {
    if (event.key === "Enter") return this.#open(this.#at);
    if (!/^(Arrow|Home|End)/.test(event.key) || event.altKey) return;
    event.preventDefault();
    this.#point(this.#at < 0 ? 0 : neighbour(this.#plan.tiles, this.#at, event.key));
  }

  #open(at) {
    if (at >= 0) location.hash = address(["machines", this.#layout.names[this.#plan.tiles[at].machine]]);
  }
}

function legend() {
  const keys = [
    ...STEPS.map(([, text], at) => [`load-${at}`, text]),
    ["closed", "closed to new tasks"],
    ["unreachable", "unreachable"],
    ["lost", "lost"],
  ];
  return keys.map(([name, text]) => h("span.key", h("i", { style: { background: `var(--${name})` } }), text));
}

/** Names differ at their ends, so it is the start that goes. */
function shortened(pen, text, most) {
  let shown = text;
  for (let cut = 1; pen.measureText(shown).width > most && cut < text.length; cut++) shown = `…${text.slice(cut)}`;
  return shown;
}

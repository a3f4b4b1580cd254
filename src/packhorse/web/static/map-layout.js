// Lays machines out by zone and rack. The more there are, the smaller each is.

import { byName } from "./format.js";

const NAMED_UP_TO = 48;

/** `{tiles, labels, width, height, isNamed}`. Tiles are in reading order, each with its machine's place in `layout`. */
export function arrange(layout, width) {
  const [total, zones] = [layout.names.length, zonesOf(layout)];
  if (total <= NAMED_UP_TO) {
    const grid = { x: Math.floor(width / Math.max(1, Math.floor(width / 124))), y: 52, gap: 6, between: 0 };
    return planned(onGrid(zones, width, grid, true), width, true);
  }
  const area = Math.min(220_000 + 60 * total, 560_000); // in pixels, that it may take
  for (let step = Math.max(4, Math.min(32, Math.floor(Math.sqrt(area / total / 1.3)))); ; step--) {
    const block = onGrid(zones, width, { x: step, y: step, gap: step > 12 ? 2 : 1, between: Math.ceil(step * 0.6) });
    if (block.height * width <= area || step === 4) return planned(block, width, false);
  }
}

function zonesOf(layout) {
  return grouped([...layout.names.keys()], layout.zones).map(([name, machines]) => {
    const racks = grouped(machines, layout.racks);
    for (const [, inside] of racks) inside.sort((one, other) => byName(layout.names[one], layout.names[other]));
    return { racks, text: `${name ? `Zone ${name}` : "No zone"} · ${machines.length.toLocaleString("en")}` };
  });
}

function onGrid(zones, width, grid, isNamed = false) {
  const blocks = zones.map(({ racks, text }) => {
    const isLabelled = grid.x >= 12 && racks.some(([rack]) => rack);
    const inner = racks.map(([rack, inside]) => {
      const wanted = isNamed || !rack ? inside.length : Math.ceil(Math.sqrt(inside.length * 1.5));
      const drawn = tiled(inside, Math.max(1, Math.min(wanted, Math.floor(width / grid.x))), grid);
      return isLabelled ? labelled(drawn, { text: rack || "no rack" }, 16) : drawn;
    });
    const drawn = flowed(inner, width, grid.between);
    return labelled({ ...drawn, width: Math.max(drawn.width, 110) }, { text, isZone: true }, 22);
  });
  return flowed(blocks, width, 36, 10);
}

function planned(block, width, isNamed) {
  const plan = { tiles: [], labels: [], width, height: block.height, isNamed };
  block.put(plan, 0, 0);
  return plan;
}

// A block has a width and a height, and `put(plan, left, top)` adds its tiles and labels. So a size can be tried
// without making a tile.

function tiled(rack, columns, { x, y, gap }) {
  const put = (plan, left, top) =>
    rack.forEach((machine, at) =>
      plan.tiles.push({
        machine,
        rack,
        x: left + (at % columns) * x,
        y: top + Math.floor(at / columns) * y,
        width: x - gap,
        height: y - gap,
      }),
    );
  return { put, width: columns * x, height: Math.ceil(rack.length / columns) * y };
}

function labelled(block, label, height) {
  const put = (plan, left, top) => {
    plan.labels.push({ ...label, x: left, y: top + 12, most: block.width });
    block.put(plan, left, top + height);
  };
  return { put, width: block.width, height: block.height + height };
}

/** From left to right, and on to the next line where there is no room. */
function flowed(blocks, most, between, below = between) {
  let [x, y, width, height] = [0, 0, 0, 0];
  const placed = blocks.map((block) => {
    if (x > 0 && x + block.width > most) [x, y] = [0, height + below];
    const there = { block, x, y };
    [width, height] = [Math.max(width, x + block.width), Math.max(height, y + block.height)];
    x += block.width + between;
    return there;
  });
  const put = (plan, left, top) => placed.forEach(({ block, x, y }) => block.put(plan, left + x, top + y));
  return { put, width, height };
}

function grouped(machines, names) {
  const groups = new Map();
  for (const machine of machines)
    (groups.get(names[machine]) ?? groups.set(names[machine], []).get(names[machine])).push(machine);
  return [...groups].sort(([one], [other]) => byName(one, other));
}

/** The tile that an arrow key leads to: the next in order, or the nearest above or below. */
export function neighbour(tiles, at, key) {
  const from = tiles[at];
  const sideways = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: tiles.length - 1 }[key];
  if (sideways !== undefined) return tiles[sideways] ? sideways : at;
  const sign = key === "ArrowDown" ? 1 : -1;
  const distance = (tile) =>
    sign * (tile.y - from.y) > 0 ? 4 * Math.abs(tile.y - from.y) + Math.abs(tile.x - from.x) : Infinity;
  return tiles.reduce((best, tile, index) => (distance(tile) < distance(tiles[best]) ? index : best), at);
}

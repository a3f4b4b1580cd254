// Amounts and times in words.

// Making a format costs many times as much as using it, so each is made once.
const once = (make, made = new Map()) => (key) => made.get(key) ?? made.set(key, make(key)).get(key);
const numbers = once((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));
const times = once((second) => new Intl.DateTimeFormat("en", timeOfDay(second)));
const dates = once((second) => new Intl.DateTimeFormat("en", { month: "short", day: "numeric", ...timeOfDay(second) }));
const timeOfDay = (second) => ({ hour: "2-digit", minute: "2-digit", second, hourCycle: "h23" });

export const number = (value, digits = 0) => numbers(digits).format(value);
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const cores = (milli) => number(milli / 1000, milli < 1000 ? 3 : milli < 100_000 ? 1 : 0);
export const percent = (part, whole) => `${number(whole ? (100 * part) / whole : 0)}%`;

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  const scaled = bytes / 1024 ** power;
  return bytes ? `${number(scaled, scaled < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}` : "0 B";
}

/** The two resources that are measured: each with its name, its field in a size, and how it is written. */
export const RESOURCES = [
  { name: "CPU", field: "cpu_milli", write: (milli) => `${cores(milli)} ${cores(milli) === "1" ? "core" : "cores"}` },
  { name: "Memory", field: "memory_bytes", write: size },
];

/** The unit is given once if it is the same. */
export function outOf(part, whole, write) {
  const [[amount, unit], all] = [write(part).split(" "), write(whole)];
  return `${all.includes(unit) ? amount : write(part)} of ${all}`;
}

export function ago(instant, now) {
  const seconds = Math.max((now - new Date(instant)) / 1000, 0);
  const [unit, length] = [
    ["d", 86_400],
    ["h", 3600],
    ["min", 60],
  ].find(([, each]) => seconds >= each) ?? ["s", 1];
  return `${Math.floor(seconds / length)} ${unit}`;
}

export function clock(instant, { seconds = true } = {}) {
  const date = new Date(instant);
  const formats = date.toDateString() === new Date().toDateString() ? times : dates;
  return formats(seconds ? "2-digit" : undefined).format(date);
}

export const words = (name) => name.replaceAll("_", " ");
export const byName = new Intl.Collator("en", { numeric: true }).compare;

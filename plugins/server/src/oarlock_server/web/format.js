// Times and amounts, for people.

const BINARY = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL = ["m", "", "k", "M", "G", "T", "P", "E"];
const LABELS = new Map([
  ["gpu", "GPU"],
  ["cpu", "CPU"],
  ["memory", "Memory"],
]);

export const FINAL = ["succeeded", "failed", "terminated"];
export const LIVE = "queued pending running restarting scaling suspended terminating".split(" ");
export const STATUSES = [...LIVE, ...FINAL];
/** Only a plain word is capitalised: an id, a path or a resource's name stays as it is. */
export const sentence = (text) =>
  text.replace(/^[a-z](?=[a-z']*(\.\d+)?[,:;.]?(\s|$))/, (first) => first.toUpperCase());
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const replicaName = (replica) => `${replica.role}-${replica.index}`;

export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const [days, hours, minutes] = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60].map(
    Math.floor,
  );
  if (days) return `${days}d ${hours}h`;
  if (hours) return `${hours}h ${minutes}m`;
  return minutes ? `${minutes}m ${whole % 60}s` : `${whole}s`;
}

export const ago = (seconds) =>
  seconds < 10 ? "just now" : `${duration(seconds).split(" ")[0]} ago`;

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
export const fullDate = (time) => DATE.format(time * 1000);

/** With its date, unless that is today. */
export function clock(time) {
  const today = new Date(time * 1000).toDateString() === new Date().toDateString();
  return (today ? CLOCK : DATE).format(time * 1000);
}

/** The number that a Kubernetes quantity stands for. */
export function quantity(value = 0) {
  const [, number, suffix] = /^([\d.]+)(.*)$/.exec(value);
  if (suffix === "m") return number / 1000;
  if (BINARY.includes(suffix)) return number * 1024 ** BINARY.indexOf(suffix);
  return number * 1000 ** (DECIMAL.indexOf(suffix) - 1);
}

export function amount(resource, number) {
  if (!/^(memory$|ephemeral-storage$|hugepages-)/.test(resource)) return `${+number.toFixed(3)}`;
  const power = Math.max(0, Math.floor(Math.log2(number) / 10));
  return `${+(number / 1024 ** power).toFixed(1)}${BINARY[power]}`;
}

export const resourceLabel = (resource) => LABELS.get(resource) ?? resource;

/** Every resource that these tables name, GPUs first. */
export function resourcesIn(...tables) {
  const names = new Set(tables.flatMap(Object.keys));
  return [...new Set([...LABELS.keys(), ...names])].filter((name) => names.has(name));
}

/** As in `2 GPU · 8 CPU · 32Gi`. */
export function resources(table) {
  const parts = resourcesIn(table)
    .filter((name) => quantity(table[name]))
    .map((name) => {
      const text = amount(name, quantity(table[name]));
      return name === "memory" ? text : `${text} ${resourceLabel(name)}`;
    });
  return parts.join(" · ");
}

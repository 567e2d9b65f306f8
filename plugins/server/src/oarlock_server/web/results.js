// The columns of a sweep's results, named and sorted as `oarlock results` does it.

const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const OWN = ["id", "name", "status", "duration"];

/** A point's seconds of running time, which go on between loads. */
const ranFor = ({ status, ran_for, seenAt }) =>
  status === "running" ? ran_for + (Date.now() - seenAt) / 1000 : ran_for;

/** Each column has `name` and `value(row)`. One whose name is taken gets a prefix. */
export function columnsOf(rows) {
  const taken = new Set(OWN);
  function from(table) {
    const keys = new Set();
    for (const row of rows) for (const key of row[table].keys()) keys.add(key);
    return [...keys].map((key) => {
      const name = taken.has(key) ? `${table}.${key}` : key;
      taken.add(name);
      return { name, value: (row) => row[table].get(key) };
    });
  }
  return {
    name: { name: "name", value: (row) => row.name },
    parameters: from("parameters"),
    status: { name: "status", value: (row) => row.status },
    duration: { name: "duration", value: ranFor },
    metrics: from("metrics"),
  };
}

export const isMissing = (value) => value == null || value === "";

/** Parameters are text, so `1e-4` has to be read. NaN if it is no number. */
export function numberIn(value) {
  if (/^[-+]?inf$/i.test(value)) return value.startsWith("-") ? -Infinity : Infinity;
  return NUMBER.test(value) ? Number(value) : NaN;
}

/** Numbers go by value and before text. Items without a value go last, in either direction. */
export function sorted(items, valueOf, descending = false) {
  const keyed = items.map((item) => {
    const value = valueOf(item);
    const number = numberIn(value);
    const isText = Number.isNaN(number);
    const key = isText ? String(value).replace(/\d+/g, (n) => n.padStart(20, "0")) : number;
    return { item, missing: isMissing(value), isText, key };
  });
  const order = (a, b) => a.isText - b.isText || (a.key > b.key) - (a.key < b.key);
  const present = keyed.filter(({ missing }) => !missing);
  present.sort(descending ? (a, b) => order(b, a) : order);
  return [...present, ...keyed.filter(({ missing }) => missing)].map(({ item }) => item);
}

/** To six digits. Null stands for NaN and infinity, which JSON lacks. */
export function metricText(value) {
  if (value == null) return value === null ? "nan" : "";
  if (Number.isSafeInteger(value)) return String(value);
  const rounded = Number(value.toPrecision(6));
  const size = Math.abs(rounded);
  return size < 1e-4 || size >= 1e6 ? rounded.toExponential() : String(rounded);
}

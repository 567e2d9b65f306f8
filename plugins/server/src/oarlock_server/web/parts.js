// What several views are made of.

import { now } from "./api.js";
import { h } from "./dom.js";
import { STATUSES, ago, fullDate } from "./format.js";

const TONES = Object.entries({
  good: ["succeeded", "open", "placed", "fits", "ready"],
  busy: ["running", "scaling"],
  warn: "queued pending restarting terminating waiting closing problem warning".split(" "),
  bad: ["failed", "unavailable", "withdrawn", "does not fit", "unusable"],
});

export const tone = (status) => TONES.find(([, all]) => all.includes(status))?.[0] ?? "idle";
export const badge = (status) => h(`span.badge.${tone(status)}`, { key: "badge" }, status);

/** A job that has warnings does not look like a plain success. */
export function jobBadge({ status, warnings }) {
  if (status !== "succeeded" || !warnings.length) return badge(status);
  const noun = warnings.length > 1 ? "warnings" : "a warning";
  return h("span.badge.warn", { key: "badge" }, `succeeded, with ${noun}`);
}

/** A sweep's points by status, as links. `link(status)` gives an address. */
export function statusCounts({ counts, deleted }, link) {
  const text = (n, words) => `${n.toLocaleString("en")} ${words}`;
  const gone = Object.values(deleted).reduce((sum, n) => sum + n, 0);
  const item = (status) =>
    h(`li.${tone(status)}`, h("a", { href: link(status) }, text(counts[status], status)));
  return h(
    "ul.counts",
    STATUSES.filter((status) => counts[status]).map(item),
    gone > 0 && h("li.idle", text(gone, "deleted")),
  );
}

export const heading = (text) => h("h1", { tabindex: -1 }, text);
export const percent = (part, whole) => `${(whole && 100 * Math.min(1, part / whole)).toFixed(2)}%`;
export const when = (time) => h("time", { title: fullDate(time) }, ago(now() - time));
export const chips = (texts) =>
  h(
    "ul.chips",
    texts.map((text) => h("li", text)),
  );
export const pairs = (table) => Object.entries(table).map((pair) => pair.join("="));

export const empty = (title, text, action) =>
  h("div.card.empty", h("h2", title), h("p", text), action);

export const callout = (kind, title, text, key = "callout") =>
  h(`div.callout.${kind}`, { key }, h("strong", title), h("p", text));

/** Of `[name, value, class]`; those with no value are left out. */
export function facts(entries) {
  const given = entries.filter(([, value]) => value || value === 0);
  return h(
    "dl.card.facts",
    given.map(([name, value, kind]) =>
      h("div", { key: name, class: kind }, h("dt", name), h("dd", value)),
    ),
  );
}

/** `columns` has `[title, cell(row), class]`. On a narrow screen, each row becomes a block. */
export function table(label, columns, rows, key) {
  const cell = (row, [title, content, kind]) =>
    h("td", { key: title, "data-title": title, class: kind }, content(row));
  const titles = columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title));
  const body = rows.map((row) =>
    h(
      "tr",
      { key: key(row) },
      columns.map((c) => cell(row, c)),
    ),
  );
  return h(
    "div.card.scroller",
    h("table", { "aria-label": label }, h("thead", h("tr", titles)), h("tbody", body)),
  );
}

/** `options` has `[value, text]`. A `value` from the address is offered even if it is unknown. */
export function select(label, value, options, choose) {
  const all = options.some(([known]) => known === value) ? options : [...options, [value, value]];
  const element = h(
    "select",
    { "aria-label": label, onchange: (event) => choose(event.target.value) },
    all.map(([value, text]) => h("option", { key: value, value }, text)),
  );
  element.value = value;
  return h("label.field", { key: label }, h("span", label), element);
}

/** A text box that is bound to the page's query. */
export function filter(page, label, name, placeholder) {
  const oninput = ({ target }) => page.go({ [name]: target.value, page: "" }, { replace: true });
  const value = page.get(name);
  const input = h("input", { type: "search", value, placeholder, spellcheck: "false", oninput });
  return h(`label.field.${name}`, h("span", label), input);
}

/** The query's `page` has the cursor of each page so far, so that a link leads back too. */
export const cursor = (page) => page.query.getAll("page").at(-1);

export function pager(page, next, [back, on] = ["Newer", "Older"]) {
  const trail = page.query.getAll("page");
  const turn = (to) => () => {
    page.go({ page: to });
    scrollTo(0, 0);
  };
  // Not `disabled`, which would drop the focus on the last page.
  const button = (text, to) =>
    h("button", { type: "button", "aria-disabled": !to && "true", onclick: to && turn(to) }, text);
  return (
    Boolean(next || trail.length) &&
    h(
      "nav.pager",
      { "aria-label": "Pages" },
      button(back, trail.length ? trail.slice(0, -1) : null),
      h("span", `Page ${trail.length + 1}`),
      button(on, next ? [...trail, next] : null),
    )
  );
}

/** `parts` has `[class, amount]`, laid end to end. `mark` is an amount to draw a tick at. */
export function meter(label, whole, parts, mark) {
  const used = parts.reduce((sum, [, part]) => sum + part, 0);
  const range = { "aria-valuemin": 0, "aria-valuemax": whole, "aria-valuenow": used };
  return h(
    "div.meter",
    { role: "meter", "aria-label": label, ...range },
    parts.map(([kind, part]) => h(`i.${kind}`, { style: { width: percent(part, whole) } })),
    mark > 0 && h("b", { style: { left: percent(mark, whole) } }),
  );
}

export const legend = (entries) =>
  h(
    "ul.legend",
    entries.map(([kind, text]) => h("li", h(`i.${kind}`), text)),
  );

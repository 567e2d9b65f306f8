// A sweep: its status, a plot, and its results, which the query's `sort` and `page` arrange.

import { request } from "../api.js";
import { commands } from "../commands.js";
import { h, patch } from "../dom.js";
import { clock, count, duration, sentence } from "../format.js";
import { address, backTo } from "../page.js";
import { badge, callout, cursor, facts, heading, pager, statusCounts } from "../parts.js";
import { Points } from "../points.js";
import { columnsOf, metricText, sorted } from "../results.js";
import { sweepPlot } from "./sweep-plot.js";

const PAGE_ROWS = 100;
const MAX_METRICS = 40; // columns
const MAX_PROBLEMS = 5;

export function sweepView(page, name) {
  const [title, state] = [heading(name), h("span")];
  const [summary, results, chart] = [h("div.stack"), h("section.results"), sweepPlot(page)];
  const back = h("a.back", { href: backTo("jobs") }, "Jobs");
  const body = h("div.stack", { hidden: true }, chart.element, results);
  page.root.append(h("div.title", back, title, state), summary, body);
  const points = new Points(page);
  let id = name; // a name stands for its newest sweep, which must not change under the reader
  let view = {};

  async function load() {
    try {
      const [sweep] = await request("sweeps", { name: id });
      id = sweep.id;
      page.title = `${sweep.name} (${sweep.status})`;
      patch(title, sweep.name);
      patch(state, badge(sweep.status));
      // Every sweep has a role, so the server has withheld its commands.
      const withheld = !Object.keys(sweep.commands).length;
      if (!withheld) await points.update(sweep);
      return { sweep, withheld };
    } catch (error) {
      if (!error.passing) body.hidden = true;
      throw error;
    }
  }

  function render({ sweep, withheld }) {
    body.hidden = withheld;
    if (withheld) {
      const who = "Only their queue's members and administrators can see them.";
      return [callout("idle", "These results are private", who), details(sweep)];
    }
    if (view.version !== points.version || view.query !== page.query) view = arrange(page, points);
    chart.show(view.rows, view.columns, view.version);
    patch(results, resultsOf(page, points, view));
    return [details(sweep), warnings(points, view.rows)];
  }

  page.onquery = () => page.draw();
  page.live(summary, load, render);
}

function arrange(page, { all: rows, version }) {
  const columns = columnsOf(rows);
  const every = Object.values(columns).flat();
  const find = (name) => every.find((column) => column.name === name);
  const key = page.get("sort");
  const descending = key.startsWith("-");
  const by = find(key.slice(Number(descending)));
  const ordered = by ? sorted(rows, by.value, descending) : rows;
  return { version, query: page.query, rows, columns, ordered, by, descending };
}

function details(sweep) {
  const link = (text, query) => h("a", { href: address(["jobs"], query) }, text);
  const counts = statusCounts(sweep, (status) => address(["jobs"], { sweep: sweep.id, status }));
  return facts([
    ...commands(sweep).map(([role, command]) => [
      Object.keys(sweep.commands).length > 1 ? `Command of ${role}` : "Command",
      h("code.command", command),
      "whole",
    ]),
    ["Points", counts, "wide"],
    ["At once", sweep.max_parallel],
    ["Id", h("span.mono", sweep.id)],
    ["User", sweep.user && link(sweep.user, { user: sweep.user })],
    ["Queue", link(sweep.queue, { queue: sweep.queue, runtime: sweep.runtime })],
    ["Runtime", sweep.runtime],
    ["Submitted", clock(sweep.submitted_at)],
  ]);
}

function warnings({ bare, problem }, rows) {
  const troubled = Map.groupBy(
    rows.filter((row) => row.problem),
    (row) => row.problem,
  );
  const lines = [...troubled].slice(0, MAX_PROBLEMS).map(([text, [first, ...others]]) => {
    const more = others.length ? ` and ${others.length.toLocaleString("en")} more` : "";
    return `${first.name}${more}: ${text}`;
  });
  const install =
    "Install oarlock-experiments on the server to see metrics, and more than 1,000 points.";
  return [
    bare && callout("warn", "No metrics", install, "bare"),
    problem && callout("warn", "Metrics may be out of date", sentence(problem), "stale"),
    lines.length > 0 && callout("warn", "Some metrics cannot be read", lines.join("\n")),
  ];
}

function resultsOf(page, points, { columns, ordered, by, descending }) {
  const pages = Math.max(1, Math.ceil(ordered.length / PAGE_ROWS));
  const at = Math.min(Math.max(0, Math.floor(cursor(page)) || 0), pages - 1);
  const metrics = columns.metrics.filter(
    (column, n) => n < MAX_METRICS || column === by || column.name === page.get("y"),
  );
  const link = (name, { id }) => h("a", { href: address(["jobs", id]) }, name);
  const status = (value, { problem }) => [
    badge(value),
    problem && h("small.problem", { title: problem }, "metrics unreadable"),
  ];
  const shown = [
    [columns.name, link, "lead", "Name"],
    ...columns.parameters.map((column) => [column, (text) => text, "parameter"]),
    [columns.status, status, "tight", "Status"],
    [columns.duration, (seconds) => seconds != null && duration(seconds), "number", "Duration"],
    ...metrics.map((column) => [column, metricText, "number"]),
  ];

  function header([column, , kind, text = column.name]) {
    const order = column === by && (descending ? "descending" : "ascending");
    const sort = order === "ascending" ? `-${column.name}` : column.name;
    const button = h("button", { type: "button", onclick: () => page.go({ sort, page: "" }) }, text);
    return h("th", { key: column.name, scope: "col", class: kind, "aria-sort": order }, button);
  }

  const cell = (row, [column, content, kind]) =>
    h("td", { key: column.name, class: kind }, content(column.value(row), row));
  const rows = ordered.slice(at * PAGE_ROWS, (at + 1) * PAGE_ROWS).map((row) =>
    h(
      "tr",
      { key: row.id },
      shown.map((column) => cell(row, column)),
    ),
  );
  const [unread, hidden] = [points.unread.length, columns.metrics.length - metrics.length];
  const progress = unread ? `Reading the metrics of ${count(unread, "point")}…` : "";
  const head = h("thead", h("tr", shown.map(header)));
  return [
    h("div.title", h("h2", "Results"), h("span.muted", progress || count(ordered.length, "point"))),
    h("div.card.scroller", h("table", { "aria-label": "Results" }, head, h("tbody", rows))),
    hidden > 0 &&
      h("p.muted", `${count(hidden, "more metric")}: `, h("code", "oarlock results"), " has all."),
    pager(page, at + 1 < pages && String(at + 1), ["Previous", "Next"]),
  ];
}

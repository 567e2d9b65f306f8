import { request } from "../api.js";
import { briefCommands, commandLine } from "../commands.js";
import { h, patch } from "../dom.js";
import { FINAL, LIVE, STATUSES, count, duration, resources, sentence } from "../format.js";
import { address } from "../page.js";
import { badge, cursor, empty, filter, heading, jobBadge, pager, select } from "../parts.js";
import { statusCounts, table, when } from "../parts.js";

const PAGE = 50;
const FILTERS = ["search", "status", "queue", "runtime", "user", "label", "sweep", "after"];
// The last two are what a queue counts as running and as waiting.
const WAITING = ["queued", "suspended"];
const GROUPS = new Map([
  ["active", ["Not finished", LIVE]],
  ["admitted", ["Holding resources", LIVE.filter((status) => !WAITING.includes(status))]],
  ["waiting", ["Queued or suspended", WAITING]],
]);
const STATUS_CHOICES = [
  ["", "Any"],
  ...[...GROUPS].map(([value, [text]]) => [value, text]),
  ...STATUSES.map((status) => [status, sentence(status)]),
];

const firstDrawn = new WeakMap();

/** Its running time. Between loads, that of a running job goes on counting. */
export function ranFor(job) {
  if (job.ran_for === null) return "";
  if (!firstDrawn.has(job)) firstDrawn.set(job, performance.now());
  const since = job.status === "running" ? (performance.now() - firstDrawn.get(job)) / 1000 : 0;
  return duration(job.ran_for + since);
}

const command = (row) =>
  row.brief && h("small.mono.command", { title: commandLine(row) }, row.brief);
// An outsider gets no commands.
const privacy = (row) => !Object.keys(row.commands).length && h("small", "In a private queue");
const name = (job) => [
  h("a", { href: address(["jobs", job.id]) }, job.name),
  h("small.mono", job.id),
  command(job),
  privacy(job),
];
const status = (job) => [
  jobBadge(job),
  job.point?.replaced && h("small", "Rerun since"),
  job.reason && h("small.reason", { title: job.reason }, job.reason),
  job.warnings.length > 0 && warnings(job.warnings),
];
const warnings = (all) =>
  h("small.reason.warning", { title: all.join("\n") }, `Warning: ${all.join("; ")}`);

function replicas(job) {
  const running = job.replicas.filter((replica) => replica.status === "running").length;
  const all = job.replicas.length;
  return FINAL.includes(job.status) ? all : `${running} / ${all}`;
}

const isSweep = (row) => "counts" in row;

function columns(page) {
  // A sweep's points, as far as they match the filters.
  function points({ id }) {
    const byId = id === page.get("search").trim().toLowerCase(); // which no point's id contains
    return page.link({ sweep: id, page: "", ...(byId && { search: "" }) });
  }
  const filtered = ["search", "status", "user", "label", "after"].some((key) => page.get(key));
  const sweepName = (sweep) => [
    h("a", { href: address(["sweeps", sweep.id]) }, sweep.name),
    h("small.mono", sweep.id),
    command(sweep),
    privacy(sweep),
    h(
      "small",
      `A sweep of ${count(sweep.size, "job")}. `,
      h("a", { href: points(sweep) }, filtered ? "List those that match" : "List them"),
    ),
  ];
  // The counts are of all its points, so their links drop the other filters.
  const sweepStatus = (sweep) => [
    badge(sweep.status),
    statusCounts(sweep, (one) => address(["jobs"], { sweep: sweep.id, status: one })),
  ];
  const either = (ofJob, ofSweep) => (row) => (isSweep(row) ? ofSweep?.(row) : ofJob(row));
  return [
    ["Job", either(name, sweepName), "lead job"],
    ["Status", either(status, sweepStatus), "lead status"],
    ["Queue", (row) => [row.queue, h("small", row.runtime)], "queue-name"],
    ["User", (row) => row.user],
    ["Replicas", either(replicas), "tight"],
    ["Resources", either((job) => resources(job.resources)), "roomy"],
    ["Submitted", (row) => when(row.submitted_at), "tight"],
    ["Duration", either(ranFor), "tight number"],
  ];
}

export function jobsView(page) {
  const [filters, list] = [h("div.filters", { role: "search" }), h("div.stack")];
  const [scope, option] = [h("p.scope"), h("label.check")];
  page.root.append(h("div.title", heading("Jobs"), scope, option), filters, list);
  let [queues, runtimes] = [[], []];

  // These two filters come only from links.
  function drawScope() {
    const part = (key, words, section) =>
      page.get(key) &&
      h(
        "span",
        { key },
        `${words} `,
        section
          ? h("a.mono", { href: address([section, page.get(key)]) }, page.get(key))
          : h("span.mono", page.get(key)),
        " · ",
        h("a", { href: page.link({ [key]: "", page: "" }) }, "Show all jobs"),
      );
    patch(scope, part("sweep", "of the sweep", "sweeps"), part("after", "that come after"));
    const onchange = ({ target }) => page.go({ points: target.checked && "1", page: "" });
    const checked = Boolean(page.get("points"));
    patch(option, h("input", { type: "checkbox", checked, onchange }), "Expand sweeps");
    option.hidden = Boolean(page.get("sweep"));
  }

  function drawFilters() {
    const choice = (label, key, options) =>
      select(label, page.get(key), options, (value) => page.go({ [key]: value, page: "" }));
    drawScope();
    patch(
      filters,
      filter(page, "Search", "search", "Name or id"),
      choice("Status", "status", STATUS_CHOICES),
      choice("Queue", "queue", [["", "Any"], ...queues.map((queue) => [queue, queue])]),
      (runtimes.length > 1 || page.get("runtime")) &&
        choice("Runtime", "runtime", [["", "Any"], ...runtimes.map((one) => [one, one])]),
      filter(page, "User", "user", "Anyone"),
      filter(page, "Label", "label", "key or key=value"),
    );
  }

  async function load() {
    const query = Object.fromEntries(FILTERS.map((key) => [key, page.get(key).trim()]));
    query.status = GROUPS.get(query.status)?.[1] ?? query.status;
    const [{ jobs, folded, next }, known] = await Promise.all([
      request("jobs", { ...query, fold: !page.get("points"), limit: PAGE, before: cursor(page) }),
      request("queues"),
    ]);
    queues = [...new Set(known.map((queue) => queue.name))].sort();
    runtimes = [...new Set(known.map((queue) => queue.runtime))].sort();
    drawFilters();
    const rows = jobs.map((job) => folded[job.id] ?? job);
    const briefs = briefCommands(rows);
    return { next, rows: rows.map((row) => ({ ...row, brief: briefs.get(row.id) })) };
  }

  function nothing() {
    if (page.get("page")) {
      const first = h("a.button", { href: page.link({ page: "" }) }, "See the first page");
      return empty("No older jobs", "Those that were here have changed or been deleted.", first);
    }
    if (FILTERS.some((key) => page.get(key))) {
      const clear = h("a.button", { href: "#/jobs" }, "Clear filters");
      return empty("No jobs match", "Jobs that come to match will appear here.", clear);
    }
    const line = `OARLOCK_SERVER=${location.origin} oarlock submit job.toml`;
    return empty("No jobs yet", "Set OARLOCK_TOKEN, and submit one:", h("code", line));
  }

  page.onquery = drawFilters;
  drawFilters();
  page.refreshOnEvents();
  page.live(list, load, ({ rows, next }) => [
    rows.length ? table("Jobs", columns(page), rows, (row) => row.id) : nothing(),
    pager(page, next),
  ]);
}

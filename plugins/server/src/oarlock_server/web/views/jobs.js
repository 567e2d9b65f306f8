import { now, request } from "../api.js";
import { briefCommands, commandLine } from "../commands.js";
import { h, patch } from "../dom.js";
import { FINAL, duration, resources, sentence } from "../format.js";
import { address } from "../page.js";
import { cursor, empty, filter, heading, jobBadge, pager, select, table, when } from "../parts.js";

const PAGE = 50;
const ACTIVE = "queued pending running restarting scaling suspended terminating".split(" ");
const FILTERS = ["search", "status", "queue", "runtime", "user", "label"];
const STATUSES = [
  ["", "Any"],
  ["active", "Not finished"],
  ...[...ACTIVE, ...FINAL].map((status) => [status, sentence(status)]),
];

export const ranFor = (job) =>
  job.started_at && duration((job.finished_at ?? now()) - job.started_at);

const name = (job) => [
  h("a", { href: address(["jobs", job.id]) }, job.name),
  h("small.mono", job.id),
  job.brief && h("small.mono.command", { title: commandLine(job) }, job.brief),
];
const status = (job) => [
  jobBadge(job),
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

const COLUMNS = [
  ["Job", name, "lead job"],
  ["Status", status, "lead status"],
  ["Queue", (job) => [job.queue, h("small", job.runtime)]],
  ["User", (job) => job.user],
  ["Replicas", replicas, "tight"],
  ["Resources", (job) => resources(job.resources), "roomy"],
  ["Submitted", (job) => when(job.submitted_at), "tight"],
  ["Duration", ranFor, "tight number"],
];

export function jobsView(page) {
  const [filters, list] = [h("div.filters", { role: "search" }), h("div.stack")];
  page.root.append(heading("Jobs"), filters, list);
  let [queues, runtimes] = [[], []];

  function drawFilters() {
    const choice = (label, key, options) =>
      select(label, page.get(key), options, (value) => page.go({ [key]: value, page: "" }));
    patch(
      filters,
      filter(page, "Search", "search", "Name or id"),
      choice("Status", "status", STATUSES),
      choice("Queue", "queue", [["", "Any"], ...queues.map((queue) => [queue, queue])]),
      (runtimes.length > 1 || page.get("runtime")) &&
        choice("Runtime", "runtime", [["", "Any"], ...runtimes.map((one) => [one, one])]),
      filter(page, "User", "user", "Anyone"),
      filter(page, "Label", "label", "key=value"),
    );
  }

  async function load() {
    const query = Object.fromEntries(FILTERS.map((key) => [key, page.get(key).trim()]));
    if (query.status === "active") query.status = ACTIVE;
    if (!query.label.includes("=")) query.label = ""; // still being typed
    const [found, known] = await Promise.all([
      request("jobs", { ...query, limit: PAGE, before: cursor(page) }),
      request("queues"),
    ]);
    queues = [...new Set(known.map((queue) => queue.name))].sort();
    runtimes = [...new Set(known.map((queue) => queue.runtime))].sort();
    drawFilters();
    const briefs = briefCommands(found.jobs);
    return { ...found, jobs: found.jobs.map((job) => ({ ...job, brief: briefs.get(job.id) })) };
  }

  function nothing() {
    if ([...FILTERS, "page"].some((key) => page.get(key))) {
      const clear = h("a.button", { href: "#/jobs" }, "Clear filters");
      return empty("No jobs match", "Jobs that come to match will appear here.", clear);
    }
    const command = `OARLOCK_SERVER=${location.origin} oarlock submit job.toml`;
    return empty("No jobs yet", "Set OARLOCK_TOKEN, and submit one:", h("code", command));
  }

  page.onquery = drawFilters;
  drawFilters();
  page.refreshOnEvents();
  page.live(list, load, ({ jobs, next }) => [
    jobs.length ? table("Jobs", COLUMNS, jobs, (job) => job.id) : nothing(),
    pager(page, next),
  ]);
}

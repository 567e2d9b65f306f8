import { request } from "../api.js";
import { commands } from "../commands.js";
import { h, patch } from "../dom.js";
import { FINAL, clock, fullDate, resources } from "../format.js";
import { address } from "../page.js";
import { badge, callout, chips, facts, heading, jobBadge, pairs, table, tone } from "../parts.js";
import { ranFor } from "./jobs.js";
import { logPanel } from "./logs.js";
import { confirmStop, mayStop } from "./stop.js";
import { timeline } from "./timeline.js";

const MAX_EVENTS = 100;
const REASONS = {
  failed: "Why it failed",
  queued: "Why it is waiting",
  pending: "Why it is waiting",
  restarting: "Why it is restarting",
  suspended: "Why it is suspended",
  terminating: "Why it is stopping",
  terminated: "Why it stopped",
};
const EVENT_COLUMNS = [
  ["Time", (event) => h("time", { title: fullDate(event.time) }, clock(event.time)), "tight"],
  ["Event", (event) => badge(event.type), "tight"],
  ["Attempt", (event) => event.attempt || "", "tight"],
  ["By", (event) => event.actor, "tight"],
  ["Message", (event) => event.message, "message"],
];

export function jobView(page, name) {
  const [title, state, actions] = [heading(name), h("span"), h("div.actions")];
  const [summary, events, logs] = [h("div.stack"), h("section.events"), logPanel(page)];
  const back = h("a.back", { href: "#/jobs" }, "Jobs");
  page.root.append(h("div.title", back, title, state, actions), summary, logs.element, events);
  const expanded = new Set();
  let id = name; // a name stands for its newest job, which must not change under the reader

  async function load() {
    try {
      const job = await request(`jobs/${encodeURIComponent(id)}`);
      id = job.id;
      const [attempts, history] = await Promise.all([
        request(`jobs/${id}/attempts`),
        request("events", { job: id, limit: MAX_EVENTS, newest: true }),
      ]);
      return { job, attempts, history };
    } catch (error) {
      if (!error.passing) {
        for (const region of [state, actions, events]) patch(region);
        logs.close();
      }
      throw error;
    }
  }

  function render({ job, attempts, history }) {
    const stop = () => confirmStop(page, job, () => title.focus());
    const stoppable = !FINAL.includes(job.status) && mayStop(page.user, job);
    page.title = `${job.name} (${job.status})`;
    patch(title, job.name);
    patch(state, jobBadge(job));
    patch(actions, stoppable && h("button.danger", { type: "button", onclick: stop }, "Stop"));
    patch(
      events,
      h("h2", history.length < MAX_EVENTS ? "Events" : `Last ${MAX_EVENTS} events`),
      table("Events", EVENT_COLUMNS, history.toReversed(), (event) => event.id),
    );
    logs.show(job, attempts);
    return [
      job.reason && callout(tone(job.status), REASONS[job.status] ?? "Note", job.reason),
      job.warnings.map((warning) => callout("warn", "Warning", warning, "warning")),
      details(job),
      attempts.length > 0 && timeline(page, job, attempts, history, expanded, logs.reveal),
    ];
  }

  page.onquery = () => page.draw();
  page.live(summary, load, render);
}

function details(job) {
  const link = (text, path, query) => h("a", { href: address(path, query) }, text);
  const placed = job.gang_scheduler === "placement" && job.attempt > 0;
  const labels = pairs(job.labels);
  const ran = commands(job).map(([role, command]) => [
    Object.keys(job.commands).length > 1 ? `Command of ${role}` : "Command",
    h("code.command", command),
    "whole",
  ]);
  return facts([
    ...ran,
    ["Id", h("span.mono", job.id)],
    ["User", job.user && link(job.user, ["jobs"], { user: job.user })],
    ["Queue", link(job.queue, ["jobs"], { queue: job.queue, runtime: job.runtime })],
    ["Place in queue", job.place],
    ["Priority", job.priority],
    ["Runtime", job.runtime],
    ["Framework", job.framework],
    ["Resources", resources(job.resources)],
    ["Target size", job.target],
    ["Submitted", clock(job.submitted_at)],
    ["Started", job.started_at && clock(job.started_at)],
    ["Finished", job.finished_at && clock(job.finished_at)],
    ["Duration", ranFor(job)],
    ["Restarts", job.restarts],
    ["Placement", placed && link("Latest decision", ["placement", job.id])],
    ["Commit", job.git_commit && h("span.mono", job.git_commit.slice(0, 12))],
    ["Labels", labels.length > 0 && chips(labels), "wide"],
    ["Output", job.output_dir && h("span.mono", job.output_dir), "wide"],
    ["Snapshot folder", job.snapshot_dir && h("span.mono", job.snapshot_dir), "wide"],
  ]);
}

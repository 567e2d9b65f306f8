// One job: loads it, and gives it to each part of its page.

import { request } from "../api.js";
import { h, patch } from "../dom.js";
import { clock, fullDate } from "../format.js";
import { backTo } from "../page.js";
import { badge, callout, heading, jobBadge, table, tone } from "../parts.js";
import { actionBar } from "./job-actions.js";
import { details } from "./job-details.js";
import { filesPanel } from "./job-files.js";
import { relationsPanel } from "./job-relations.js";
import { stacksPanel } from "./job-stacks.js";
import { usagePanel } from "./job-usage.js";
import { logPanel } from "./logs.js";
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
  const [title, state] = [heading(name), h("span")];
  const [summary, events] = [h("div.stack"), h("section.events")];
  const [actions, relations] = [actionBar(page, () => title.focus()), relationsPanel()];
  const panels = [stacksPanel, logPanel, usagePanel, filesPanel].map((panel) => panel(page));
  const logs = panels[1];
  const back = h("a.back", { href: backTo("jobs") }, "Jobs");
  page.root.append(h("div.title", back, title, state, actions.element), summary);
  page.root.append(...panels.map((panel) => panel.element), events);
  const expanded = new Set();
  let id = name; // a name stands for its newest job, which must not change under the reader

  function closePanels() {
    patch(events);
    for (const panel of [actions, ...panels]) panel.close();
  }

  async function load() {
    try {
      const job = await request(`jobs/${encodeURIComponent(id)}`);
      id = job.id;
      // Every job has a role, so the server has withheld these.
      if (!Object.keys(job.commands).length) return { job, hidden: true };
      const parts = Promise.all([
        request(`jobs/${id}/attempts`),
        request("events", { job: id, limit: MAX_EVENTS, newest: true }),
        relations.load(job),
      ]);
      return await parts.then(
        ([attempts, history, related]) => ({ job, attempts, history, related }),
        (error) => (error.status === 403 ? { job, hidden: true } : Promise.reject(error)),
      );
    } catch (error) {
      if (!error.passing) {
        patch(state);
        closePanels();
      }
      throw error;
    }
  }

  function render({ job, hidden, attempts, history, related }) {
    page.title = `${job.name} (${job.status})`;
    patch(title, job.name);
    patch(state, jobBadge(job));
    if (hidden) {
      closePanels();
      const who = "only its members and administrators can see this job's details";
      return [h("p.card.withheld", `The queue ${job.queue} is private, so ${who}.`), details(job)];
    }
    patch(
      events,
      h("h2", history.length < MAX_EVENTS ? "Events" : `Last ${MAX_EVENTS} events`),
      table("Events", EVENT_COLUMNS, history.toReversed(), (event) => event.id),
    );
    for (const panel of [actions, ...panels]) panel.show(job, attempts);
    return [
      job.reason && callout(tone(job.status), REASONS[job.status] ?? "Note", job.reason),
      job.warnings.map((warning) => callout("warn", "Warning", warning, "warning")),
      relations.render(job, related),
      details(job, related.sweep),
      attempts.length > 0 && timeline(page, job, attempts, history, expanded, logs.reveal),
    ];
  }

  page.onquery = () => page.draw();
  page.live(summary, load, render);
}

// The jobs and sweeps that a job waits for, that wait for it, and that hold what it lacks.

import { request } from "../api.js";
import { h } from "../dom.js";
import { count, resources } from "../format.js";
import { address } from "../page.js";
import { badge, jobBadge } from "../parts.js";

const MAX_SHOWN = 12;
const MAX_LOADED = 50;

/** Null if it has been deleted. The server would also take an id for a name, or for its start. */
async function exactly(id, asking) {
  const found = await asking.catch((error) => (error.passing ? Promise.reject(error) : null));
  return [found].flat().find((one) => one?.id === id) ?? null;
}

const findJob = (id) => exactly(id, request(`jobs/${encodeURIComponent(id)}`));
const findSweep = (id) => exactly(id, request("sweeps", { name: id }));

export function relationsPanel() {
  // An id does not say whether it is a job's or a sweep's.
  const finders = new Map();
  let sweep;

  async function find(id) {
    for (const finder of finders.get(id) ?? [findJob, findSweep]) {
      const found = await finder(id);
      if (!found) continue;
      finders.set(id, [finder]);
      return found;
    }
    finders.set(id, []);
    return { id, gone: true };
  }

  async function dependents(job) {
    const { jobs, next } = await request("jobs", { after: job.id, limit: MAX_LOADED });
    const byId = new Map(jobs.map((one) => [one.point?.sweep ?? one.id, one]));
    const shown = [...byId].slice(0, MAX_SHOWN);
    const found = shown.map(async ([id, one]) => (one.point && (await findSweep(id))) || one);
    const all = await Promise.all(found);
    const covered = all.reduce((sum, one) => sum + (one.size ?? 1), 0);
    return { all, more: byId.size > MAX_SHOWN || (Boolean(next) && covered <= MAX_LOADED) };
  }

  async function load(job) {
    const [after, waiting, holders] = await Promise.all([
      Promise.all(job.after.slice(0, MAX_SHOWN).map(find)),
      dependents(job),
      Promise.all(job.holders.slice(0, MAX_SHOWN).map(findJob)),
      job.point && !sweep && findSweep(job.point.sweep).then((found) => (sweep = found)),
    ]);
    return { after, waiting, holders: holders.filter(Boolean), sweep };
  }

  return { load, render };
}

function render(job, { after, waiting, holders }) {
  const beyond = (ids) => ids.length > MAX_SHOWN && `and ${ids.length - MAX_SHOWN} more`;
  const all = h("a", { href: address(["jobs"], { after: job.id }) }, "See all that wait for it");
  const held = (one) => [one.user, resources(one.resources)];
  const lists = [
    list("Holding what it lacks", holders, beyond(job.holders), held),
    list("Waits for", after, beyond(job.after)),
    list("Waiting for it", waiting.all, waiting.more && all),
  ].filter(Boolean);
  return lists.length > 0 && h("div.relations", lists);
}

function list(title, all, more, about = () => []) {
  function row(one) {
    if (one.gone) return h("li", { key: one.id }, h("span.mono", one.id), badge("deleted"));
    const isSweep = "size" in one;
    const notes = isSweep ? [`sweep of ${count(one.size, "job")}`] : about(one);
    return h(
      "li",
      { key: one.id },
      h("a", { href: address([isSweep ? "sweeps" : "jobs", one.id]), title: one.id }, one.name),
      isSweep ? badge(one.status) : jobBadge(one),
      h("span.muted", notes.filter(Boolean).join(" · ")),
    );
  }

  return (
    all.length > 0 &&
    h(
      "div.card",
      { key: title },
      h("h2", title),
      h("ul", { "aria-label": title }, all.map(row)),
      more && h("p.muted", more),
    )
  );
}

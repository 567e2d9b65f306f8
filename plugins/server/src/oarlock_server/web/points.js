// A sweep's points and their metrics, kept up to date by reading only what has changed.

import { post, request, sleep } from "./api.js";
import { FINAL } from "./format.js";

const MAX_BATCH = 100; // jobs, in one call of `metrics`
const MAX_LISTED = 1000; // points, where the server lacks the experiments plugin
const REREAD_MS = 5000;

export class Points {
  /** Grows with each change. */
  version = 0;
  /** The server has no experiments plugin, and so no metrics. */
  bare = false;
  /** Why metrics cannot be read just now. */
  problem = "";
  #byIndex = new Map();
  #event;
  #page;

  constructor(page) {
    this.#page = page;
    this.#keepReading();
  }

  /** Jobs in the sweep's order, with `parameters` and `metrics` as maps, and perhaps a `problem`. */
  get all() {
    return [...this.#byIndex.values()].sort((a, b) => a.point.index - b.point.index);
  }

  /** The points whose metrics have not been read since they last changed. */
  get unread() {
    if (this.bare) return [];
    return [...this.#byIndex.values()].filter((row) => row.attempt && row.read !== stage(row));
  }

  async update(sweep) {
    if (this.#event !== undefined) {
      const news = await post("verbs/points", { sweep: sweep.id, since: this.#event });
      this.#take(news.points);
      this.#event = news.event;
      if (news.behind) return this.#page.refresh();
      // A deletion leaves no event.
      const size = Object.values(sweep.counts).reduce((sum, n) => sum + n, 0);
      if (size === this.#byIndex.size) return;
    }
    const jobs = await this.#list(sweep.id);
    const kept = new Set(jobs.map(({ point }) => point.index));
    for (const index of this.#byIndex.keys()) if (!kept.has(index)) this.#byIndex.delete(index);
    this.#take(jobs);
    this.version++;
  }

  async #list(sweep) {
    let page;
    try {
      page = await post("verbs/points", { sweep });
    } catch (error) {
      if (error.status !== 404) throw error;
      const { jobs } = await request("jobs", { sweep, limit: MAX_LISTED });
      this.bare = true;
      return jobs.filter(({ point }) => !point.replaced);
    }
    const { points, event } = page;
    while (page.next && !this.#page.signal.aborted) {
      page = await post("verbs/points", { sweep, before: page.next });
      points.push(...page.points);
    }
    [this.#event, this.bare] = [event, false];
    return points;
  }

  #take(jobs) {
    for (const job of jobs) {
      const old = this.#byIndex.get(job.point.index);
      const row = old?.id === job.id ? old : { metrics: new Map() };
      const parameters = new Map(Object.entries(job.point.parameters));
      Object.assign(row, job, { parameters, seenAt: Date.now() });
      this.#byIndex.set(job.point.index, row);
      this.version++;
    }
  }

  /** Apart from `update`, and in batches that grow, as a cluster may take seconds for each file. */
  async #keepReading() {
    for (let size = 10; !this.#page.signal.aborted;) {
      const { unread } = this;
      const rows = document.hidden ? [] : (unread.length ? unread : this.#due()).slice(0, size);
      const began = Date.now();
      try {
        if (rows.length) await this.#read(rows);
        this.problem = "";
      } catch (error) {
        this.problem = error.message;
        await sleep(REREAD_MS);
      }
      const took = Date.now() - began;
      if (!rows.length) await sleep(200);
      else size = took < 2000 ? Math.min(2 * size, MAX_BATCH) : Math.ceil(size / 2);
      if (rows.length && !unread.length) await sleep(1000);
    }
  }

  /** A running point may write its file again, and a problem may pass. */
  #due() {
    const changing = (row) => row.status === "running" || row.problem;
    return [...this.#byIndex.values()]
      .filter((row) => changing(row) && row.dueAt < Date.now())
      .sort((a, b) => a.dueAt - b.dueAt);
  }

  async #read(rows) {
    const [stages, began] = [rows.map(stage), Date.now()];
    let found;
    try {
      found = await post("verbs/metrics", { jobs: rows.map(({ id }) => id) });
    } catch (error) {
      if (error.status !== 403 && error.status !== 404) throw error;
      // One point, deleted or rerun in a private queue, must not hide the others' metrics.
      if (rows.length > 1) {
        for (const row of rows) await this.#read([row]);
        return;
      }
      found = { [rows[0].id]: { metrics: {}, problem: error.message } };
    }
    const pause = Math.max(REREAD_MS, 3 * (Date.now() - began));
    rows.forEach((row, n) => {
      const { metrics, problem } = found[row.id];
      const dueAt = Date.now() + pause * (FINAL.includes(row.status) ? 12 : 1);
      Object.assign(row, { metrics: new Map(Object.entries(metrics)), problem, dueAt });
      row.read = stages[n];
    });
    this.version++;
  }
}

const stage = ({ attempt, status }) => `${attempt} ${status}`;

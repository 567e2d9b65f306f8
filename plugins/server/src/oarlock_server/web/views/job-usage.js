// A job's CPU, memory and GPU use over time.

import { post } from "../api.js";
import { h, patch } from "../dom.js";
import { FINAL, amount, clock, sentence } from "../format.js";
import { plot } from "../plot.js";

const RELOAD_MS = 10_000;
const bytes = (number) => amount("memory", number);
// The history's key, the title, and how a value is written.
const MEASURES = [
  ["cpu", "CPU", (cores) => `${cores} cores`, "Cores"],
  ["memory", "Memory", bytes],
  ["gpu", "GPU use", (percent) => `${percent}%`, "Percent"],
  ["gpu_memory", "GPU memory", bytes],
];

export function usagePanel(page) {
  const note = h("p.muted");
  const graphs = MEASURES.map(graph);
  const grid = h("div.graphs", ...graphs.map(({ element }) => element));
  const element = h("section.job-usage", { hidden: true }, h("h2", "Usage"), note, grid);
  let [loaded, loading, absent, open] = [{}, false, false, false];

  async function load(job) {
    loading = true;
    const last = FINAL.includes(loaded.status); // a sample may have been on its way at the end
    loaded = { status: job.status, at: last ? Infinity : Date.now() };
    try {
      const history = await post("verbs/usage-history", { job: job.id });
      if (page.signal.aborted || !open) return;
      element.hidden = false;
      const drawn = graphs.map(({ draw }) => draw(history)).includes(true);
      grid.hidden = !drawn;
      patch(note, remarks(job, history, drawn).filter(Boolean).join(" "));
    } catch (error) {
      absent = error.status === 404; // the server lacks the plugin
      element.hidden = absent || !open;
      loaded.at = Date.now();
      patch(note, `This cannot be loaded. ${sentence(error.message)}`);
    } finally {
      loading = false;
    }
  }

  function show(job) {
    open = true;
    const due = job.status !== loaded.status || Date.now() - loaded.at > RELOAD_MS;
    if (job.started_at && due && !loading && !absent && !document.hidden) load(job);
  }

  function close() {
    [open, loaded, element.hidden] = [false, {}, true];
  }

  return { element, show, close };
}

function remarks(job, { times, problem, replicas, running }, drawn) {
  if (!times.length) {
    const over = FINAL.includes(job.status);
    return [over ? "No sample was taken while it ran." : "No sample has been taken yet."];
  }
  return [
    drawn && `Last sampled at ${clock(times.at(-1))}.`,
    drawn && "A line breaks where nothing was measured.",
    replicas < running && `${replicas} of its ${running} replicas are sampled.`,
    problem ? `The last sample lacks figures of ${problem}.` : !drawn && "Nothing was measured.",
  ];
}

function graph([key, title, written, unit]) {
  const [summary, area] = [h("span.muted"), h("div")];
  const element = h("figure.card", h("figcaption", h("h3", title), summary), area);

  /** Whether there is anything to draw. */
  function draw(history) {
    const named = Object.entries(history[key]);
    element.hidden = !named.length;
    if (!named.length) return false;
    const known = named.flatMap(([, values]) => values.filter((value) => value !== null));
    const highest = known.reduce((a, b) => Math.max(a, b));
    const [yTitle, scale] = unit ? [unit, 1] : highest < 2 ** 30 ? ["MiB", 2 ** 20] : ["GiB", 2 ** 30];
    const x = history.times.map((time) => time * 1000);
    const series = named.map(([name, values]) => ({
      name,
      x,
      y: values.map((value) => (value === null ? null : value / scale)),
    }));
    patch(summary, `highest sample ${written(highest)}`);
    plot(area, { series, xTitle: "", yTitle, xType: "date", yFormat: ".4~r", lines: true });
    return true;
  }

  return { element, draw };
}

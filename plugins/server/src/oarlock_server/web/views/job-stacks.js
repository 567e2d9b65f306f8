// Where each rank is: now, or when an attempt stalled. Each reading is an event, so it is asked for.

import { post } from "../api.js";
import { h, patch } from "../dom.js";
import { clock, count, sentence } from "../format.js";
import { owns, whoMay } from "./owners.js";

const MAX_NAMES = 8;
const MAX_STALLS = 10;

export function stacksPanel(page) {
  const [choices, result] = [h("div.actions"), h("div.stacks", { "aria-live": "polite" })];
  const title = h("div.title", h("h2", "Stacks"), choices);
  const element = h("section.job-stacks", { hidden: true }, title, result);
  // `stalls` is null until it is known, and if the server lacks the plugin.
  let [stalls, known, reading] = [null, "", false];

  async function findStalls(job) {
    try {
      stalls = await post("verbs/stalls", { job: job.id });
      page.draw();
    } catch (error) {
      if (error.passing) setTimeout(() => (known = ""), 5000);
    }
  }

  async function read(job, attempt) {
    if (reading) return;
    reading = true;
    patch(result, h("p.muted", "Reading the stacks…"));
    try {
      const found = await post("verbs/stack", { job: job.id, attempt });
      result.replaceChildren(...report(found));
      page.refresh();
    } catch (error) {
      patch(result, h("p.problem", sentence(error.message)));
    }
    reading = false;
  }

  function show(job) {
    const stage = `${job.attempt} ${job.status}`;
    if (job.started_at && stage !== known) {
      known = stage;
      findStalls(job);
    }
    const button = (text, attempt) =>
      h("button", { key: text, type: "button", onclick: () => read(job, attempt) }, text);
    const buttons = [
      ...(stalls ?? []).slice(-MAX_STALLS).map((n) => button(`Show when attempt ${n} stalled`, n)),
      stalls && job.status === "running" && button("Show where it is now"),
    ].filter(Boolean);
    const may = owns(page.user, job);
    element.hidden = !(may ? buttons.length || result.firstChild : stalls?.length);
    patch(choices, may ? buttons : h("p.muted", whoMay(page.user, job, "see where it stalled")));
  }

  function close() {
    element.hidden = true;
    patch(result);
  }

  return { element, show, close };
}

function report({ kept, attempt, time, verdict, blamed, groups, unreached }) {
  const when = kept ? `When attempt ${attempt} stalled, at ${clock(time)}` : `At ${clock(time)}`;
  return [
    h("p.verdict", h("small", when), h("strong", verdict || "No Python process is running.")),
    ...groups.map((one) => group(one, blamed)),
    ...Object.entries(unreached).map(([replica, why]) =>
      h("p.problem", `${replica} could not be reached: ${why}`),
    ),
  ];
}

function group({ processes, frames, threads, problem }, blamed) {
  const names = processes.map(({ name, pid }) => `${name} (pid ${pid})`);
  const more = names.length > MAX_NAMES ? ` and ${names.length - MAX_NAMES} more` : "";
  const odd = processes.some(({ name }) => blamed.includes(name));
  const stack = (all) =>
    h("pre", all.map(({ file, line, function: name }) => `${file}:${line} in ${name}`).join("\n"));
  return h(
    "div.card.group",
    h("h3", names.slice(0, MAX_NAMES).join(", "), more, odd && h("span.badge.bad", "stands out")),
    problem && h("p.muted", sentence(problem)),
    frames.length > 0 && stack(frames),
    threads.length > 0 &&
      h("details", h("summary", count(threads.length, "other thread")), threads.map(stack)),
  );
}

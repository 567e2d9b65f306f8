import { request } from "../api.js";
import { h } from "../dom.js";
import { amount, count, quantity, resourceLabel, resources, resourcesIn } from "../format.js";
import { sentence } from "../format.js";
import { address } from "../page.js";
import { badge, heading, legend, meter } from "../parts.js";

const LEGEND = [
  ["used", "In use"],
  ["borrowed", "In use above min"],
  ["mark", "Guaranteed min"],
];

export function queuesView(page) {
  const list = h("div.stack");
  page.root.append(h("div.title", heading("Queues"), legend(LEGEND)), list);
  page.refreshOnEvents();
  page.live(
    list,
    () => request("queues"),
    (queues) => h("div.cards", queues.map(card)),
  );
}

function card(queue) {
  const jobs = (status, text) =>
    h("a", { href: address(["jobs"], { queue: queue.name, runtime: queue.runtime, status }) }, text);
  const names = resourcesIn(queue.max, queue.min, queue.used);
  const settings = [
    `on ${queue.runtime}`,
    `weight ${queue.weight}`,
    queue.preemption && "preempts",
  ];
  return h(
    "article.card.queue",
    { key: `${queue.runtime} ${queue.name}`, "aria-label": `${queue.name} on ${queue.runtime}` },
    h("div.title", h("h2", queue.name), queue.private && privateBadge(), badge(queue.state)),
    h("p.muted", settings.filter(Boolean).join(" · ")),
    caps(queue),
    queue.reason && h("p.problem", sentence(queue.reason)),
    h(
      "div.usages",
      names.map((name) => usage(queue, name)),
      queue.max_jobs && jobLimit(queue),
      !names.length && !queue.max_jobs && h("p.muted", "No limits, and no resources in use."),
    ),
    h(
      "footer",
      jobs("admitted", `${queue.running.toLocaleString("en")} running`),
      jobs("waiting", `${queue.waiting.toLocaleString("en")} waiting`),
    ),
  );
}

function privateBadge() {
  const title = "Only its members and administrators see its jobs' commands, logs and results.";
  return h("span.badge.idle", { key: "private", title }, "private");
}

function caps({ max_per_user: each = {}, max_jobs_per_user: jobs, max_priority: priority }) {
  const none = Object.keys(each).filter((name) => !quantity(each[name]));
  const share = [
    resources(each),
    ...none.map((name) => `no ${resourceLabel(name)}`),
    jobs != null && count(jobs, "job"),
  ].filter(Boolean);
  return h(
    "ul.caps.muted",
    share.length > 0 && h("li", `Each user may hold ${share.join(" · ")}`),
    priority != null && h("li", `Users may ask for a priority of up to ${priority}`),
  );
}

const jobLimit = ({ running, max_jobs }) =>
  usage({ used: { Jobs: running }, min: {}, max: { Jobs: max_jobs } }, "Jobs");

function usage(queue, name) {
  const [used, min, max] = [queue.used, queue.min, queue.max].map((table) => quantity(table[name]));
  const limited = name in queue.max;
  const borrowed = min ? Math.max(0, used - min) : 0;
  const parts = [
    ["used", used - borrowed],
    ["borrowed", borrowed],
  ];
  const bounds = [
    min && `min ${amount(name, min)}`,
    limited ? `max ${amount(name, max)}` : "no max",
  ];
  // With no max, the bar has no end to reach.
  const whole = limited ? Math.max(max, used) : 1.25 * Math.max(min, used);
  return h(
    "div.usage",
    { key: name },
    h(
      "p",
      h("span", resourceLabel(name), " ", h("strong", amount(name, used))),
      h("span.muted", bounds.filter(Boolean).join(" · ")),
    ),
    (limited || min > 0) && meter(resourceLabel(name), whole, parts, min),
  );
}

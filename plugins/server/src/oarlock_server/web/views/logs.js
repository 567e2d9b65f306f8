// Follows the logs that the query's `replica` and `attempt` choose.

import { stream } from "../api.js";
import { h, patch } from "../dom.js";
import { FINAL, replicaName, sentence } from "../format.js";
import { printer } from "../output.js";
import { select } from "../parts.js";
import { MAX_LINES } from "../transcript.js";

const MAX_TOGETHER = 32; // replicas; a larger job is read one at a time
const CAUSE_LINES = 100;

export function logPanel(page) {
  const [controls, body] = [h("div.filters"), h("div.card.console")];
  const cause = causePanel(page);
  const element = h(
    "section.logs",
    { hidden: true },
    h("div.title", h("h2", "Logs"), controls),
    cause.element,
    body,
  );
  let current, opening;

  function close() {
    current?.following.abort();
    current = undefined;
    cause.close();
    element.hidden = true;
  }

  function show(job, attempts) {
    const attempt = page.get("attempt");
    const chosen = attempts.find(({ number }) => String(number) === attempt) ?? job;
    const names = chosen.replicas.map(replicaName);
    const together = names.length <= MAX_TOGETHER;
    const blamed = names.length > 1 ? blamedIn(chosen) : undefined;
    // A large job opens on one replica, which does not change under its reader.
    if (!together && !names.includes(opening)) opening = blamed ?? names[0];
    const replica = page.get("replica") || (together ? "" : opening);
    const options = names.map((name) => [name, name === blamed ? `${name} (cause)` : name]);
    const replicas = [...(together ? [["", "All"]] : []), ...options];
    const numbers = attempts.map(({ number }) => [String(number), number]);
    patch(
      controls,
      select("Replica", replica, replicas, (value) => page.go({ replica: value })),
      select("Attempt", attempt, [["", "Latest"], ...numbers], (value) =>
        page.go({ attempt: value }),
      ),
    );
    const key = `${replica} ${attempt}`;
    if (current?.key !== key) {
      close();
      const tail = Math.floor(MAX_LINES / (replica ? 1 : Math.max(1, names.length)));
      current = { key, following: new AbortController() };
      const labelled = !replica && (names.length > 1 || job.elastic);
      current.screen = follow(
        page,
        job,
        { replica, attempt, tail },
        labelled,
        current.following.signal,
      );
      body.replaceChildren(...current.screen.elements);
    }
    current.screen.describe(job, blamed);
    if (blamed && !page.get("replica") && replica !== blamed) {
      cause.show(job, chosen.number ?? job.attempt, blamed);
    } else cause.close();
    element.hidden = false;
  }

  function reveal() {
    element.scrollIntoView({ block: "nearest" });
    controls.querySelector("select").focus({ preventScroll: true });
  }

  page.signal.addEventListener("abort", close);
  return { element, show, close, reveal };
}

/** The replica that a job's or an attempt's verdict blames: its reason begins with that name. */
const blamedIn = ({ reason, replicas }) =>
  replicas.some(({ status }) => status === "failed")
    ? replicas.map(replicaName).find((name) => reason.startsWith(`${name} `))
    : undefined;

/** The end of the blamed replica's log, which the others' output would bury. */
function causePanel(page) {
  const element = h("div.card.console.cause", { hidden: true });
  let current;

  function close() {
    current?.following.abort();
    current = undefined;
    element.hidden = true;
  }

  function show(job, attempt, replica) {
    const key = `${replica} ${attempt}`;
    if (current?.key === key) return;
    close();
    const { signal } = (current = { key, following: new AbortController() }).following;
    const title = `Last lines of ${replica}, which caused the failure`;
    const output = h("div.output", { role: "region", "aria-label": title, tabindex: 0 });
    const whole = h("a", { href: page.link({ replica }) }, "Its whole log");
    const { print } = printer(output, { signal });
    output.dataset.empty = "Loading…";
    element.replaceChildren(h("header", h("h3", title), whole), output);
    element.hidden = false;
    const query = { replica, attempt, tail: CAUSE_LINES };
    stream(`jobs/${job.id}/logs/stream`, query, signal, (kind, data) => {
      if (kind === "output") print(data.filter(({ event }) => !event));
      else if (kind === "end") output.dataset.empty = "No output.";
      else if (kind === "error") output.dataset.empty = sentence(data.message);
    });
  }

  return { element, show, close };
}

function follow(page, job, query, labelled, signal) {
  const output = h("div.output", {
    role: "log",
    "aria-label": "Output",
    "aria-live": "off",
    tabindex: 0,
  });
  const [state, limit] = [h("span.state", { role: "status" }, "Connecting…"), h("span.limit")];
  const jump = h("button", { type: "button", hidden: true }, "Jump to end");
  const lengths = new Map();
  const { print, blame } = printer(output, { signal, jump, labelled, painted });
  let last; // the stream's last word on itself

  function describe(latest, blamed) {
    job = latest;
    blame(blamed);
    explainEmpty();
  }

  function explainEmpty() {
    const waiting = job.attempt ? "No output yet." : "Output will appear here when the job starts.";
    output.dataset.empty = last === "end" || FINAL.includes(job.status) ? "No output." : waiting;
    output.classList.toggle("refused", last === "error");
  }

  function painted(trimmed) {
    // With as many lines as were asked for, there may have been earlier ones.
    const cut = trimmed || [...lengths.values()].some((lines) => lines >= query.tail);
    patch(
      limit,
      cut && ["Only recent lines are kept here; ", h("code", "oarlock logs"), " has all."],
    );
  }

  function take(items) {
    const chunks = items.filter(({ event }) => !event);
    if (chunks.length < items.length) page.refresh();
    for (const { replica, text } of chunks) {
      lengths.set(replica, (lengths.get(replica) ?? 0) + text.split("\n").length - 1);
    }
    print(chunks);
  }

  stream(`jobs/${job.id}/logs/stream`, query, signal, (kind, data) => {
    if (kind === "output") return take(data);
    const said = { open: "Following", end: "End of output", lost: "Reconnecting…" }[kind];
    last = state.dataset.kind = kind;
    patch(state, data.status ? sentence(data.message) : said);
    explainEmpty();
    if (kind !== "open") page.refresh();
  });
  return { elements: [output, h("footer", state, limit, jump)], describe };
}

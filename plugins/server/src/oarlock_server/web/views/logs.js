// Follows the logs that the query's `replica` and `attempt` choose.

import { stream } from "../api.js";
import { h, patch } from "../dom.js";
import { FINAL, count, replicaName, sentence } from "../format.js";
import { select } from "../parts.js";
import { MAX_LINES, Terminal } from "../terminal.js";

const MAX_TOGETHER = 32; // replicas; a larger job is read one at a time
const PAINT_MS = 100;

export function logPanel(page) {
  const [controls, body] = [h("div.filters"), h("div.card.console")];
  const element = h(
    "section.logs",
    { hidden: true },
    h("div.title", h("h2", "Logs"), controls),
    body,
  );
  let current;

  function close() {
    current?.following.abort();
    current = undefined;
    element.hidden = true;
  }

  function show(job, attempts) {
    const attempt = page.get("attempt");
    const chosen = attempts.find(({ number }) => String(number) === attempt) ?? job;
    const names = chosen.replicas.map(replicaName);
    const together = names.length <= MAX_TOGETHER;
    const replica = page.get("replica") || (together ? "" : names[0]);
    const replicas = [...(together ? [["", "All"]] : []), ...names.map((name) => [name, name])];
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
    current.screen.describe(job);
    element.hidden = false;
  }

  function reveal() {
    element.scrollIntoView({ block: "nearest" });
    controls.querySelector("select").focus({ preventScroll: true });
  }

  page.signal.addEventListener("abort", close);
  return { element, show, close, reveal };
}

function follow(page, job, query, labelled, signal) {
  const terminal = new Terminal();
  const output = h("div.output", {
    role: "log",
    "aria-label": "Output",
    "aria-live": "off",
    tabindex: 0,
  });
  const [state, limit] = [h("span.state", { role: "status" }, "Connecting…"), h("span.limit")];
  const jump = h("button", { type: "button", hidden: true }, "Jump to end");
  const [lengths, hues] = [new Map(), new Map()];
  const change = keepAtEnd(output, jump, signal);
  let attempt, timer, over;

  function describe(latest = job) {
    job = latest;
    const waiting = job.attempt ? "No output yet." : "Output will appear here when the job starts.";
    output.dataset.empty = over || FINAL.includes(job.status) ? "No output." : waiting;
  }

  function label(source) {
    if (!hues.has(source)) hues.set(source, (190 + hues.size * 67) % 360);
    return h("span.source", { style: { color: `hsl(${hues.get(source)} 55% 72%)` } }, `${source} `);
  }

  function paint() {
    timer = undefined;
    while (output.firstChild?.line.gone) output.firstChild.remove();
    for (const line of terminal.lines.filter(({ changed }) => changed)) {
      line.changed = false;
      line.element ??= output.appendChild(Object.assign(h(line.source ? "p" : "p.note"), { line }));
      line.element.hidden = Boolean(line.hidden);
      const runs = line.runs.map(({ text, style }) => h("span", { style }, text));
      patch(line.element, labelled && line.source && label(line.source), runs);
    }
    // With as many lines as were asked for, there may have been earlier ones.
    const cut = terminal.trimmed || [...lengths.values()].some((lines) => lines >= query.tail);
    patch(
      limit,
      cut && ["Only recent lines are kept here; ", h("code", "oarlock logs"), " has all."],
    );
  }

  function take({ event, replica, attempt: number, dropped, text, data }) {
    if (event) return page.refresh();
    if (attempt && number !== attempt) {
      terminal.restart();
      terminal.note(`Attempt ${number}`);
    }
    attempt = number;
    if (dropped) terminal.note(`${count(dropped, "byte")} of ${replica} were dropped`);
    lengths.set(replica, (lengths.get(replica) ?? 0) + text.split("\n").length - 1);
    const bytes = data && Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
    terminal.write(replica, bytes || new TextEncoder().encode(text));
    timer ??= setTimeout(() => change(paint), PAINT_MS);
  }

  stream(`jobs/${job.id}/logs/stream`, query, signal, (kind, data) => {
    if (kind === "output") return data.forEach(take);
    const said = { open: "Following", end: "End of output", lost: "Reconnecting…" }[kind];
    state.dataset.kind = kind;
    patch(state, data.status ? sentence(data.message) : said);
    over = kind === "end" || kind === "error";
    describe();
    if (kind !== "open") page.refresh();
  });
  return { elements: [output, h("footer", state, limit, jump)], describe };
}

/** Returns what makes a change to `box`. It stays at its end, unless the reader has left that. */
function keepAtEnd(box, jump, signal) {
  let [pinned, top, width] = [true, 0, 0];
  const atEnd = () => box.scrollHeight - box.scrollTop - box.clientHeight < 24;

  function look() {
    const leftIt = box.scrollTop < top && box.clientWidth === width; // rewrapping scrolls too
    pinned = atEnd() || (pinned && !leftIt);
    top = box.scrollTop;
    jump.hidden = atEnd();
  }

  function change(edit) {
    look();
    edit?.();
    const selection = getSelection();
    const reading = !selection.isCollapsed && box.contains(selection.anchorNode);
    if (pinned && !reading) box.scrollTop = box.scrollHeight;
    [top, width] = [box.scrollTop, box.clientWidth];
    look();
  }

  box.onscroll = look;
  jump.onclick = () => {
    getSelection().removeAllRanges();
    box.scrollTop = box.scrollHeight;
    box.focus();
  };
  addEventListener("resize", () => change(), { signal });
  return change;
}

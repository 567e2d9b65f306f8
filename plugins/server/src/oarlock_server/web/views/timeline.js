// Every attempt's replicas, as bars on one time axis.

import { now } from "../api.js";
import { h } from "../dom.js";
import { clock, count, duration, replicaName } from "../format.js";
import { badge, percent, tone } from "../parts.js";

const FEW_ATTEMPTS = 5;
const FEW_REPLICAS = 16;
const least = (times) => times.reduce((a, b) => Math.min(a, b), Infinity);
const most = (times) => times.reduce((a, b) => Math.max(a, b), 0);

/** `expanded` holds what the reader has unfolded: attempts' numbers, and `attempts`. */
export function timeline(page, job, attempts, events, expanded, revealLogs) {
  const shown = expanded.has("attempts") ? attempts : attempts.slice(-FEW_ATTEMPTS);
  const spans = new Map(shown.flatMap((attempt) => spansOf(job, attempt, events)));
  const start = least([...spans.values()].map(([from]) => from));
  const end = most([...spans.values()].map(([, to]) => to));

  function fold(key, text) {
    const onclick = () => {
      if (!expanded.delete(key)) expanded.add(key);
      page.draw();
    };
    const open = expanded.has(key);
    const attributes = { type: "button", "aria-expanded": String(open), onclick };
    return h("button.fold", attributes, open ? "Show fewer" : `Show all ${text}`);
  }

  function row(attempt, replica) {
    const [name, [from, to] = []] = [replicaName(replica), spans.get(replica)];
    const href = page.link({ replica: name, attempt: attempt.number });
    const place = {
      left: percent(from - start, end - start),
      width: percent(to - from, end - start),
    };
    const title = from && `${clock(from)} to ${clock(to)}`;
    const about = [from && duration(to - from), exitOf(replica), replica.node, replica.reason];
    const outcome = about.filter(Boolean).join(" · ");
    return h(
      "li",
      { key: name },
      h("a.mono", { href, title: `Logs of ${name}`, onclick: revealLogs }, name),
      h("div.track", from && h(`i.${tone(replica.status)}`, { title, style: place })),
      h("span.outcome", badge(replica.status), h("span", outcome)),
    );
  }

  function group(attempt) {
    const { number, reason, replicas } = attempt;
    const rows = expanded.has(number) ? replicas : notable(replicas);
    return h(
      "div.attempt",
      { key: number },
      h("h3", `Attempt ${number}`, reason && h("span", { title: reason }, reason)),
      h(
        "ul",
        rows.map((replica) => row(attempt, replica)),
      ),
      replicas.length > FEW_REPLICAS && fold(number, count(replicas.length, "replica")),
    );
  }

  return h(
    "section.timeline",
    h("h2", "Timeline"),
    h(
      "div.card",
      attempts.length > FEW_ATTEMPTS && fold("attempts", count(attempts.length, "attempt")),
      shown.map(group),
      spans.size > 0 && h("div.axis", h("p", h("span", clock(start)), h("span", clock(end)))),
    ),
  );
}

/** `[replica, [from, to]]` for those that started. One with no end lasted as long as its attempt. */
function spansOf(job, { number, replicas }, events) {
  const own = events.filter((event) => event.attempt === number).map((event) => event.time);
  const closed = most([...own, ...replicas.map((replica) => replica.finished_at ?? 0)]);
  const open = number === job.attempt && !job.finished_at;
  return replicas
    .filter((replica) => replica.started_at)
    .map((replica) => {
      const to = replica.finished_at ?? (open && replica.live ? now() : closed);
      return [replica, [replica.started_at, Math.max(to, replica.started_at)]];
    });
}

/** The first few, but those that failed or wait before the others. */
function notable(replicas) {
  const rank = (replica) => ["pending", "failed"].indexOf(replica.status);
  const kept = new Set(replicas.toSorted((a, b) => rank(b) - rank(a)).slice(0, FEW_REPLICAS));
  return replicas.filter((replica) => kept.has(replica));
}

const exitOf = ({ signal, exit_code: code }) => signal ?? (code ? `exit ${code}` : "");

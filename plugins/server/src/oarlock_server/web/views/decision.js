// One placement decision, with each predicate's verdict on each node.

import { request } from "../api.js";
import { h, patch } from "../dom.js";
import { clock, count, resourceLabel, resources, sentence } from "../format.js";
import { address, backTo } from "../page.js";
import { badge, callout, empty, facts, heading, table, tone } from "../parts.js";
import { outcome } from "./placement.js";

export function decisionView(page, id) {
  const [title, state, body] = [heading("Decision"), h("span"), h("div.stack")];
  const back = h("a.back", { href: backTo("placement") }, "Placement");
  page.root.append(h("div.title", back, title, state), body);

  function render([decision]) {
    const { job, name, reason, roles } = decision;
    page.title = `Placement of ${name}`;
    patch(title, name);
    patch(state, badge(outcome(decision)));
    return [
      reason && callout(tone(outcome(decision)), "Why", reason),
      facts([
        ["Decision", h("span.mono", decision.id)],
        ["Job", job ? h("a.mono", { href: address(["jobs", job]) }, job) : "None: a forecast"],
        ["Attempt", decision.attempt || ""],
        ["User", decision.user],
        ["Runtime", decision.runtime],
        ["Strategy", decision.strategy],
        ["Asked", clock(decision.time)],
        ["Decided", decision.decided_at && clock(decision.decided_at)],
      ]),
      roles.length ? roles.map(verdicts) : empty("No verdicts", "No node was judged."),
    ];
  }

  page.live(body, () => request("history", { decision: id }), render);
}

function verdicts({ role, replicas, request: each, room: capacity, pinned, candidates, nodes }) {
  // A predicate that allows any number on every node says nothing.
  const limiting = nodes.flatMap(({ predicates }) =>
    Object.keys(predicates).filter((name) => predicates[name] !== null),
  );
  const columns = [
    ["Node", (node) => h("strong", node.node), "lead name"],
    ["Placed", (node) => node.placed > 0 && h("span.badge.good", node.placed), "number"],
    ["Capacity", (node) => h("strong", node.room ?? "any"), "number"],
    ...[...new Set(limiting)].map((name) => [
      sentence(resourceLabel(name)),
      (node) => verdict(node, name),
      "number",
    ]),
    ["Limited by", (node) => node.reasons.join("; "), "message"],
  ];
  const summary = [
    `${count(replicas, "replica")}${resources(each) && `, each ${resources(each)}`}.`,
    `There is capacity for ${capacity?.toLocaleString("en") ?? "any number"} on ${count(candidates, "node")}.`,
    nodes.length < candidates && `The best ${nodes.length} are shown.`,
    !pinned && "kube-scheduler chooses the nodes.",
    "Each column says how many replicas that predicate allows.",
  ];
  return h(
    "section.verdicts",
    { key: role },
    h("h2", "Role ", h("span.mono", role)),
    h("p.muted", summary.filter(Boolean).join(" ")),
    table(`Verdicts for ${role}`, columns, nodes, (node) => node.node),
  );
}

function verdict({ predicates, room: capacity }, name) {
  const allowed = predicates[name] ?? null;
  if (allowed === null) return h("span.muted", "any");
  return h("span", { class: allowed === capacity && `limit ${capacity ? "warn" : "bad"}` }, allowed);
}

import { request } from "../api.js";
import { h, patch } from "../dom.js";
import { address } from "../page.js";
import { badge, cursor, empty, heading, pager, table, when } from "../parts.js";

const PAGE = 50;
const FEW_NODES = 3;

export function outcome({ status, forecast }) {
  if (forecast) return status === "success" ? "fits" : "does not fit";
  return { success: "placed", failed: "withdrawn", killed: "cancelled" }[status] ?? status;
}

const name = (decision) => [
  h("a", { href: address(["placement", decision.id]) }, decision.name),
  h("small", decision.forecast ? "forecast" : `attempt ${decision.attempt}`),
];
const result = (decision) => [
  badge(outcome(decision)),
  decision.reason && h("small.reason", { title: decision.reason }, decision.reason),
];
const where = ({ nodes }) =>
  nodes.slice(0, FEW_NODES).join(", ") +
  (nodes.length > FEW_NODES ? ` and ${nodes.length - FEW_NODES} more` : "");

const COLUMNS = [
  ["Job", name, "lead"],
  ["Outcome", result, "lead status"],
  ["Runtime", (decision) => decision.runtime],
  ["Strategy", (decision) => decision.strategy, "tight"],
  ["Replicas", (decision) => decision.replicas, "tight"],
  ["Nodes", where, "roomy"],
  ["Asked", (decision) => when(decision.time), "tight number"],
];

export function placementView(page) {
  const [option, list] = [h("label.check"), h("div.stack")];
  page.root.append(h("div.title", heading("Placement"), option), list);
  const forecasts = () => Boolean(page.get("forecasts"));

  function drawOption() {
    const onchange = ({ target }) => page.go({ forecasts: target.checked && "1", page: "" });
    patch(
      option,
      h("input", { type: "checkbox", checked: forecasts(), onchange }),
      "Show forecasts",
    );
  }

  function render(decisions) {
    const shown = decisions.slice(0, PAGE);
    const why = "Each Kubernetes job that the placement engine schedules leaves one here.";
    return [
      shown.length
        ? table("Decisions", COLUMNS, shown, ({ id }) => id)
        : empty("No decisions yet", why),
      pager(page, decisions.length > PAGE && shown.at(-1).id),
    ];
  }

  page.onquery = drawOption;
  drawOption();
  page.live(
    list,
    () =>
      request("history", { limit: PAGE + 1, before: cursor(page), with_forecasts: forecasts() }),
    render,
  );
}

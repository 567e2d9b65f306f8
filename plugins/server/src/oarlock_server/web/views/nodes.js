import { request } from "../api.js";
import { h, patch } from "../dom.js";
import { amount, quantity, resourceLabel, resources, resourcesIn } from "../format.js";
import { address } from "../page.js";
import { badge, chips, cursor, empty, filter, heading, legend, meter } from "../parts.js";
import { pager, pairs, select, table } from "../parts.js";

const PAGE = 100;
const MAX_CELLS = 16;
const MAIN = ["gpu", "cpu", "memory"];
const LEGEND = [
  ["used", "In use"],
  ["held", "Held for replicas"],
  ["free", "Idle"],
];

export function nodesView(page) {
  const [filters, list] = [h("div.filters", { role: "search" }), h("div.stack")];
  page.root.append(h("div.title", heading("Nodes"), legend(LEGEND)), filters, list);
  let runtimes = [];

  function drawFilters() {
    const options = runtimes.map(({ name }) => [name, name]);
    const chosen = page.get("runtime") || runtimes.find((runtime) => runtime.default)?.name;
    patch(
      filters,
      filter(page, "Search", "search", "Name, label or taint"),
      chosen && select("Runtime", chosen, options, (runtime) => page.go({ runtime, page: "" })),
    );
  }

  async function load() {
    runtimes = await request("runtimes");
    drawFilters();
    return request("nodes", { runtime: page.get("runtime") });
  }

  function render(quota) {
    const all = [...quota.unusable, ...quota.nodes];
    if (!all.length) return empty("No nodes", "This runtime reports none.");
    const word = page.get("search").trim().toLowerCase();
    const found = all.filter((node) =>
      [node.name, ...node.taints, ...pairs(node.labels)].join(" ").toLowerCase().includes(word),
    );
    const start = Math.max(0, Number(cursor(page)) || 0);
    const shown = found.slice(start, start + PAGE);
    return [
      totals(quota),
      shown.length
        ? table("Nodes", columns(all), shown, (node) => node.name)
        : empty("No nodes match", "Try part of a name, a label or a taint."),
      pager(page, start + PAGE < found.length && start + PAGE, ["Previous", "Next"]),
    ];
  }

  page.onquery = drawFilters;
  drawFilters();
  page.refreshOnEvents();
  page.live(list, load, render);
}

function totals({ nodes, unusable, total, idle }) {
  const tile = (name, figure, rest) =>
    h("div.card", { key: name }, h("dt", name), h("dd", h("strong", figure), ` ${rest}`));
  const idleOf = (name) => {
    const [free, whole] = [idle, total].map((table) => amount(name, quantity(table[name])));
    return tile(resourceLabel(name), free, `of ${whole} idle`);
  };
  const all = nodes.length + unusable.length;
  return h("dl.tiles", tile("Nodes", nodes.length, `of ${all} usable`), MAIN.map(idleOf));
}

function columns(nodes) {
  const name = (node) => [h("strong", node.name), node.taints.length > 0 && chips(node.taints)];
  const heldFor = ([job, held]) =>
    h(
      "small.held",
      { key: job },
      `${resources(held)} held for `,
      h("a", { href: address(["jobs", job]) }, job),
    );
  const state = ({ problem, held_for }) => [
    badge(problem ? "unusable" : "ready"),
    problem && h("small", problem),
    Object.entries(held_for ?? {}).map(heldFor),
  ];
  const others = resourcesIn(...nodes.map((node) => node.total)).filter(
    (resource) => resource.includes("/") && nodes.some((node) => quantity(node.total[resource])),
  );
  const gauge = (resource) => [resourceLabel(resource), (node) => usage(node, resource), "gauge"];
  return [
    ["Node", name, "lead"],
    ["State", state, "lead status"],
    ...[...MAIN, ...others].map(gauge),
  ];
}

function usage(node, name) {
  const [total, idle, held] = [node.total, node.idle, node.pending].map((t) => quantity(t[name]));
  if (!total) return "";
  if (node.problem) return h("span.muted", amount(name, total));
  const used = Math.max(0, total - idle - held);
  const cell = (_, n) => h(`i.${n < used ? "used" : n < used + held ? "held" : "free"}`);
  const parts = [
    ["used", used],
    ["held", held],
  ];
  return [
    name === "gpu" && total <= MAX_CELLS
      ? h("div.cells", { "aria-hidden": "true" }, Array.from({ length: total }, cell))
      : meter(`${resourceLabel(name)} of ${node.name}`, total, parts),
    h(
      "small",
      `${amount(name, used)} of ${amount(name, total)} in use`,
      held > 0 && `, ${amount(name, held)} held`,
    ),
  ];
}

// Signs in, and shows the view that the address names.

import { connection, request, token } from "./api.js";
import { h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { Page } from "./page.js";
import { empty, heading } from "./parts.js";
import { decisionView } from "./views/decision.js";
import { jobView } from "./views/job.js";
import { jobsView } from "./views/jobs.js";
import { nodesView } from "./views/nodes.js";
import { placementView } from "./views/placement.js";
import { queuesView } from "./views/queues.js";
import { signInView } from "./views/sign-in.js";

// Loaded on first use, with its plots.
async function sweepView(page, id) {
  const view = await import("./views/sweep.js").catch((error) => {
    page.root.append(heading(id), empty("This cannot be shown", "Reload the page."));
    reportError(error);
  });
  if (!page.signal.aborted) view?.sweepView(page, id);
}

// For each section: its list, and the view of one item.
const VIEWS = new Map([
  ["jobs", [jobsView, jobView]],
  ["sweeps", [undefined, sweepView]],
  ["queues", [queuesView]],
  ["nodes", [nodesView]],
  ["placement", [placementView, decisionView]],
]);
const $ = (selector) => document.querySelector(selector);
let user, page;

function missingView({ root }) {
  const home = h("a.button", { href: "#/jobs" }, "See the jobs");
  root.append(heading("Not found"), empty("No such page", "Check the address.", home));
}

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

async function route(event) {
  if (!user) return;
  const [where, search] = location.hash.slice(1).split(/\?(.*)/s);
  const path = where.split("/").filter(Boolean).map(decode);
  const query = new URLSearchParams(search);
  if (!path.length) path.push("jobs");
  if (page?.path.join("/") === path.join("/")) return page.setQuery(query);
  const fromItem = page?.path.length > 1;
  if (page && !fromItem && VIEWS.has(page.path[0])) page.rememberPlace();
  page?.close();
  page = new Page(path, query, user);
  if (fromItem && path.length === 1) page.restorePlace();
  page.title = path[1] ?? sentence(path[0]);
  const section = path[0] === "sweeps" ? "jobs" : path[0];
  for (const link of document.querySelectorAll("#bar nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  $("main").replaceChildren(page.root);
  scrollTo(0, 0);
  await (VIEWS.get(path[0])?.[path.length - 1] ?? missingView)(page, path[1]);
  if (event) $("h1")?.focus({ preventScroll: true });
}

function enter(who) {
  user = who;
  $("#bar").hidden = $("#skip").hidden = false;
  patch($("#user"), h("strong", who.user), who.role !== who.user && ` ${who.role}`);
  route();
}

function signIn(message = "", secret = "") {
  page?.close();
  user = page = undefined;
  token.forget();
  document.title = "Sign in · Oarlock";
  $("#bar").hidden = $("#skip").hidden = true;
  patch($("#connection"));
  signInView($("main"), { message, secret }, (who) => {
    enter(who);
    $("h1").focus();
  });
}

history.scrollRestoration = "manual"; // a list is drawn too late for the browser's own
addEventListener("hashchange", route);
$("#skip").onclick = () => $("h1").focus();
$("#sign-out").onclick = () => signIn();
connection.addEventListener("refused", () => signIn("Your token is no longer valid."));
connection.addEventListener("online", () => patch($("#connection")));
connection.addEventListener("offline", () => {
  if (token.get()) patch($("#connection"), "The server cannot be reached. Reconnecting…");
});

if (token.get()) {
  request("whoami").then(enter, (error) => {
    if (error.status !== 401) signIn(sentence(error.message), token.get());
  });
} else {
  signIn();
}

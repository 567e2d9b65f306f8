// A job's output folder. It is read only when asked for: on a cluster, that may start a pod.

import { post } from "../api.js";
import { commands } from "../commands.js";
import { h, patch } from "../dom.js";
import { amount, clock, count, sentence } from "../format.js";
import { table } from "../parts.js";
import { MAX_BYTES, TooLargeError, download } from "./download.js";
import { owns, whoMay } from "./owners.js";

// On a cluster, its files are then on their way to its pods or from them.
const MOVING = ["pending", "restarting", "scaling", "terminating"];
const size = (bytes) => (bytes < 1024 ? `${bytes} B` : `${amount("memory", bytes)}B`);

/** The page's query has the folder, as `files`. */
export function filesPanel(page) {
  const title = h("h2", { tabindex: -1 }, "Output files");
  const [controls, listing] = [h("div.actions"), h("div.folder")];
  const news = h("div.transfer", { role: "status" });
  const head = h("div.title", title, controls);
  const element = h("section.job-files", { hidden: true }, head, news, listing);
  let [listed, downloading] = [null, null];

  function copyCommand(job, path) {
    const words = ["oarlock", "cp", `${job.id}:${path === "." ? "" : path}`, path === "." ? job.id : "."];
    return h("code", commands({ commands: { words } })[0][1]);
  }

  async function save(job, path) {
    downloading?.abort();
    const { signal } = (downloading = new AbortController());
    const cancel = () => {
      downloading.abort();
      title.focus();
      patch(news);
    };
    const progress = (text) =>
      patch(
        news,
        h("p", `Downloading ${path}`, h("span", { "aria-hidden": "true" }, text)),
        h("button", { type: "button", onclick: cancel }, "Cancel"),
      );
    progress("…");
    news.scrollIntoView({ block: "nearest" });
    try {
      const tell = (done, whole) => progress(`: ${size(done)} of ${size(whole)}`);
      const bytes = await download(job.id, path, AbortSignal.any([signal, page.signal]), tell);
      patch(news, h("p", `Downloaded ${path} (${size(bytes)}).`));
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof TooLargeError) return offerCommand(job, path);
      patch(news, h("p.problem", `${path} was not downloaded: ${error.message}`));
    }
  }

  function offerCommand(job, path) {
    downloading?.abort();
    const why = `${path} is over ${size(MAX_BYTES)}, which is too much for this tab's memory.`;
    patch(news, h("p", `${why} Copy it with `, copyCommand(job, path)));
    news.scrollIntoView({ block: "nearest" });
  }

  const folderLink = (text, path) =>
    h("a", { href: page.link({ files: path }), onclick: () => title.focus() }, text);

  function folder(job, path, { entries, cut }) {
    const inside = (name) => (path === "." ? name : `${path}/${name}`);
    function name(entry) {
      const full = inside(entry.name);
      if (entry.kind === "folder") return folderLink(`${entry.name}/`, full);
      if (entry.kind !== "file") return [entry.name, entry.kind === "link" && h("small", "a link")];
      const onclick = () => (entry.size > MAX_BYTES ? offerCommand : save)(job, full);
      const attributes = { type: "button", "aria-label": `Download ${entry.name}`, onclick };
      return h("button.file", attributes, entry.name);
    }
    const columns = [
      ["Name", name, "lead"],
      ["Size", (entry) => (entry.kind === "file" ? size(entry.size) : ""), "number"],
      ["Modified", (entry) => (entry.modified_at ? clock(entry.modified_at) : ""), "tight"],
    ];
    const shown = `This list was cut: it has only ${count(entries.length, "name")} of the folder's.`;
    return [
      cut && h("p.cut", shown),
      entries.length > 0 && table("Output files", columns, entries, (entry) => entry.name),
      !entries.length && !cut && h("p.muted", "This folder is empty."),
      (entries.length > 0 || cut) &&
        h("p.muted", "To copy the whole folder: ", copyCommand(job, path)),
    ];
  }

  function trail(path) {
    const parts = path === "." ? [] : path.split("/");
    const steps = ["output", ...parts].map((text, n) =>
      n === parts.length ? h("strong", text) : [folderLink(text, parts.slice(0, n).join("/") || "."), " / "],
    );
    return h("nav", { "aria-label": "Folders" }, steps);
  }

  async function list(job, path) {
    const mine = (listed = { path, status: job.status });
    if (listing.key !== path) patch(listing, trail(path), h("p.muted", "Loading…"));
    listing.key = path;
    const content = await post("verbs/files", { job: job.id, path }).then(
      (found) => folder(job, path, found),
      (error) => h("p.problem", { role: "alert" }, sentence(error.message)),
    );
    if (listed === mine) patch(listing, trail(path), content);
  }

  function show(job) {
    element.hidden = !(job.output_dir && job.attempt);
    if (element.hidden) return;
    if (!owns(page.user, job)) {
      return patch(controls, h("p.muted", whoMay(page.user, job, "see and download them")));
    }
    const path = page.get("files");
    const onclick = () => (path ? list(job, path) : page.go({ files: "." }));
    patch(controls, h("button", { type: "button", onclick }, path ? "Refresh" : "Show files"));
    if (!path) forget();
    else if (listed?.path !== path) list(job, path);
    else if (listed.status !== job.status && !MOVING.includes(job.status)) list(job, path);
  }

  function forget() {
    listed = listing.key = null;
    patch(listing);
  }

  function close() {
    element.hidden = true;
    forget();
  }

  return { element, show, close };
}

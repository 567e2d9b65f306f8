// What a job is, in a few words each.

import { commands } from "../commands.js";
import { h } from "../dom.js";
import { clock, resources } from "../format.js";
import { address } from "../page.js";
import { chips, facts, pairs } from "../parts.js";
import { ranFor } from "./jobs.js";

const link = (text, path, query) => h("a", { href: address(path, query) }, text);

/** `sweep` is the one that it is a point of, if that could be loaded. */
export function details(job, sweep) {
  const placed = job.gang_scheduler === "placement" && job.attempt > 0;
  const [labels, parameters] = [pairs(job.labels), pairs(job.point?.parameters ?? {})];
  const ran = commands(job).map(([role, command]) => [
    Object.keys(job.commands).length > 1 ? `Command of ${role}` : "Command",
    h("code.command", command),
    "whole",
  ]);
  return facts([
    ...ran,
    ["Id", h("span.mono", job.id)],
    ["Sweep", job.point && link(sweep?.name ?? job.point.sweep, ["sweeps", job.point.sweep])],
    ["User", job.user && link(job.user, ["jobs"], { user: job.user })],
    ["Queue", link(job.queue, ["jobs"], { queue: job.queue, runtime: job.runtime })],
    ["Place in queue", job.place],
    ["Priority", job.priority],
    ["Runtime", job.runtime],
    ["Framework", job.framework],
    ["Resources", resources(job.resources)],
    ["Target size", job.target],
    ["Submitted", clock(job.submitted_at)],
    ["Started", job.started_at && clock(job.started_at)],
    ["Finished", job.finished_at && clock(job.finished_at)],
    ["Duration", ranFor(job)],
    ["Restarts", job.restarts],
    ["Placement", placed && link("Latest decision", ["placement", job.id])],
    ["Commit", job.git_commit && h("span.mono", job.git_commit.slice(0, 12))],
    ["Parameters", parameters.length > 0 && chips(parameters), "wide"],
    ["Labels", labels.length > 0 && chips(labels), "wide"],
    ["Output", job.output_dir && h("span.mono", job.output_dir), "wide"],
    ["Snapshot folder", job.snapshot_dir && h("span.mono", job.snapshot_dir), "wide"],
  ]);
}

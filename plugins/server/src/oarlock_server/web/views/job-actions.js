// Stop, Suspend, Resume and Rerun.

import { post, request } from "../api.js";
import { h, patch } from "../dom.js";
import { FINAL, sentence } from "../format.js";
import { address } from "../page.js";
import { owns, whoMay } from "./owners.js";
import { ask } from "./question.js";

/** `refocus` is called after an action, because its button may go. */
export function actionBar(page, refocus) {
  const element = h("div.actions.job-actions");
  let problem = {};

  function done() {
    refocus();
    page.refresh();
  }

  async function resume(job) {
    problem = {};
    await post(`jobs/${job.id}/resume`, {}).then(done, (error) => {
      problem = { status: job.status, text: sentence(error.message) };
      page.draw();
    });
  }

  function show(job) {
    const live = !FINAL.includes(job.status);
    const offered = [
      // A point's rerun takes its place in the sweep.
      !(job.point && (live || job.point.replaced)) && ["Rerun", () => rerun(page, job)],
      job.status === "suspended" && ["Resume", () => resume(job)],
      live &&
        !["suspended", "terminating"].includes(job.status) && [
          "Suspend",
          () => suspend(page, job, done),
        ],
      live && ["Stop", () => stop(page, job, done), "danger"],
    ].filter(Boolean);
    if (!owns(page.user, job)) {
      const verbs = offered.map(([name]) => name.toLowerCase()).reverse();
      const what = `${new Intl.ListFormat("en-GB", { type: "disjunction" }).format(verbs)} it`;
      return patch(element, verbs.length > 0 && h("p.muted", whoMay(page.user, job, what)));
    }
    patch(
      element,
      problem.status === job.status && h("p.problem", { role: "alert" }, problem.text),
      job.point?.replaced && h("p.muted", "It has been rerun. Its sweep has the newer job."),
      offered.map(([name, onclick, kind]) =>
        h("button", { key: name, type: "button", class: kind, onclick }, name),
      ),
    );
  }

  return { element, show, close: () => patch(element) };
}

function stop(page, job, done) {
  const force = h("input", { type: "checkbox" });
  ask(page, {
    title: `Stop ${job.name}?`,
    content: [
      h("p", "Its replicas are told to exit, and it cannot be resumed. Logs and output are kept."),
      h("label.check", force, "Kill at once, with no grace period"),
    ],
    confirm: "Stop job",
    danger: true,
    act: () => post(`jobs/${job.id}/stop`, { force: force.checked }),
    done,
  });
}

function suspend(page, job, done) {
  const text =
    "Its replicas are told to exit, and what it holds is freed. When it is resumed, its command " +
    "starts again with the same output folder, so work that it has not saved there is lost.";
  ask(page, {
    title: `Suspend ${job.name}?`,
    content: h("p", text),
    confirm: "Suspend job",
    act: () => post(`jobs/${job.id}/suspend`, {}),
    done,
  });
}

function rerun(page, job) {
  const resume = h("input", { type: "checkbox" });
  // One for the question, so that trying again after a lost answer makes no second job.
  // `randomUUID` would need HTTPS.
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "content-type": "application/json", "idempotency-key": key };
  const body = () => JSON.stringify({ jobs: [job.id], resume: resume.checked });
  const choice = FINAL.includes(job.status)
    ? job.output_dir && h("label.check", resume, "Resume in its output folder")
    : h("p", "This one goes on. Once it has ended, a rerun can resume in its output folder.");
  ask(page, {
    title: `Rerun ${job.name}?`,
    content: [h("p", "A new job is submitted, with the same code, command and settings."), choice],
    confirm: "Rerun job",
    act: () => request("reruns", {}, { method: "POST", headers, body: body() }),
    done: ({ jobs }) => (location.hash = address(["jobs", jobs[0].id])),
  });
}

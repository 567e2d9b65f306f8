import { post } from "../api.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";

export const mayStop = ({ role, user }, job) =>
  role === "admin" || (role === "user" && job.user === user);

export function confirmStop(page, job, stopped) {
  const force = h("input", { type: "checkbox" });
  const problem = h("p.problem", { role: "alert" });

  async function stop() {
    problem.textContent = "";
    try {
      await post(`jobs/${job.id}/stop`, { force: force.checked });
      dialog.close();
      stopped();
      page.refresh();
    } catch (error) {
      problem.textContent = sentence(error.message);
    }
  }

  const dialog = h(
    "dialog.card",
    { "aria-labelledby": "question", onclose: () => dialog.remove() },
    h("h2", { id: "question" }, `Stop ${job.name}?`),
    h("p", "Its replicas are told to exit, and it cannot be resumed. Logs and output are kept."),
    h("label.check", force, "Kill at once, with no grace period"),
    problem,
    h(
      "div.actions",
      h("button", { type: "button", autofocus: true, onclick: () => dialog.close() }, "Cancel"),
      h("button.danger.primary", { type: "button", onclick: stop }, "Stop job"),
    ),
  );
  page.root.append(dialog);
  dialog.showModal();
}

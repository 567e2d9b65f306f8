// Asks before something is done to a job.

import { h } from "../dom.js";
import { sentence } from "../format.js";

/** `act` does it. If that fails, the question stays and says why. `done` gets its result. */
export function ask(page, { title, content, confirm, danger, act, done }) {
  const problem = h("p.problem", { role: "alert" });

  async function onclick() {
    if (button.ariaDisabled) return;
    [problem.textContent, button.ariaDisabled] = ["", "true"];
    try {
      const result = await act();
      dialog.close();
      if (!page.signal.aborted) done(result);
    } catch (error) {
      [problem.textContent, button.ariaDisabled] = [sentence(error.message), null];
    }
  }

  const button = h("button.primary", { type: "button", class: danger && "danger", onclick }, confirm);
  const cancel = { type: "button", autofocus: true, onclick: () => dialog.close() };
  const dialog = h(
    "dialog.card",
    { "aria-labelledby": "question", onclose: () => dialog.remove() },
    h("h2", { id: "question" }, title),
    content,
    problem,
    h("div.actions", h("button", cancel, "Cancel"), button),
  );
  page.root.append(dialog);
  dialog.showModal();
}

import { request, token } from "../api.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";

export function signInView(parent, { message, secret }, enter) {
  const problem = h("p.problem", { id: "problem", role: "alert" }, message);
  const input = h("input", {
    type: "password",
    required: true,
    autocomplete: "current-password",
    "aria-describedby": "problem",
  });
  input.value = secret;

  async function onsubmit(event) {
    event.preventDefault();
    const secret = input.value.trim();
    problem.textContent = "";
    try {
      const user = await request("whoami", {}, { secret });
      token.set(secret);
      enter(user);
    } catch (error) {
      const wrong = error.status === 401;
      problem.textContent = wrong
        ? "That token is wrong, or was revoked."
        : sentence(error.message);
      input.ariaInvalid = String(wrong);
      input.focus();
      input.select();
    }
  }

  parent.replaceChildren(
    h(
      "form.card.sign-in",
      { onsubmit },
      h("img", { src: "static/icon.svg", alt: "" }),
      h("h1", "Sign in to Oarlock"),
      h("label.field", h("span", "Token"), input),
      problem,
      h("button.primary", "Sign in"),
      h(
        "p.muted",
        "The server prints a token when it first starts, and an administrator can make more. ",
        "This tab keeps yours until you close it.",
      ),
    ),
  );
  input.focus();
}

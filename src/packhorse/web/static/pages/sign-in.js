import { signInWithToken } from "../api.js";
import { h } from "../dom.js";
import { sentence } from "../live.js";
import { field } from "../widgets.js";

export default function signIn({ complaint, onSignedIn }) {
  const problem = h("p.problem", { role: "alert" }, complaint && sentence(complaint));
  const token = h("input", { type: "password", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    signInWithToken(token.value.trim()).then(onSignedIn, (error) => {
      problem.textContent = error.status === 401 ? "That token is wrong, expired or revoked." : sentence(error.message);
    });
  };
  return h(
    "form.card.stack.narrow",
    { onsubmit },
    h("h1", "Sign in"),
    problem,
    h("p", "Run ", h("code", "packhorse ui"), " and open the link that it prints, or give a token."),
    field("Token", token),
    h("div.controls", h("button.primary", "Sign in")),
  );
}

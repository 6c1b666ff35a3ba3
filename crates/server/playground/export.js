// What can be taken away: a submission file, and a curl command.

import { toJson } from "./api.js";

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

const exported = document.getElementById("exported");
const copy = document.getElementById("copy");
let isCurl = false;

export const isShowingCurl = () => isCurl;

function show(text) {
  Object.assign(exported, { hidden: false, textContent: text });
  Object.assign(copy, { hidden: false, textContent: "Copy" });
}

// `model` and `base` are the server's descriptions.
export function downloadSubmission(model, submission, base) {
  const blob = new Blob([`${JSON.stringify(submission, null, 2)}\n`], { type: "application/json" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: "submission.json" });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  const onto = ` --onto ${base.submission_id ?? "BASE"}  # Give it a model_name that is free there`;
  isCurl = false;
  show(`mkml submit submission.json${model.parent ? onto : ""}`);
}

// The key itself stays out of it, since commands get pasted and shared.
export function showCurl(route, body, hasKey) {
  const key = hasKey ? ' -H "Authorization: Bearer $MKML_API_KEY"' : "";
  isCurl = true;
  show(`curl ${quoted(new URL(route, location).href)}${key} --data-raw ${quoted(toJson(body))}`);
}

// In place of a command that the settings no longer give.
export const showProblem = (message) => show(`# ${message}`);

copy.addEventListener("click", async () => {
  getSelection().selectAllChildren(exported);
  // Only HTTPS and localhost have the newer interface.
  if (navigator.clipboard) await navigator.clipboard.writeText(exported.textContent);
  else document.execCommand("copy");
  copy.textContent = "Copied";
});

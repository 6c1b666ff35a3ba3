// The settings form, as parts of a request and of a submission file.

import { Failure } from "./api.js";

export const form = document.getElementById("settings");
export const fields = form.elements;

const named = (root) => [...root.querySelectorAll("[name]")];
const group = (id) => [...form.querySelectorAll(`[data-group=${id}] [name]`)].filter((field) => field !== fields.seed);
const isTemplate = (field) => field.name.endsWith("_template");
const labelOf = (field) => field.closest("label").firstChild.textContent.trim();

// A template's newlines matter, and would not show.
const ESCAPES = { "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t" };
const UNESCAPES = Object.fromEntries(Object.entries(ESCAPES).map(([character, escape]) => [escape, character]));

function spell(field, value) {
  if (!isTemplate(field)) return JSON.stringify(value);
  return value === "" ? '""' : value.replace(/[\\\n\r\t]/g, (character) => ESCAPES[character]);
}

function read(field) {
  if (isTemplate(field)) return field.value === '""' ? "" : field.value.replace(/\\[\\nrt]/g, (escape) => UNESCAPES[escape]);
  if (field.type === "number") return field.valueAsNumber;
  try {
    return JSON.parse(field.value);
  } catch {
    const example = field.dataset.json ? `JSON, such as ${field.dataset.json}` : 'a JSON list, such as ["\\n"]';
    throw new Failure(`${field.name} must be ${example}`, field.name);
  }
}

const filled = (id) => Object.fromEntries(group(id).filter((field) => field.value !== "").map((field) => [field.name, read(field)]));

const overrides = () => ({ generation_params: filled("generation_params"), formatter: filled("formatter") });

// Names are filled in when sending, so that renaming keeps the turns apart.
export const senderOf = (turn) => (turn.isBot ? fields.bot_name : fields.user_name).value;

export function chatBody(turns) {
  const persona = ["bot_name", "user_name", "memory", "prompt"].map((name) => [name, fields[name].value]);
  const chat_history = turns.map((turn) => ({ sender: senderOf(turn), message: turn.message }));
  const seed = fields.seed.value === "" ? undefined : BigInt(fields.seed.value);
  const notes = [
    { text: fields.lore.value, depth: turns.length },
    { text: fields.authors_note.value, depth: fields.depth.valueAsNumber },
  ].filter(({ text }) => text !== "");
  return { ...Object.fromEntries(persona), chat_history, notes, ...overrides(), seed };
}

// Null for a blend, whose models each have their own.
export function showServerValues(submission) {
  for (const id of ["generation_params", "formatter"]) {
    for (const field of group(id)) {
      const value = submission ? spell(field, submission[id][field.name] ?? null) : "";
      if (field.options) field.options[0].text = `Server's ${value && `(${value})`}`;
      else field.placeholder = value;
    }
  }
}

// The key is left out, since anything on this origin could read it.
const kept = () => named(form).filter((field) => field !== fields.api_key);

export const values = () => Object.fromEntries(kept().map((field) => [field.name, field.value]));

export function restore(saved) {
  for (const field of kept()) field.value = saved[field.name] ?? field.value;
}

export function check() {
  const invalid = named(form).find((field) => !field.validity.valid);
  if (invalid) throw new Failure(`${invalid.name} is not valid: ${invalid.validationMessage}`, invalid.name);
}

// Marks the field at fault, and returns the message in the page's words.
export function blame(error) {
  for (const field of named(form)) field.removeAttribute("aria-invalid");
  const field = error?.field && error.field.split(/[.[]/).map((name) => fields.namedItem(name)).find(Boolean);
  if (!field?.name) return error?.message ?? "";
  field.setAttribute("aria-invalid", "true");
  field.closest("label").hidden = false;
  field.closest("details")?.setAttribute("open", "");
  // Whoever is editing another setting is left to it.
  if (field === fields.api_key || !document.activeElement.matches("#settings [name]")) field.focus();
  return error.message.startsWith(error.field) ? labelOf(field) + error.message.slice(error.field.length) : error.message;
}

for (const field of group("formatter").filter(isTemplate)) {
  field.addEventListener("focus", () => {
    if (field.value !== "") return;
    field.value = field.placeholder;
    field.select();
  });
  field.addEventListener("blur", () => {
    if (field.value === field.placeholder) field.value = "";
  });
}

form.addEventListener("submit", (event) => event.preventDefault());

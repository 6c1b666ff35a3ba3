// The page's state, and what changes it.

import { Failure, request } from "./api.js";
import { downloadSubmission, isShowingCurl, showCurl, showProblem } from "./export.js";
import * as settings from "./settings.js";
import * as storage from "./storage.js";
import { find, showBallot, showCandidates, showDetails, showModels, showText, showTurns } from "./view.js";

const BLIND_ATTEMPTS = 3;
const MOST_SIGNED = 500;
const LOADING_POLL_MS = 1000;
const NO_CHAT = {
  // Each is { isBot, message }. They change only once the server has answered.
  turns: [],
  // The answer that gave the last turn, with the candidate that is `picked`.
  answer: null,
  // A battle that awaits its vote, with the `history` that it replies to.
  battle: null,
  // A message that got no reply. It is back in the box, and Retry sends it.
  isUnsent: false,
};

const state = {
  chat: NO_CHAT,
  // The chat before Clear.
  cleared: null,
  // Empty for the base, and for no comparison.
  model: "",
  rival: "",
  // The replies whose authors have been shown, each with the message that it answered.
  signed: [],
};
let models = [];
// The request under way: the `history` that it replies to, the `message` that it took from the box, and its `abort`.
let pending = null;
let verdict = "";

const box = find("message");
const ask = (route, body, signal) => request(route, { key: settings.fields.api_key.value, body, signal });
const chosenName = () => state.model || models[0]?.id;
const withBot = (history, message) => [...history, { isBot: true, message }];
const beforeDraft = (message) => (message && box.value ? `${message}\n${box.value}` : message || box.value);

function save() {
  // A reload ends the request under way, so its message is saved as a draft.
  const chat = pending?.message ? { ...state.chat, isUnsent: true } : state.chat;
  const saved = { ...state, chat, settings: settings.values(), draft: beforeDraft(pending?.message) };
  try {
    storage.save(saved);
  } catch (error) {
    showText("notice", `This browser does not keep the chat over a reload: ${error.message}`);
  }
}

function restore() {
  const saved = storage.load();
  if (!saved) return;
  const { settings: values, draft, ...rest } = saved;
  settings.restore(values);
  box.value = draft;
  Object.assign(state, rest);
}

const signature = (history, reply) => JSON.stringify([history.at(-1)?.message, reply]);

function sign(history, replies) {
  state.signed = [...state.signed, ...replies.map((reply) => signature(history, reply))].slice(-MOST_SIGNED);
}

// What Send would ask, or with an empty box what Retry would.
function nextHistory() {
  const { turns, battle } = state.chat;
  const message = box.value.trim();
  return battle?.history ?? (message ? [...turns, { isBot: false, message }] : turns.slice(0, -1));
}

function requestFor(history) {
  const body = settings.chatBody(history);
  return state.rival ? ["battle", { ...body, models: [chosenName(), state.rival] }] : ["chat", { ...body, model: state.model || undefined }];
}

function notices({ answer, battle }) {
  const finishReason = battle ? null : answer?.candidates[answer.picked].finish_reason;
  return [
    verdict,
    (battle ?? answer)?.truncated && "The prompt was cut to fit Prompt tokens, so the model did not see all of it.",
    finishReason === "length" && "The reply was cut at Reply tokens.",
    finishReason === "content_filter" && "The safety model withheld the reply.",
  ];
}

function show() {
  const { turns, answer, battle, isUnsent } = state.chat;
  const isBusy = pending !== null;
  showBallot(isBusy ? null : battle, isBusy, vote);
  showText("notice", isBusy ? "" : notices(state.chat).filter(Boolean).join(" "));
  showTurns(pending ? withBot(pending.history, "…") : (battle?.history ?? turns));
  showCandidates(battle ? null : answer, isBusy, pick);
  showDetails(battle ? null : answer);
  find("send").disabled = isBusy || battle !== null;
  find("stop").hidden = !isBusy;
  find("retry").disabled = isBusy || (turns.length === 0 && !battle && !isUnsent);
  find("clear").disabled = isBusy || (turns.length === 0 && !battle);
  find("undo").hidden = isBusy || state.cleared === null;
  refresh();
}

// For every edit.
function refresh() {
  save();
  if (!isShowingCurl()) return;
  try {
    exportCurl();
  } catch (error) {
    showProblem(error.message);
  }
}

function showError(error) {
  showText("error", settings.blame(error));
  // On a phone, the field at fault is far from the message.
  const field = settings.form.querySelector("[aria-invalid]");
  const isAtField = field !== null && field === document.activeElement;
  const note = find("field-error");
  field?.closest("label").after(note);
  showText("field-error", field ? find("error").textContent : "");
  if (error) (isAtField ? note : find("error")).scrollIntoView({ block: "nearest" });
}

// For what a user asks for: its error is shown, and the page is drawn again.
async function attempt(action) {
  showError(null);
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
  }
  show();
}

async function submissionOf(name) {
  const isBlend = models.find((model) => model.id === name)?.blend;
  return isBlend ? null : ask(`v1/submissions/${encodeURIComponent(name)}`);
}

async function loadModels() {
  models = (await ask("v1/models")).data;
  const name = chosenName();
  showModels(models.map((model) => model.id), name, state.rival);
  const submission = await submissionOf(name);
  if (name === chosenName()) settings.showServerValues(submission);
}

const loadModelsQuietly = () => loadModels().catch(() => {});

async function awaitModels() {
  try {
    await loadModels();
  } catch (error) {
    showError(error);
    if (error.status !== 503) return;
    await new Promise((resolve) => setTimeout(resolve, LOADING_POLL_MS));
    await awaitModels();
    if (models.length > 0 && find("error").textContent === error.message) showError(null);
  }
}

// A fixed seed repeats a reply whose author the user knows, so further attempts go without it.
async function blindBattle(history, body, signal) {
  for (let attempt = 0; attempt < BLIND_ATTEMPTS; attempt++) {
    const battle = await ask("battle", attempt === 0 ? body : { ...body, seed: undefined }, signal);
    if (!battle.replies.some((reply) => state.signed.includes(signature(history, reply)))) return battle;
  }
  throw new Failure("The vote would not be blind, since a model repeats a reply that it was named with. Raise the temperature, or say something new.");
}

async function generate(history, signal) {
  settings.check();
  const [route, body] = requestFor(history);
  if (route === "battle") {
    if (state.rival === chosenName()) throw new Failure("Choose two different models to compare.");
    const battle = await blindBattle(history, body, signal);
    return { ...state.chat, battle: { ...battle, history }, isUnsent: false };
  }
  const start = performance.now();
  const answer = await ask(route, body, signal);
  if (!answer?.candidates?.length) throw new Failure("The answer has no reply. Is there a proxy before the server?");
  sign(history, answer.candidates.map(({ text }) => text));
  const totalSeconds = (performance.now() - start) / 1000;
  return { ...NO_CHAT, turns: withBot(history, answer.model_output), answer: { ...answer, totalSeconds, picked: 0 } };
}

// `message` is what the history's last turn took from the box, if anything.
function replyTo(history, message = "") {
  return attempt(async () => {
    const abort = new AbortController();
    pending = { history, message, abort };
    verdict = "";
    show();
    try {
      state.chat = await generate(history, abort.signal);
      state.cleared = null;
    } catch (error) {
      box.value = beforeDraft(message);
      state.chat = { ...state.chat, isUnsent: message !== "" };
      throw error;
    } finally {
      pending = null;
      loadModelsQuietly();
    }
  });
}

function send() {
  const message = box.value.trim();
  if (!message || pending || state.chat.battle) return;
  box.value = "";
  replyTo([...state.chat.turns, { isBot: false, message }], message);
}

function retry() {
  const { turns, battle, isUnsent } = state.chat;
  if (battle) replyTo(battle.history);
  else if (isUnsent && box.value.trim()) send();
  else if (turns.length > 0) replyTo(turns.slice(0, -1));
}

function pick(picked) {
  const { turns, answer } = state.chat;
  state.chat = { ...state.chat, turns: withBot(turns.slice(0, -1), answer.candidates[picked].text), answer: { ...answer, picked } };
  show();
  find("candidates").querySelectorAll("button")[picked].focus();
}

// Returns what to tell the user. Where the vote may or may not have arrived, it throws, and the choice stays open.
async function castVote(battle, winner) {
  try {
    const names = await ask("vote", { battle_id: battle.battle_id, winner });
    sign(battle.history, battle.replies);
    return winner === "tie" ? `You called it a tie between ${names.models.join(" and ")}.` : `You chose ${names.winner} over ${names.loser}.`;
  } catch (error) {
    if (error.status === 409) return "Your first choice had arrived after all, and that one counts.";
    if ([400, 404, 410].includes(error.status)) return `This vote came too late or was refused: ${error.message}.`;
    throw new Failure(`${error.message} Choose again: a vote never counts twice.`, error.field);
  }
}

async function vote(winner) {
  const { battle } = state.chat;
  showBallot(battle, true, vote);
  await attempt(async () => {
    verdict = await castVote(battle, winner);
    const reply = battle.replies[winner === "tie" ? 0 : winner];
    if (state.chat.battle === battle) state.chat = { ...NO_CHAT, turns: withBot(battle.history, reply) };
  });
  if (document.activeElement === document.body || find("ballot").contains(document.activeElement)) box.focus();
}

// The server makes the file, so that it holds nothing that the server would refuse.
async function exportSubmission() {
  settings.check();
  await loadModels();
  const model = models.find(({ id }) => id === chosenName());
  if (model?.blend) throw new Failure("A blend or a promoted name has no submission. Choose one of its models.");
  const submission = await ask(`v1/submissions/${encodeURIComponent(chosenName())}`, settings.chatBody([]));
  downloadSubmission(model, submission, models[0]);
}

function exportCurl() {
  settings.check();
  showCurl(...requestFor(nextHistory()), !find("key").hidden);
}

// Stop and Undo appear where Send and Clear were, so they would get the second click of a double one.
const unlessDouble = (action) => (event) => event.detail < 2 && action();

const on = (id, type, listener) => find(id).addEventListener(type, listener);

on("composer", "submit", (event) => {
  event.preventDefault();
  send();
});
on("message", "keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
on("message", "input", refresh);
on("settings", "input", show);
on("settings", "focusout", save);
on("retry", "click", retry);
on("stop", "click", unlessDouble(() => pending?.abort.abort()));
on("tie", "click", () => vote("tie"));
on("clear", "click", () => {
  Object.assign(state, { cleared: state.chat, chat: NO_CHAT });
  verdict = "";
  show();
});
on("undo", "click", unlessDouble(() => {
  Object.assign(state, { chat: state.cleared, cleared: null });
  show();
}));
on("chooser", "change", ({ target }) => {
  state.model = target.value === models[0].id ? "" : target.value;
  attempt(loadModels);
});
on("rival", "change", ({ target }) => {
  state.rival = target.value;
  refresh();
});
on("export-submission", "click", () => attempt(exportSubmission));
on("export-curl", "click", () => attempt(exportCurl));
settings.fields.api_key.addEventListener("change", () => loadModels().then(() => showError(null), () => {}));
addEventListener("focus", loadModelsQuietly);

restore();
show();
awaitModels();

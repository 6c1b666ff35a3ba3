// The page's state, and what changes it.

import { Failure, request } from "./api.js";
import { downloadSubmission, showCurl } from "./export.js";
import * as settings from "./settings.js";
import { find, showBallot, showCandidates, showDetails, showModels, showText, showTurns } from "./view.js";

const STORAGE_KEY = `mkml ${location.pathname}`;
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
    localStorage.setItem(STORAGE_KEY, JSON.stringify(saved));
  } catch (error) {
    showText("notice", `This browser does not keep the chat over a reload: ${error.message}`);
  }
}

function restore() {
  try {
    const { settings: values, draft, ...rest } = JSON.parse(localStorage.getItem(STORAGE_KEY));
    settings.restore(values);
    box.value = draft;
    Object.assign(state, rest);
  } catch {
    // Nothing was saved.
  }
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
  showCandidates(answer, isBusy || battle !== null, pick);
  showDetails(answer);
  find("send").disabled = isBusy || battle !== null;
  find("stop").hidden = !isBusy;
  find("retry").disabled = isBusy || (turns.length === 0 && !battle && !isUnsent);
  find("clear").disabled = isBusy || (turns.length === 0 && !battle);
  find("undo").hidden = isBusy || state.cleared === null;
  save();
}

function showError(error) {
  showText("error", settings.blame(error));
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

async function generate(history, signal) {
  settings.check();
  const body = settings.chatBody(history);
  if (state.rival) {
    if (state.rival === chosenName()) throw new Failure("Choose two different models to compare.");
    const battle = await ask("battle", { ...body, models: [chosenName(), state.rival] }, signal);
    return { ...state.chat, battle: { ...battle, history }, isUnsent: false };
  }
  const start = performance.now();
  const answer = await ask("chat", { ...body, model: state.model || undefined }, signal);
  if (!answer?.candidates?.length) throw new Failure("The answer has no reply. Is there a proxy before the server?");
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
}

function vote(winner) {
  const { battle } = state.chat;
  showBallot(battle, true, vote);
  return attempt(async () => {
    try {
      const names = await ask("vote", { battle_id: battle.battle_id, winner });
      verdict = `You chose ${names.winner} over ${names.loser}.`;
    } catch (error) {
      // Otherwise it may yet be counted, so the choice stays open.
      if (![400, 404, 409, 410].includes(error.status)) throw error;
      verdict = `This vote was not counted: ${error.message}.`;
    }
    if (state.chat.battle === battle) state.chat = { ...NO_CHAT, turns: withBot(battle.history, battle.replies[winner]) };
  });
}

async function exportSubmission() {
  settings.check();
  await loadModels();
  const submission = await submissionOf(chosenName());
  if (!submission) throw new Failure("A blend has no submission. Choose one of its models.");
  downloadSubmission(models.find((model) => model.id === chosenName()), submission, settings.overrides(), models[0]);
}

// It asks what Send would, or with an empty box what Retry would.
function exportCurl() {
  settings.check();
  const { turns } = state.chat;
  const message = box.value.trim();
  const history = message ? [...turns, { isBot: false, message }] : turns.slice(0, -1);
  showCurl({ ...settings.chatBody(history), model: state.model || undefined }, !find("key").hidden);
}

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
on("message", "input", save);
on("settings", "input", show);
on("settings", "focusout", save);
on("retry", "click", retry);
on("stop", "click", () => pending?.abort.abort());
on("clear", "click", () => {
  Object.assign(state, { cleared: state.chat, chat: NO_CHAT });
  verdict = "";
  show();
});
on("undo", "click", () => {
  Object.assign(state, { chat: state.cleared, cleared: null });
  show();
});
on("chooser", "change", ({ target }) => {
  state.model = target.value === models[0].id ? "" : target.value;
  attempt(loadModels);
});
on("rival", "change", ({ target }) => {
  state.rival = target.value;
  save();
});
on("export-submission", "click", () => attempt(exportSubmission));
on("export-curl", "click", () => attempt(exportCurl));
settings.fields.api_key.addEventListener("change", () => loadModels().then(() => showError(null), () => {}));
addEventListener("focus", loadModelsQuietly);

restore();
show();
loadModels().catch(showError);

// Draws the page from its state. Text from users and models only ever goes into text nodes.

import { fields, senderOf } from "./settings.js";

export const find = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export function showText(id, text) {
  Object.assign(find(id), { hidden: !text, textContent: text });
}

function button(onclick, disabled, ...children) {
  return Object.assign(element("button", "", ...children), { onclick, disabled });
}

export function showTurns(turns) {
  const bubble = (turn) =>
    element("li", turn.isBot ? "bot" : "user", element("span", "sender", senderOf(turn)), element("span", "text", turn.message));
  const history = find("history");
  history.replaceChildren(...turns.map(bubble));
  // Only the list scrolls, and never the page, in which another field may be in use.
  history.scrollTop = history.scrollHeight;
  find("same-name").hidden = fields.bot_name.value !== fields.user_name.value;
}

const MARKS = { length: "cut", content_filter: "withheld" };
const marked = (text, finishReason) => [element("span", "text", text), MARKS[finishReason] ? element("span", "cut", MARKS[finishReason]) : ""];

export function showBallot(battle, isBusy, vote) {
  const choice = (text, index) => button(() => vote(index), isBusy, ...marked(text, battle.finish_reasons[index]));
  find("ballot").hidden = !battle;
  find("tie").disabled = isBusy;
  find("replies").replaceChildren(...(battle?.replies.map(choice) ?? []));
}

export function showCandidates(answer, isBusy, pick) {
  const item = ({ score, text, finish_reason }, index) => {
    const choice = button(() => pick(index), isBusy, element("span", "score", score?.toFixed(2) ?? "-"), ...marked(text, finish_reason));
    choice.setAttribute("aria-pressed", index === answer.picked);
    return element("li", "", choice);
  };
  find("candidates").replaceChildren(...(answer?.candidates.map(item) ?? []));
  const measure = answer?.reward_input === null ? "mean log-probability" : "the reward model";
  find("ranking").textContent = answer ? `From ${answer.model_name}, ranked by ${measure}. Click one to use it.` : "They appear here, best first.";
}

function figuresOf({ usage, seconds, totalSeconds }) {
  const ms = (time) => `${Math.round(1000 * time)} ms`;
  return {
    Total: ms(totalSeconds),
    Queue: ms(seconds.queue),
    Prefill: ms(seconds.prefill),
    Decode: ms(seconds.decode),
    Ranking: ms(seconds.ranking),
    Generated: `${usage.completion_tokens} tokens`,
    Prompt: `${usage.prompt_tokens} tokens`,
    Cached: `${usage.prompt_tokens_details.cached_tokens} tokens`,
  };
}

export function showDetails(answer) {
  const figures = Object.entries(answer ? figuresOf(answer) : {});
  find("timing").replaceChildren(...figures.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
  find("model-input").textContent = answer?.model_input ?? "";
  find("reward-input").textContent = answer?.reward_input ?? "";
  find("reward").hidden = typeof answer?.reward_input !== "string";
}

// Fine-tunes come and go. One that was chosen stays listed, so that no other answers in its place.
export function showModels(names, model, rival) {
  const fill = (id, chosen, first, label) => {
    const listed = [...new Set([...first, ...names, chosen])];
    if (JSON.stringify(listed) !== JSON.stringify([...find(id).options].map((option) => option.value))) {
      find(id).replaceChildren(...listed.map((name) => new Option(label(name), name)));
    }
    find(id).value = chosen;
    find(id).hidden = listed.length - first.length === 1;
  };
  fill("chooser", model, [], (name) => name);
  fill("rival", rival, [""], (name) => (name ? `Blindly against ${name}` : "No comparison"));
  showText("model", find("chooser").hidden ? model : "");
}

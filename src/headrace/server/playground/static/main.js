// Joins the page's parts.

import { Api } from "./api.js";
import { Composer } from "./composer.js";
import { watchServer } from "./connection.js";
import { Conversation } from "./conversation.js";
import { Dashboard } from "./dashboard.js";
import { Settings } from "./settings.js";
import { followToken, hideAlternatives } from "./tokens.js";

const problem = document.getElementById("problem");
const onProblem = (error) => (problem.textContent = error.message);

const api = new Api();
const settings = new Settings();
const dashboard = new Dashboard();

const conversation = new Conversation({
  stream: (messages, signal) => api.chat(settings.body(messages), signal),
  onBusy(busy) {
    composer.busy = busy;
    if (busy) problem.textContent = "";
  },
  onProblem,
});

const composer = new Composer({
  async onSend(draft) {
    if (!(await conversation.ask(draft))) composer.restore(draft);
  },
  onStop: () => conversation.stop(),
  onProblem,
});

document.getElementById("new-chat").onclick = () => {
  conversation.clear();
  problem.textContent = "";
  document.getElementById("prompt").focus();
};
document.getElementById("scroller").onscroll = followToken;
document.onkeydown = ({ key }) => {
  if (key === "Escape") hideAlternatives();
};

watchServer(api, {
  onModel(model) {
    document.getElementById("model").textContent = model.served_model_name;
    composer.takesImages = model.has_image_understanding;
    settings.offersReasoning = Boolean(model.reasoning_parser);
    if (!model.is_generation) onProblem(new Error("This model embeds or scores text, and cannot chat."));
  },
  onLoads: (loads) => dashboard.add(loads),
});

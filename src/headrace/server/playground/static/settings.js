// Reads the settings as a request's body. A blank field is left out, and the server judges the values of the rest.

const EXAMPLES = {
  tools: [
    {
      type: "function",
      function: {
        name: "get_weather",
        description: "The weather in a city now.",
        parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
      },
    },
  ],
  schema: {
    type: "object",
    properties: { answer: { type: "string", maxLength: 200 }, confident: { type: "boolean" } },
    required: ["answer", "confident"],
    additionalProperties: false,
  },
};

export class Settings {
  #form = document.getElementById("settings");

  constructor() {
    for (const button of this.#form.querySelectorAll("[data-example]")) {
      const name = button.dataset.example;
      button.onclick = () => (this.#form.elements[name].value = JSON.stringify(EXAMPLES[name], null, 2));
    }
  }

  set offersReasoning(offers) {
    document.getElementById("reasoning").hidden = !offers;
  }

  body(messages) {
    const fields = this.#form.elements;
    const body = {
      messages: fields.system.value ? [{ role: "system", content: fields.system.value }, ...messages] : messages,
      stream: true,
      stream_options: { include_usage: true },
      logprobs: true,
      return_original_logprob: true, // before the temperature, so that the colours compare across settings
    };
    for (const field of this.#form.querySelectorAll("[type=number]")) {
      if (field.validity.badInput) throw new Error(`${field.labels[0].textContent.trim()} is not a number.`);
      if (field.value) body[field.name] = field.valueAsNumber;
    }
    if (fields.reasoning_effort.value) body.reasoning_effort = fields.reasoning_effort.value;
    if (fields.tools.value.trim()) {
      body.tools = jsonIn(fields.tools);
      body.tool_choice = fields.tool_choice.value;
    }
    if (fields.schema.value.trim()) {
      body.response_format = { type: "json_schema", json_schema: { name: "reply", schema: jsonIn(fields.schema) } };
    }
    return body;
  }
}

function jsonIn(box) {
  try {
    return JSON.parse(box.value);
  } catch (error) {
    box.closest("details").open = true;
    throw new Error(`The ${box.getAttribute("aria-label")} box does not hold valid JSON. ${error.message}`);
  }
}

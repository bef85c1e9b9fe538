// The latest readings of a figure, which enter on the right. A reading has a value for each line.

const POINTS = 60;

export class Plot {
  #figure;
  #format;
  #ceiling;
  #readings = [];

  /** Without a `ceiling`, the scale follows the values. */
  constructor(id, format, ceiling) {
    this.#figure = document.getElementById(id);
    this.#format = format;
    this.#ceiling = ceiling;
  }

  add(reading) {
    if (reading.length !== this.#readings[0]?.length) this.#readings = []; // the lines are no longer the same ones
    this.#readings = [...this.#readings, reading].slice(-POINTS);
    const top = this.#ceiling ?? roundUp(Math.max(10, ...this.#readings.flat()));
    const lines = reading.map((_, line) => this.#readings.map((each) => each[line] / top));
    const range = new Set([Math.min(...reading), Math.max(...reading)].map(this.#format));
    this.#figure.querySelector("svg").replaceChildren(...lines.flatMap(draw));
    this.#figure.querySelector("b").textContent = [...range].join(" to ");
    this.#figure.querySelector("small").textContent = this.#format(top);
  }
}

/** An area and its upper edge, in the unit square. */
function draw(heights) {
  const x = (index) => 1 - (heights.length - 1 - index) / (POINTS - 1);
  const points = heights.map((height, index) => `${x(index)},${1 - height}`).join(" ");
  return [shape("polygon", `${x(0)},1 ${points} 1,1`), shape("polyline", points)];
}

function shape(name, points) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  element.setAttribute("points", points);
  return element;
}

/** To 1, 2 or 5 times a power of ten. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value);
}

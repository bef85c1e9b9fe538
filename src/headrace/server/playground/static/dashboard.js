// Shows the rows of /v1/loads, of which each replica has one.

import { Plot } from "./plot.js";

const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;

export class Dashboard {
  #throughput = new Plot("throughput", whole);
  #hitRate = new Plot("hit-rate", percent, 1);

  add(loads) {
    const total = (field) => loads.reduce((sum, load) => sum + load[field], 0);
    this.#throughput.add([total("gen_throughput")]);
    this.#hitRate.add(loads.map((load) => load.cache_hit_rate)); // in a mean, idle replicas would count as misses
    const facts = [`${total("num_running_reqs")} running`, `${total("num_waiting_reqs")} waiting`];
    if (loads.length > 1) facts.unshift(`${loads.length} replicas`);
    document.getElementById("load").textContent = facts.join(" · ");
  }
}

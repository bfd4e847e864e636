// Adapting the gallery's model to the site.

import { api, button, count, every, field, h, nothingYet } from "./parts.js";

export async function model({ status, signal }) {
  if (!status.sightings) return nothingYet();
  const minutes = h("input", { type: "number", min: 1, max: 1440, value: 10 });
  const start = button("primary", "Learn this site", async () => (await api("model/adapt", { minutes: Number(minutes.value) }), update()));
  const [summary, state] = [h("span.muted"), h("div", { role: "status" })];
  async function update() {
    const { adapted, adapting } = await api("model");
    summary.textContent = adapted ? `Adapted on ${count(adapted.crops, "crop")}.` : "Not yet adapted to a site.";
    start.disabled = Boolean(adapting && !adapting.message);
    state.replaceChildren(adapting ? h("div.panel", h(`span.badge.${adapting.state}`, adapting.state), " ",
      adapting.message || [h("progress", { value: adapting.progress }), " ", h("span.muted", adapting.stage)]) : "");
  }
  await update();
  every(1, signal, update);
  return [
    h("div.bar", h("div", h("h1", "Model"), summary), field("At most, minutes", minutes), start),
    h("p", "The model can learn your cameras from the tracks, links and corrections in this gallery. It is tested on people that it has not seen, and replaces the present model only if it does better. People, ids and corrections stay."),
    h("p.muted", "A model may retain something of the people that it has learnt from, even after they are erased."),
    state,
  ];
}

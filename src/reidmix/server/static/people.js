// People with their corrections, and counts.

import { address, api, button, card, clock, count, empty, erase, every, field, filters, h, moment, nothingYet, pager, percent, picture, play, query, refresh, timeline, toast } from "./parts.js";

const title = (person) => `Person ${person.id}${person.name && `: ${person.name}`}`;
const stay = (person) => [person.first && moment(person.first), `in view for ${clock(person.seconds)}`].filter(Boolean).join(" · ");

/** Checkboxes, and a button that acts on the chosen ids once there are enough. */
function selection(text, fewest, action) {
  const chosen = new Set();
  const act = Object.assign(button("", text, () => action([...chosen].sort((a, b) => a - b))), { disabled: true });
  const box = (id, label) => h("input", { type: "checkbox", ariaLabel: label, onchange(event) {
    event.target.checked ? chosen.add(id) : chosen.delete(id);
    act.disabled = chosen.size < fewest;
  } });
  return [act, box];
}

/** Says that sightings are still being linked, and reloads the screen once they have been, unless the user is selecting. */
function linkingNotice(unlinkedCount, path, signal) {
  if (!unlinkedCount) return null;
  const notice = h("p.notice", { role: "status" }, `${count(unlinkedCount, "new sighting")} will appear here shortly.`);
  every(1, signal, async () => {
    if (!(await api(path)).unlinked && !document.querySelector("input:checked, input:focus")) refresh();
  });
  return notice;
}

export async function people({ id, values, status, signal }) {
  if (id) return onePerson(await api(`people/${id}`));
  if (!status.sightings) return nothingYet();
  const page = await api(`people?${query(values)}`);
  const [merge, box] = selection("Merge the selected", 2, async (chosen) => (location.hash = `#/people/${(await api("people/merge", { people: chosen })).id}`));
  const personCard = (person) => h("article.card",
    h("a.picture", { href: `#/people/${person.id}`, ariaLabel: title(person) }, person.tracks.slice(0, 3).map((seen) => picture(seen.id))),
    h("div.text", h("b", title(person)), h("div.muted", `${count(person.tracks.length, "sighting")} · ${person.cameras.join(", ")}`), h("div.muted", stay(person)), h("div.muted", person.wearing)),
    box(person.id, `Select ${title(person)}`),
  );
  return [h("div.bar", h("h1", count(page.total, "person", "people")), merge), linkingNotice(page.unlinked, "people?limit=1", signal), h("div.grid.wide", page.people.map(personCard)), pager("people", values, page)];
}

function onePerson(person) {
  const name = h("input", { value: person.name, maxLength: 2000 });
  const note = h("input", { value: person.note, maxLength: 2000, size: 40 });
  const [split, box] = selection("Split off the selected", 1, async (tracks) => {
    toast(`They are now person ${(await api("people/split", { tracks })).id}.`);
    tracks.length < person.tracks.length ? refresh() : (location.hash = "#/people");
  });
  const badge = (seen) => h(`span.badge.${seen.verified ? "checked" : ""}`, seen.verified ? "confirmed" : `${Math.min(99, Math.round(100 * seen.confidence))}%`);
  return [
    h("div.bar",
      h("div", h("h1", title(person)), h("span.muted", [stay(person), person.wearing].filter(Boolean).join(" · "))),
      h("a.button.primary", "Search and hand over", { href: address("search", { person: person.id }) }),
      button("danger", "Erase", () => erase(title(person), { people: [person.id] }, "#/people"))),
    h("div.bar", field("Name", name), field("Note", note), button("", "Save", () => api(`people/${person.id}`, { name: name.value, note: note.value }, "PATCH").then(refresh)), split),
    timeline(person.tracks, (seen) => (seen.verified ? "checked" : "likely")),
    h("div.grid", person.tracks.map((seen) => card({ ...seen, person: null }, box(seen.id, "Select this sighting"), badge(seen), h("div.actions", button("", "Play", () => play(seen.id)))))),
  ];
}

export async function counts({ values, status, signal }) {
  if (!status.sightings) return nothingYet();
  const found = await api(`counts?${query(values)}`);
  const head = [h("div.bar", h("h1", "Counts"), filters("counts", values, status.cameras)), linkingNotice(found.unlinked, "people?limit=1", signal)];
  if (!found.people) return [head, empty("Nobody was seen then", "Widen the time, or choose another camera.")];
  const most = found.counts.reduce((high, row) => Math.max(high, row.people), 1);
  const figure = (value, label) => h("div", h("b", value), h("span.muted", label));
  const row = ({ camera, hour, people }) => h("tr",
    h("td", hour ? moment(hour).slice(0, 16) : "undated"), h("td", camera),
    h("td", { style: { width: "50%" } }, h("span.meter", { style: { width: percent((0.8 * people) / most) } }), people));
  return [
    head,
    h("div.panel.figures", figure(found.people.toLocaleString(), "different people"), figure(clock(found.stays[found.stays.length >> 1]), "median time in view"), figure(clock(found.stays.at(-1)), "longest time in view")),
    h("div.panel", h("table", h("tr", ["Hour", "Camera", "People"].map((text) => h("th", text))), found.counts.toSorted((a, b) => (b.hour ?? "").localeCompare(a.hour ?? "")).slice(0, 1000).map(row))),
  ];
}

// The router. All of a screen's state is in the address, so bookmarks and the back button work.

import { api, button, count, empty, h, refresh } from "./parts.js";
import { cameras, sightings, videos } from "./footage.js";
import { model } from "./model.js";
import { counts, people } from "./people.js";
import { search } from "./search.js";

const SCREENS = { sightings, search, people, counts, videos, cameras, model };
const main = document.querySelector("main");
let current;

async function show() {
  current?.abort();
  const { signal } = (current = new AbortController());
  const [path, parameters] = location.hash.slice(2).split("?");
  const [given, id] = path.split("/");
  const name = Object.hasOwn(SCREENS, given) ? given : "sightings";
  for (const open of document.querySelectorAll("dialog")) open.close();
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · reidmix`;
  }
  main.ariaBusy = "true";
  let content;
  try {
    const status = await api("status");
    document.getElementById("summary").textContent = `${status.gallery} · ${count(status.sightings, "sighting")}`;
    const values = Object.fromEntries(new URLSearchParams(parameters));
    content = await SCREENS[name]({ id: Number(id) || null, values, status, signal });
  } catch (error) {
    const title = { 401: "This page needs its token", 404: "Not found" }[error.status] ?? "That did not work";
    content = empty(title, h("p", error.message), button("", "Go back", () => history.back()), " ", button("", "Try again", refresh));
  }
  if (signal.aborted) return;
  main.replaceChildren(h("div", content));
  main.ariaBusy = null;
  main.focus({ preventScroll: true });
}

// The arrow keys move between pictures, and "/" opens the search.
addEventListener("keydown", (event) => {
  if (event.target.matches("input:not([type=checkbox]), textarea, select, video") || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "/") location.hash = "#/search";
  const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
  const pictures = [...main.querySelectorAll("a.picture")];
  if (step && !document.querySelector("dialog")) pictures[pictures.indexOf(document.activeElement) + step]?.focus();
});
addEventListener("hashchange", show);
show();

// What the screens share. Text is only ever added as text nodes, so names and notes cannot become markup.

export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(Infinity)) {
    if (child?.constructor === Object) {
      const { style, ...properties } = child;
      Object.assign(element, properties);
      Object.assign(element.style, style);
    } else if (child || child === 0) {
      element.append(child);
    }
  }
  return element;
}

export async function request(path, body, method = body ? "POST" : "GET") {
  const isJson = body?.constructor === Object;
  const options = isJson ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } } : { body };
  const response = await fetch(`api/${path}`, { method, ...options }).catch(() => {
    throw new Error("The server does not answer. Is reidmix serve still running?");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: response.statusText }));
  throw Object.assign(new Error(problem.detail), { status: response.status, boxes: problem.boxes });
}

export const api = async (...given) => (await request(...given)).json();
export const refresh = () => dispatchEvent(new Event("hashchange"));
export const count = (number, one, many = `${one}s`) => `${number.toLocaleString()} ${number === 1 ? one : many}`;
export const picture = (id, alt = "") => h("img", { src: `api/sightings/${id}/picture`, alt, loading: "lazy" });
export const empty = (title, ...text) => h("div.empty", h("h2", title), text);
export const field = (label, input) => h("label", label, input);
export const query = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value));
export const address = (screen, values) => `#/${screen}?${query(values)}`.replace(/\?$/, "");
export const percent = (fraction) => `${100 * fraction}%`;

export function toast(text) {
  const element = Object.assign(document.getElementById("toast"), { textContent: text, hidden: false });
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (element.hidden = true), 6000);
}

/** A button that is disabled while its action runs, and shows the action's error. */
export function button(kind, text, action) {
  const element = h(`button.${kind}`, text, { type: "button" });
  element.onclick = async () => {
    element.disabled = true;
    try {
      await action();
    } catch (error) {
      toast(error.message);
    }
    element.disabled = false;
  };
  return element;
}

export function clock(seconds) {
  const whole = Math.round(seconds);
  const two = (number) => String(Math.floor(number) % 60).padStart(2, "0");
  return `${Math.floor(whole / 3600)}:${two(whole / 60)}:${two(whole)}`;
}

/** Times are shown as the camera's own zone has them. */
export const moment = (iso) => iso.slice(0, 19).replace("T", " ");
export const fileName = (seen) => seen.path.split(/[\\/]/).pop();

export function when(seen) {
  if (seen.start) return moment(seen.start);
  return seen.first_second === null ? fileName(seen) : `at ${clock(seen.first_second)}`;
}

export function dialog(...children) {
  const element = h("dialog", children, { onclose: () => element.remove() });
  document.body.append(element);
  element.showModal();
  return element;
}

export const createGradeBadge = (match) => h(`span.badge.${match.grade}`, `${match.grade} ${Math.min(99, Math.round(100 * match.probability))}%`);

/** Show what `body` would erase, offer the other sightings that may show the same person, and erase on confirmation. */
export async function erase(what, body, next) {
  const preview = await api("forget", { ...body, dry_run: true });
  const checkboxes = preview.remaining.map((match) => h("input", { type: "checkbox", value: match.id, ariaLabel: `Also erase sighting ${match.id}` }));
  const createCard = (match, index) => h("article.card",
    h("div.picture", picture(match.id), { onclick: () => checkboxes[index].click() }),
    h("div.text", h("b", match.camera || "Photo"), h("div.muted", when(match)), createGradeBadge(match)), checkboxes[index]);
  const confirmation = dialog(
    h("p", `Erase ${what} for good? This removes ${count(preview.pictures, "picture")}, and indexing leaves them out from now on.`),
    checkboxes.length > 0 && [
      h("p", `${count(checkboxes.length, "other sighting")} may show the same person. Tick those to erase too; the rest stay.`),
      h("div.grid.scrolling", preview.remaining.map(createCard)),
    ],
    h("div.bar", button("", "Cancel", () => confirmation.close()), button("danger", "Erase for good", async () => {
      const tracks = checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => Number(checkbox.value));
      const { pictures, remaining } = await api("forget", { ...body, tracks });
      const personIds = [...new Set(remaining.map((match) => match.person).filter(Boolean))];
      const remainder = remaining.length ? ` Kept ${count(remaining.length, "sighting")} that may show the same person: see person ${personIds.join(", ")}.` : "";
      toast(`Erased ${count(pictures, "picture")}.${remainder}`);
      confirmation.close();
      location.hash === next ? refresh() : (location.hash = next);
    })),
  );
}

/** A sighting's clip or, if it has no video, its frame. */
export async function play(id) {
  const seen = await api(`sightings/${id}`);
  const stage = h("div.stage", h("p.empty", "Cutting the clip…"));
  const shown = dialog(stage, h("div.bar",
    h("div", h("b", seen.camera), h("div.muted", when(seen))),
    seen.video && h("a.button", "Open the video", { href: address(`videos/${seen.video}`, { t: Math.floor(seen.first_second) }) }),
    button("", "Close", () => shown.close()),
  ));
  try {
    const src = URL.createObjectURL(await (await request(`sightings/${id}/${seen.video ? "clip" : "frame"}`)).blob());
    shown.addEventListener("close", () => URL.revokeObjectURL(src));
    stage.replaceChildren(seen.video ? h("video", { src, controls: true, autoplay: true, loop: true, muted: true }) : h("img", { src, alt: "" }));
  } catch {
    stage.replaceChildren(picture(id), h("p.empty", "Only the crop is at hand."));
  }
}

export function card(seen, ...extra) {
  const length = seen.last_second ? ` · ${Math.max(1, Math.round(seen.last_second - seen.first_second))} s` : "";
  return h("article.card",
    h("a.picture", { href: address("search", { track: seen.id }), title: "Find this person" }, picture(seen.id, "Find this person")),
    h("div.text", h("b", seen.camera || "Photo"), h("span.muted", length), h("div.muted", when(seen)), seen.wearing && h("div.muted", seen.wearing),
      seen.person && h("a.muted", `Person ${seen.person}`, { href: `#/people/${seen.person}` })),
    extra,
  );
}

/** One lane for each camera. Undated videos are laid out from their own starts. */
export function timeline(sightings, kindOf) {
  const dated = sightings.filter((seen) => seen.start);
  const shown = dated.length ? dated : sightings.filter((seen) => seen.first_second !== null);
  if (!shown.length) return null;
  const span = (seen) => (dated.length ? [seen.start, seen.end].map((iso) => Date.parse(iso) / 1000) : [seen.first_second, seen.last_second]);
  const earliest = shown.reduce((a, b) => (span(a)[0] <= span(b)[0] ? a : b));
  const latest = shown.reduce((a, b) => (span(a)[1] >= span(b)[1] ? a : b));
  const first = span(earliest)[0];
  const scale = 0.98 / Math.max(1, span(latest)[1] - first);
  const cameras = [...new Set(shown.toSorted((a, b) => span(a)[0] - span(b)[0]).map((seen) => seen.camera))];
  const mark = (seen) => h(`button.${kindOf(seen)}`, {
    title: when(seen), ariaLabel: `Play ${seen.camera}, ${when(seen)}`, onclick: () => play(seen.id),
    style: { left: percent((span(seen)[0] - first) * scale), width: percent((span(seen)[1] - span(seen)[0]) * scale) },
  });
  const ends = dated.length ? [moment(earliest.start), moment(latest.end)] : [clock(first), clock(span(latest)[1])];
  return h("div.panel.timeline",
    cameras.map((camera) => [h("span", camera), h("div.lane", shown.filter((seen) => seen.camera === camera).map(mark))]),
    h("div.ends.muted", ends.map((text) => h("span", text))),
  );
}

/** Camera and time filters, which live in the address. */
export function filters(screen, values, cameras) {
  const set = (key) => (event) => (location.hash = address(screen, { ...values, cursor: "", [key]: event.target.value }));
  const options = ["", ...cameras].map((name) => h("option", name || "All", { value: name, selected: name === values.camera }));
  const time = (key) => h("input", { type: "datetime-local", value: values[key] ?? "", onblur: set(key), onkeydown: (event) => event.key === "Enter" && set(key)(event) });
  return [field("Camera", h("select", options, { onchange: set("camera") })), field("From", time("since")), field("To", time("until"))];
}

export function pager(screen, values, page) {
  const link = (text, cursor) => h("a.button", text, { href: address(screen, { ...values, cursor }) });
  return Boolean(values.cursor || page.next_cursor) && h("div.pager",
    values.cursor && link("Newest", ""),
    h("span.muted", `${page.total.toLocaleString()} in all`),
    page.next_cursor && link("Older", page.next_cursor),
  );
}

export const nothingYet = () => empty("This gallery is empty",
  h("p", "Add a video, and the people in it are found and followed. Live cameras are added with reidmix serve --camera."),
  h("a.button.primary", "Add videos", { href: "#/videos" }),
);

/** An area that takes files, dropped or chosen. */
export function dropZone(title, text, accept, take) {
  const input = h("input", { type: "file", accept, multiple: true, hidden: true, onchange: () => take([...input.files]) });
  const zone = empty(title, h("p", text), input, button("primary", "Choose files", () => input.click()));
  zone.ondragover = (event) => (event.preventDefault(), zone.classList.add("over"));
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = (event) => (event.preventDefault(), zone.ondragleave(), take([...event.dataTransfer.files]));
  return zone;
}

/** Repeat an action until the screen is left. */
export function every(seconds, signal, action) {
  const timer = setInterval(() => action().catch((error) => toast(error.message)), 1000 * seconds);
  signal.addEventListener("abort", () => clearInterval(timer));
}

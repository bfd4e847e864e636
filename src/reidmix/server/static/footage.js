// Sightings, videos with their player, and live cameras.

import { address, api, button, card, clock, count, dropZone, empty, erase, every, field, filters, h, moment, nothingYet, pager, percent, picture, play, query, refresh, request, toast } from "./parts.js";

const EXCERPT = 10; // seconds

export async function sightings({ values, status, signal }) {
  const page = await api(`sightings?${query(values)}`);
  const cardOf = (seen) => card(seen, h("div.actions", button("", "Play", () => play(seen.id))));
  const grid = h("div.grid", page.sightings.map(cardOf));
  if (!Object.keys(values).length && !signal.aborted) {
    const events = new EventSource("api/events");
    signal.addEventListener("abort", () => events.close());
    events.addEventListener("sighting", (event) => {
      if (!page.total) return refresh();
      grid.prepend(cardOf(JSON.parse(event.data)));
      grid.children[120]?.remove();
    });
  }
  if (!status.sightings) return nothingYet();
  return [
    h("div.bar", h("div", h("h1", "Sightings"), h("span.muted", "Click somebody to find where else they were.")), filters("sightings", values, status.cameras)),
    page.total ? grid : empty("Nobody was seen then", "Widen the time, or choose another camera."),
    pager("sightings", values, page),
  ];
}

export async function videos({ id, values, status, signal }) {
  if (id) return player(id, Number(values.t ?? 0), signal);
  const camera = h("input", { placeholder: "From the file's name" });
  const start = h("input", { type: "datetime-local", step: 1 });
  const [sending, jobs, list] = [h("div"), h("div"), h("div")];
  const line = (name, state, detail) => h("div.panel", h("b", name), " ", h(`span.badge.${state}`, state), " ", detail);

  async function send(files) {
    for (const file of files) {
      const bar = h("progress", { value: 0 });
      const row = sending.appendChild(line(file.name, "sending", bar));
      const upload = new XMLHttpRequest(); // fetch cannot report an upload's progress
      upload.open("POST", `api/videos?${query({ name: file.name, camera: camera.value, default_start: start.value })}`);
      upload.responseType = "json";
      upload.upload.onprogress = (event) => (bar.value = event.loaded / event.total);
      await new Promise((done) => ((upload.onloadend = done), upload.send(file)));
      if (upload.status === 202) row.remove();
      else row.replaceWith(line(file.name, "failed", upload.response?.detail ?? "The upload was cut off."));
    }
  }

  let finished;
  async function update({ uploads }) {
    jobs.replaceChildren(...uploads.slice(-6).reverse().map((job) => line(job.name, job.state, job.message || h("progress", { value: job.progress }))));
    const now = uploads.filter((job) => job.message).map((job) => job.id).join();
    if (now === finished) return;
    finished = now;
    const page = await api(`videos?${query(values)}`);
    list.replaceChildren(h("div.grid", page.videos.map(videoCard)), pager("videos", values, page) || "");
  }
  await update(status);
  every(1, signal, async () => update(await api("status")));
  return [
    h("div.bar", h("h1", "Videos"), field("Camera of new videos", camera), field("Their start, if they have no date", start)),
    dropZone("Add videos", "Drop them here. Each may have up to 16 GB.", "video/*,.ts,.mts,.dav,.h264,.h265", send),
    h("p"), sending, jobs, list,
  ];
}

const videoCard = (video) => h("article.card",
  h("a.picture", { href: `#/videos/${video.id}`, ariaLabel: `Play ${video.name}` }, video.cover && picture(video.cover)),
  h("div.text", h("b", video.camera), h("div.muted", video.start ? moment(video.start) : video.name), h("div.muted", count(video.tracks, "track"))),
  h("div.actions", button("danger", "Erase", () => erase(video.name, { videos: [video.id] }, "#/videos"))),
);

/** Plays ten seconds at a time, which the server converts, so that any camera's format plays. */
async function player(id, second, signal) {
  const facts = await api(`videos/${id}`);
  const title = h("div", h("h1", facts.camera), h("span.muted", `${facts.name}. Click somebody to find them.`));
  if (!facts.is_available) return [h("div.bar", title), empty("The video is not available", "Its file was moved or changed. Index it again from its new place.")];
  const video = h("video", { muted: true, playsInline: true });
  const stage = h("div.stage", video);
  const slider = h("input", { type: "range", min: 0, max: Math.floor(facts.seconds), ariaLabel: "Position", onchange: () => load(Number(slider.value)) });
  const [time, toggle] = [h("span.muted"), button("primary", "Play", () => (video.paused ? video.play() : video.pause()))];
  let [start, people, next, latest] = [0, [], null, 0];

  const fetched = (at) => Promise.all([api(`videos/${id}?start=${at}`), request(`videos/${id}/excerpt?start=${at}`).then((answer) => answer.blob())]).catch(() => null);
  async function load(at, ready = fetched(at), goOn = !video.paused) {
    latest = at;
    const [found, clip] = (await ready) ?? [];
    if (at !== latest || signal.aborted) return;
    if (!clip) return toast("There is no more footage here.");
    URL.revokeObjectURL(video.src);
    [start, next, video.src] = [at, null, URL.createObjectURL(clip)];
    people = found.sightings.map((seen) => [seen.boxes, h("button.box", seen.person, { ariaLabel: "Find this person", onclick: () => (location.hash = address("search", { track: seen.id })) })]);
    stage.replaceChildren(video, ...people.map(([, element]) => element));
    history.replaceState(null, "", address(`videos/${id}`, { t: at }));
    if (goOn) video.play();
  }
  const hasMore = () => start + EXCERPT < facts.seconds;
  video.onplay = () => hasMore() && (next ??= fetched(start + EXCERPT));
  video.onended = () => hasMore() && load(start + EXCERPT, next ?? undefined, true);

  (function draw() {
    const now = start + video.currentTime;
    for (const [boxes, element] of people) {
      const [at, left, top, right, bottom] = boxes.reduce((a, b) => (Math.abs(a[0] - now) <= Math.abs(b[0] - now) ? a : b), [-9]);
      element.hidden = Math.abs(at - now) > 0.4;
      Object.assign(element.style, { left: percent(left), top: percent(top), width: percent(right - left), height: percent(bottom - top) });
    }
    if (!slider.matches(":active") && latest === start) slider.value = now;
    time.textContent = `${clock(now)} of ${clock(facts.seconds)}`;
    const label = video.paused ? "Play" : "Pause";
    if (toggle.textContent !== label) toggle.textContent = label;
    if (!signal.aborted) requestAnimationFrame(draw);
  })();
  await load(second);
  return [h("div.bar", title), h("div.panel", stage, slider, h("div.bar", toggle, time))];
}

export async function cameras({ status, signal }) {
  if (!status.live.length) return empty("No live cameras", h("p", "Start the server with one option for each camera:"), h("code", "reidmix serve gallery --camera door=rtsp://host/path"));
  const cards = status.live.map(() => ({ image: h("img", { alt: "" }), text: h("div.text"), badge: h("span") }));
  function update({ live }) {
    live.forEach((camera, place) => {
      const { image, text, badge } = cards[place];
      Object.assign(badge, { className: `badge ${camera.state}`, textContent: camera.state });
      image.hidden = camera.lag === null;
      if (!image.hidden) image.src = `api/cameras/${encodeURIComponent(camera.name)}/frame?timestamp=${Date.now()}`;
      const detail = camera.problem || (camera.lag === null ? "" : `${count(camera.people, "person", "people")} in view · lag ${camera.lag.toFixed(1)} s`);
      text.replaceChildren(h("b", camera.name), h("div.muted", detail));
    });
  }
  update(status);
  const getUnknownStatus = (error) => ({ live: status.live.map(({ name }) => ({ name, state: "unknown", problem: error.message, lag: null })) });
  every(1, signal, async () => update(await api("status").catch(getUnknownStatus)));
  return [h("div.bar", h("h1", "Cameras")), h("div.grid.wide", cards.map(({ image, text, badge }) => h("article.card", h("div.picture", image), text, badge)))];
}

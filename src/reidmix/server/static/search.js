// Search by a sighting, a person, a photo or clothes; confirming and rejecting hits; and the folder to hand over.

import { address, api, button, card, createGradeBadge, dropZone, empty, field, filters, h, nothingYet, percent, picture, play, refresh, request, timeline } from "./parts.js";

const [PAGE_SIZE, MAX_MATCHES] = [30, 500];
const photos = []; // they stay in this tab; the address holds only a photo's number
const ids = (text) => (text ? text.split(",").map(Number) : []);

function clothes(values) {
  const onchange = (event) => (location.hash = address("search", { ...values, wearing: event.target.value.trim() }));
  return field("Wearing", h("input", { value: values.wearing ?? "", placeholder: "red jacket, blue jeans, backpack", size: 30, maxLength: 500, onchange }));
}

export async function search({ values, status }) {
  if (!status.sightings) return nothingYet();
  const photo = photos[values.photo - 1];
  const hasSubject = values.track || values.person || photo;
  if (!(hasSubject || values.wearing)) {
    const take = (files) => files.length && (location.hash = address("search", { photo: photos.push({ files, url: URL.createObjectURL(files[0]) }) }));
    return [h("div.bar", h("h1", "Search"), clothes(values)), dropZone("Find somebody from a photo", "Drop a photo or a crop here, or several crops of one person. Or click somebody under Sightings.", "image/*,.heic", take)];
  }
  const [confirmed, rejected] = [ids(values.confirmed), ids(values.rejected)];
  const form = new FormData();
  for (const key of ["track", "person", "wearing", "box", "camera", "since", "until"]) if (values[key]) form.append(key, values[key]);
  for (const file of photo?.files ?? []) form.append("image", file);
  for (const id of confirmed) form.append("confirmed", id);
  form.append("same_person", true);
  form.append("top", PAGE_SIZE);

  let result;
  try {
    [result] = (await api("search", form)).results;
    if (hasSubject && result.matches.length >= PAGE_SIZE && result.matches.at(-1).grade !== "unlikely") {
      form.set("top", MAX_MATCHES); // so that what an export would hold can be reviewed
      [result] = (await api("search", form)).results;
    }
  } catch (error) {
    if (error.boxes) return pickOne(photo, error.boxes, values);
    if (!(values.wearing && error.status < 500)) throw error;
    return [h("div.bar", h("h1", "Search"), clothes(values)), empty("That search cannot be made", error.message)];
  }
  const reading = result.understood && h("p", "Understood: ", h("b", result.understood.join(", ")), ".",
    result.not_understood.length > 0 && [" ", h("span.badge.possible", `Not understood: ${result.not_understood.join(", ")}`)]);
  if (!hasSubject) {
    const fitting = (hit) => card(hit, createGradeBadge(hit), h("div.actions", button("", "Play", () => play(hit.id))));
    return [
      h("div.bar",
        h("div", h("h1", "The best fits"), h("span.muted", `Among ${result.candidates.toLocaleString()} sightings. Click somebody to find where else they were.`)),
        clothes(values), filters("search", values, status.cameras)),
      reading,
      h("div.grid", result.matches.map(fitting)),
    ];
  }
  const origin = values.track ? [await api(`sightings/${values.track}`)] : [];
  const hits = result.matches.filter((hit) => !rejected.includes(hit.id));
  const leads = hits.filter((hit) => hit.grade !== "unlikely");

  /** The person searched for. For a photo, that is known from the first confirmed hit on. */
  async function target() {
    const known = values.track ?? confirmed[0];
    if (values.person || !known) return Number(values.person) || null;
    await api("people/link", {});
    return (await api(`sightings/${known}`)).person;
  }
  async function judge(hit, isRight) {
    const person = await target();
    if (person) await (isRight ? api("people/split", { tracks: [hit.id], to: person }) : api(`people/${person}/reject`, { track: hit.id }));
    const [key, list] = isRight ? ["confirmed", confirmed] : ["rejected", rejected];
    history.replaceState(null, "", address("search", { ...values, [key]: [...list, hit.id].join() }));
    refresh();
  }
  function hitCard(hit) {
    const badge = hit.confirmed ? h("span.badge.checked", "confirmed") : createGradeBadge(hit);
    const verdicts = [!hit.confirmed && button("", "Confirm", () => judge(hit, true)), !confirmed.includes(hit.id) && button("", "Reject", () => judge(hit, false))];
    const element = card(hit, badge, h("div.actions", verdicts, button("", "Play", () => play(hit.id))));
    element.classList.add(hit.grade);
    return element;
  }
  const blur = h("input", { type: "checkbox", checked: true });
  async function download() {
    form.set("blur", blur.checked);
    form.delete("rejected");
    for (const id of rejected) form.append("rejected", id);
    const href = URL.createObjectURL(await (await request("handover", form)).blob());
    h("a", { href, download: "journey.zip" }).click();
  }

  const tally = ["confirmed", "likely", "possible"].map((name) => [leads.filter((hit) => (hit.confirmed ? "confirmed" : hit.grade) === name).length, name]).filter(([number]) => number);
  const others = hits.filter((hit) => hit.grade === "unlikely").slice(0, PAGE_SIZE);
  const isOwn = (hit) => values.person && hit.person === Number(values.person);
  const exportCount = origin.length + hits.filter((hit) => hit.grade === "likely" || isOwn(hit)).length;
  const isTruncated = result.matches.length >= MAX_MATCHES && result.matches.at(-1).grade === "likely";
  const exportNote = `It holds the person's own, confirmed and likely sightings: ${exportCount}${isTruncated ? " shown here, and all further likely ones" : ""}. Confirm a possible one to add it, or reject one to leave it out.`;
  const shown = photo ? h("img", { src: photo.url, alt: "" }) : picture(values.track ?? hits[0].id);
  return [
    h("div.bar",
      h("div.query", shown, h("div",
        h("h1", tally.map((pair) => pair.join(" ")).join(" and ") || "Nothing likely or possible"),
        h("span.muted", `Among ${result.candidates.toLocaleString()} sightings. A hit is a lead to check, never proof.`))),
      clothes(values), filters("search", values, status.cameras)),
    reading,
    timeline([...leads, ...origin], (seen) => (!seen.grade || seen.confirmed ? "checked" : seen.grade)),
    leads.length ? h("div.grid", leads.map(hitCard)) : empty("No lead", "That does not show that the person was absent. Look through the most similar sightings below."),
    exportCount > 0 && [h("h2", "Hand over"), h("p.muted", exportNote), h("div.bar", button("primary", "Download the journey with clips", download), h("label.check", blur, "Blur other people"))],
    others.length > 0 && [h("h2", "Unlikely, the most similar first"), h("div.grid", others.map(hitCard))],
  ];
}

async function pickOne(photo, boxes, values) {
  const image = h("img", { src: photo.url, alt: "" });
  await image.decode();
  const sides = [image.naturalWidth, image.naturalHeight];
  const choices = boxes.map((box, place) => {
    const [left, top, width, height] = box.map((value, at) => percent(value / sides[at % 2]));
    return h("button.box", place + 1, { style: { left, top, width, height }, onclick: () => (location.hash = address("search", { ...values, box: box.join() })) });
  });
  return [h("div.bar", h("h1", "Which person?")), h("div.panel", h("div.stage", image, choices))];
}

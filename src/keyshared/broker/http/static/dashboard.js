// Asks the broker for its state, again and again, and handles the page's controls.

import * as draw from "./draw.js";

const INTERVAL = 1000;
const INTERVAL_MAX = 15000;
const REST_PER_WORK = 4; // A broker that is slow to answer is asked less often.
const REST_PER_TOPIC = 0.4; // And so is one with many topics to add up.
const PATIENCE = 10000;

const $ = (id) => document.getElementById(id);
let token = sessionStorage.getItem("token");
let partition = null;
let pickedKey = null; // As the broker encoded it, since a key need not be text.
let lastSeen = null;
let timer;
let looks = 0; // These two tell a late reply from the one that is awaited.
let questions = 0;

class Refusal extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

async function get(route, parameters, more = "") {
  const response = await fetch(`keyshared/${route}?${new URLSearchParams(parameters)}${more}`, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(PATIENCE),
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.reason ?? `status ${response.status}`);
}

const chosenTopic = () => new URLSearchParams(location.hash.slice(1)).get("topic");
const hashOf = (topic) => `#${new URLSearchParams({ topic })}`;

function setStatus(text, tone) {
  if ($("status").textContent !== text) $("status").textContent = text;
  $("status").className = tone;
}

async function refresh() {
  clearTimeout(timer);
  const look = ++looks;
  const began = performance.now();
  let rest = INTERVAL;
  try {
    const overview = await get("topics", { filter: $("topic-filter").value });
    const topic = chosenTopic() ?? overview.rows.find((row) => row.may_open)?.name;
    const picture = topic && (await getPicture(topic));
    if (look !== looks) return;
    rest = Math.max(rest, REST_PER_WORK * (performance.now() - began), REST_PER_TOPIC * overview.topics);
    if (topic && !chosenTopic()) history.replaceState(null, "", hashOf(topic));
    showOverview(overview, topic);
    showTopic(topic, picture);
  } catch (error) {
    if (look !== looks) return;
    if (error.status === 401) return askForToken(token ? `The broker says: ${error.message}.` : "");
    showGone(error);
  }
  if (!document.hidden) timer = setTimeout(refresh, Math.min(rest, INTERVAL_MAX));
}

async function getPicture(topic) {
  try {
    return await get("topic", { topic, partition: partition ?? "", filter: $("subscription-filter").value });
  } catch (error) {
    if (error instanceof Refusal && error.status !== 401) return error;
    throw error;
  }
}

function showOverview(overview, topic) {
  lastSeen = new Date();
  document.body.classList.remove("stale");
  $("gone").hidden = $("sign-in").hidden = true;
  $("main").hidden = false;
  $("sign-out").hidden = !token;
  setStatus(overview.role === null ? "Live" : `Live, as ${overview.role}`, "live");
  draw.show($("totals"), draw.totals(overview));
  keepingFocus(() => draw.show($("topics"), draw.topics(overview, topic)));
}

function showTopic(topic, picture) {
  const isMissing = !picture || picture instanceof Refusal;
  $("topic").hidden = isMissing;
  $("welcome").hidden = !isMissing;
  if (isMissing) {
    $("welcome").textContent = picture
      ? `The broker says: ${picture.message}.`
      : "No topic to show yet. One appears when a client first uses it.";
    return;
  }
  const { subscriptions, subscription_count: all, partitions } = picture;
  draw.show($("topic-name"), new Text(topic));
  partition = picture.partition;
  $("partition-choice").hidden = partitions < 2;
  $("partition").max = partitions - 1;
  $("partition-count").textContent = `of 0 to ${partitions - 1}`;
  if (document.activeElement !== $("partition")) $("partition").value = partition;
  const hasMore = all > subscriptions.length;
  $("subscription-filter").hidden = !hasMore && !$("subscription-filter").value;

  const choice = $("why-subscription");
  const before = choice.value;
  draw.show(choice, subscriptions.map((it) => draw.option(it.name)));
  const wanted = subscriptions.find((it) => it.name === before) ?? subscriptions.find((it) => it.ring);
  if (wanted && choice.value !== wanted.name) choice.value = wanted.name;
  keepingFocus(() =>
    draw.show(
      $("subscriptions"),
      subscriptions.map(draw.subscription),
      !all && draw.note("This topic has no subscriptions."),
      hasMore && draw.note(`${subscriptions.length} of ${all} subscriptions. Filter to find the others.`),
    ),
  );
}

/** Rows change places, and the focus must stay with the topic or key, not with the place. */
function keepingFocus(redraw) {
  const identity = ({ dataset }) => JSON.stringify([dataset.topic, dataset.subscription, dataset.key]);
  const focused = document.activeElement?.matches(".link") && identity(document.activeElement);
  redraw();
  if (focused) {
    [...document.querySelectorAll(".link")].find((it) => identity(it) === focused)?.focus({ preventScroll: true });
  }
}

function showGone(error) {
  const what = error instanceof Refusal ? `The broker says: ${error.message}.` : "The broker is not answering.";
  const since = lastSeen ? ` These figures are from ${lastSeen.toLocaleTimeString()}.` : "";
  draw.show($("gone"), new Text(`${what}${since} Still trying.`));
  $("gone").hidden = false;
  document.body.classList.add("stale");
  setStatus("Not connected", "down");
}

function askForToken(reason) {
  clearTimeout(timer);
  looks++;
  questions++;
  token = null;
  sessionStorage.removeItem("token");
  for (const id of ["totals", "topics", "subscriptions", "answer", "why-subscription"]) draw.show($(id));
  $("main").hidden = $("sign-out").hidden = $("gone").hidden = true;
  $("sign-in").hidden = false;
  $("sign-in-reason").textContent = reason || "It stays in this tab, and goes only to this broker.";
  setStatus("Needs a token", "");
  $("token").focus();
}

async function ask() {
  const question = ++questions;
  const names = { topic: chosenTopic(), subscription: $("why-subscription").value };
  const key = pickedKey ?? encodeURIComponent($("why-key").value.toWellFormed());
  draw.show($("answer"), draw.note("Searching the backlog…"));
  const shown = await get("why", names, `&key=${key}`).then(draw.answer, (error) =>
    draw.warning(error instanceof Refusal ? `The broker says: ${error.message}.` : "The broker is not answering."),
  );
  if (question === questions) draw.show($("answer"), shown);
}

function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("why", ask);
onSubmit("sign-in", () => {
  const given = $("token").value.trim();
  $("token").value = "";
  if (!/^[!-~]{1,8000}$/.test(given)) return askForToken("That is not a token.");
  sessionStorage.setItem("token", (token = given));
  refresh();
});
$("sign-out").addEventListener("click", () => askForToken(""));
$("why-key").addEventListener("input", () => (pickedKey = null));
$("topic-filter").addEventListener("input", refreshSoon);
$("subscription-filter").addEventListener("input", refreshSoon);
$("partition").addEventListener("input", () => {
  if ($("partition").value === "" || !$("partition").validity.valid) return;
  partition = $("partition").valueAsNumber;
  refreshSoon();
});

function refreshSoon() {
  clearTimeout(timer);
  looks++;
  timer = setTimeout(refresh, 150);
}

document.addEventListener("click", (event) => {
  const target = event.target.closest(".link, .skip");
  if (!target) return;
  event.preventDefault();
  if (target.dataset.topic) {
    location.hash = hashOf(target.dataset.topic);
    return;
  }
  $("why-key").focus();
  if (target.matches(".key")) {
    $("why-key").value = target.textContent;
    $("why-subscription").value = target.dataset.subscription;
    pickedKey = target.dataset.key;
    ask();
  }
});
addEventListener("hashchange", () => {
  partition = null;
  questions++;
  $("subscription-filter").value = "";
  draw.show($("answer"));
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || !$("sign-in").hidden || refresh());
refresh();

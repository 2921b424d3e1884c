// Turns the broker's data into elements. Names and keys only ever become text nodes.

const SLOTS = 65536;
const COLOURS = 12;
const STALLS = {
  no_consumers: "no consumers",
  no_owner: "no owner",
  draining: "draining",
  not_reading: "not reading",
  in_flight_limit: "in-flight limit",
  subscription_unacked_limit: "unacked limit",
  consumer_unacked_limit: "unacked limit",
  no_permits: "no permits",
  look_ahead_full: "look-ahead full",
};
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter((child) => child !== null && child !== false));
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Makes `parent` hold `children`, but keeps what is unchanged, with its focus and selection. */
export function show(parent, ...children) {
  const fresh = children.flat().filter(Boolean);
  fresh.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old.isEqualNode(child)) return;
    else if (old.nodeType === Node.TEXT_NODE) old.data = child.data;
    else {
      for (const name of old.getAttributeNames()) if (!child.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of child.attributes) old.setAttribute(name, value);
      show(old, ...child.childNodes);
    }
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

const count = (number) => (number < 1e5 ? Math.round(number).toLocaleString("en") : compact.format(number));
const rate = (number) => (number > 0 && number < 10 ? number.toFixed(1) : count(number));
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const tag = (text, tone = "") => html("span", { class: `tag ${tone}` }, text);
const stall = (cause) => (cause in STALLS ? tag(STALLS[cause], "bad") : tag("moving"));
export const note = (text) => html("p", { class: "quiet" }, text);
export const warning = (text) => html("p", { class: "warning" }, text);
export const option = (name) => html("option", { value: name }, name);

function age(seconds) {
  if (seconds === null) return "";
  for (const [unit, size] of [["days", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${count(Math.floor(seconds / size))} ${unit}`;
  }
  return `${Math.floor(seconds)} s`;
}

/** Each column is [heading, class, the cell of a row]. */
function table(label, columns, rows, classOf = () => "") {
  const heading = ([text, kind]) => html("th", { scope: "col", class: kind }, text);
  const line = (row, index) =>
    html("tr", { class: classOf(row) }, columns.map(([, kind, cell]) => html("td", { class: kind }, cell(row, index))));
  return html("div", { class: "scrolls" },
    html("table", { "aria-label": label },
      html("thead", {}, html("tr", {}, columns.map(heading))),
      html("tbody", {}, rows.map(line))));
}

export function totals(overview) {
  return [
    ["Topics", count(overview.topics)],
    ["Consumers", count(overview.consumers)],
    ["Backlog", count(overview.backlog)],
    ["In", `${rate(overview.rate_in)}/s`],
    ["Out", `${rate(overview.rate_out)}/s`],
  ].map(([label, figure]) => html("div", {}, html("dt", {}, label), html("dd", {}, figure)));
}

export function topics(overview, chosen) {
  function name(row) {
    const [, scheme, namespace, local] = row.name.match(/^(.*?):\/\/([^/]*\/[^/]*)\/(.*)$/s);
    const attributes = { class: "link", title: row.name, "data-topic": row.name, "aria-current": row.name === chosen };
    return [
      row.may_open ? html("button", attributes, local) : html("span", { title: "This role may not consume it" }, local),
      html("small", {}, scheme === "persistent" ? namespace : `${namespace}, ${scheme}`),
      row.has_mixed_batches && tag("mixed batches", "warn"),
    ];
  }
  const columns = [
    ["Topic", "", name],
    ["Backlog", "number", (row) => count(row.backlog)],
    ["In/s", "number", (row) => rate(row.rate_in)],
    ["Out/s", "number", (row) => rate(row.rate_out)],
  ];
  const { rows, matches } = overview;
  return [
    rows.length ? table("Topics", columns, rows, (row) => (row.name === chosen ? "chosen" : "")) : note("No topics."),
    matches > rows.length && note(`The busiest ${rows.length} of ${count(matches)}. Filter to find the others.`),
  ];
}

const colourOf = (index) => (index === null ? "nobody" : index < 0 ? "others" : `c${index % COLOURS}`);

function point(slot, radius) {
  const angle = (2 * Math.PI * slot) / SLOTS;
  return [radius * Math.sin(angle), -radius * Math.cos(angle)].map((it) => it.toFixed(2));
}

/** In two halves, since one arc cannot make a whole circle. */
function arc(start, end) {
  const to = (slot) => `A74 74 0 0 1 ${point(slot, 74)}`;
  return `M${point(start, 74)}${to((start + end + 1) / 2)}${to(end + 1)}`;
}

function ring({ ring: runs, consumers, consumer_count, draining = [] }) {
  const paths = new Map([[null, arc(0, SLOTS - 1)]]);
  for (const [start, end, owner] of runs) {
    if (owner !== null) paths.set(owner, (paths.get(owner) ?? "") + arc(start, end));
  }
  const title = (owner) => consumers[owner]?.name ?? (owner === null ? "No owner" : "Other consumers");
  const mark = ({ slot, key }) => {
    const [cx, cy] = point(slot, 93);
    return svg("circle", { cx, cy, r: 5 }, svg("title", {}, `${key} is draining`));
  };
  return svg("svg", { class: "ring", viewBox: "-100 -100 200 200", role: "img", "aria-label": "The ring of slots, coloured by owner" },
    [...paths].map(([owner, d]) => svg("path", { class: colourOf(owner), d }, svg("title", {}, title(owner)))),
    draining.map(mark),
    svg("text", { class: "figure", y: 4 }, count(consumer_count)),
    svg("text", { y: 22 }, consumer_count === 1 ? "consumer" : "consumers"));
}

function ownership(it) {
  if (!it.consumer_count) return warning("No consumer is connected.");
  const name = (row, index) => [
    Boolean(it.ring) && html("span", { class: `swatch ${colourOf(index)}` }),
    html("span", { title: row.name }, row.name || "(no name)"),
  ];
  const columns = [
    ["Consumer", "", name],
    it.ring && ["Slots", "number", (row) => `${(100 * row.share).toFixed(1)}%`],
    ["Permits", "number", (row) => count(row.permits)],
    ["Unacked", "number", (row) => (row.unacked === null ? "" : count(row.unacked))],
    ["Out/s", "number", (row) => rate(row.rate)],
    ["State", "state", (row) => (row.stall ? stall(row.stall) : tag("ready"))],
  ].filter(Boolean);
  const owned = (it.ring ?? []).reduce((sum, [start, end, owner]) => sum + (owner === null ? 0 : end - start + 1), 0);
  const unowned = it.ring ? SLOTS - 1 - owned : 0;
  return html("div", { class: "ownership" },
    it.ring ? ring(it) : null,
    html("div", {},
      table("Consumers", columns, it.consumers),
      it.consumer_count > it.consumers.length && note(`And ${count(it.consumer_count - it.consumers.length)} more.`),
      unowned > 0 && warning(`${((100 * unowned) / SLOTS).toFixed(1)}% of the slots have no owner. Their keys wait.`)));
}

function keys(it) {
  function key(row) {
    const text = row.key || "(empty)";
    if (row.query === null) return html("span", { class: "key" }, text);
    const data = { "data-key": row.query, "data-subscription": it.name };
    return html("button", { class: "link key", title: `Ask why of ${text}`, ...data }, text);
  }
  const name = (text) => html("span", { title: text ?? "" }, text ?? "nobody");
  const list = (title, columns, rows, otherwise, kind = "") =>
    html("div", {}, html("h4", { class: kind }, title), rows.length ? table(title, columns, rows) : note(otherwise));
  return html("div", { class: "keys" },
    list("Oldest waiting keys", [
      ["Key", "", key],
      ["Entries", "number", (row) => count(row.entries) + (row.is_exact ? "" : "+")],
      ["Oldest", "number", (row) => age(row.age)],
      ["Cause", "state", (row) => stall(row.cause)],
    ], it.waiting, "No key is waiting."),
    list("Draining keys", [
      ["Key", "", key],
      ["Held by", "", (row) => name(row.holder)],
      ["Goes to", "", (row) => name(row.owner)],
      ["Oldest", "number", (row) => age(row.age)],
    ], it.draining, "No key is draining.", it.draining.length ? "marked" : ""));
}

export function subscription(it) {
  return html("section", { class: "card subscription", "aria-label": `Subscription ${it.name}` },
    html("div", { class: "title" },
      html("h3", {}, it.name),
      it.type ? tag(it.type) : null,
      html("span", { class: "quiet" }, `backlog ${count(it.backlog)} · out ${rate(it.rate)}/s · ${plural(it.consumer_count, "consumer")}`)),
    it.warnings.map((text) => html("p", { class: "warning" }, html("strong", {}, "Mixed batches: "), text)),
    ownership(it),
    it.waiting ? keys(it) : null);
}

export function answer({ summary, facts, advice }) {
  return [
    html("p", { class: "summary" }, summary),
    html("dl", {}, facts.map(([label, text]) => [html("dt", {}, label), html("dd", {}, text)])),
    html("p", { class: "advice" }, html("strong", {}, "What to do: "), advice),
  ];
}

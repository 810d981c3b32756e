"use strict";
// All text from the data reaches the page as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { heads } = data;
const T = data.prompt.length;
const MOST_LINES = 40; // a longer prompt is drawn as a matrix
const MARKS = { " ": "·", "\n": "↵", "\r": "␍", "\t": "⇥" };
const visible = (text) => text.replace(/[ \p{Cc}\p{Cf}]/gu, (c) => MARKS[c] ?? "▯");
const tokens = data.prompt.map(visible);
const packed = atob(data.weights);
const name = (head) => `${head.layer}.${head.head}`;
const label = (score) => score.replace("_", " ");
const fixed = (value) => (value === null ? "–" : value.toFixed(2));
const ranked = (values) => values.map((_, i) => i).sort((a, b) => values[b] - values[a]);

const state = { score: "previous_token", head: 0, hover: null, at: T - 1, chosen: [] };

// Each head's lower triangle, row after row, in 16 bits.
function weight(head, query, key) {
  if (key > query) return 0;
  const at = head * T * (T + 1) + query * (query + 1) + 2 * key;
  return (packed.charCodeAt(at) + 256 * packed.charCodeAt(at + 1)) / 65535;
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function shape(tag, attributes, ...children) {
  const element = document.createElementNS(byId("lines").namespaceURI, tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

const text = (content) => make("span", { className: "text" }, content);
const bar = (width) => make("span", { className: "bar", style: `width: ${width}` });
const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, ...[cell].flat())));
const colour = (t) => `rgb(${[[243, 18], [246, 78], [251, 176]].map(([a, b]) => a + (b - a) * t)})`;

function shade(element, t) {
  element.style.background = colour(t);
  element.style.color = t > 0.55 ? "white" : "";
}

function paint(canvas, width, height, pixels) {
  const context = Object.assign(canvas, { width, height }).getContext("2d");
  for (const [x, y, t] of pixels) {
    context.fillStyle = colour(t);
    context.fillRect(x, y, 1, 1);
  }
}

// The later of the two chosen tokens is the query, whichever was clicked first.
const link = () => (state.chosen.length < 2 ? null : [...state.chosen].sort((a, b) => b - a));
const valuesOf = (score) => heads.map((h, i) => (score === "link" ? weight(i, ...link()) : h[score]));
const fullScale = (score) => (score === "entropy" ? data.chance.entropy : 1);

function update(changes) {
  Object.assign(state, changes);
  drawMap();
  drawHead();
  drawRanking();
  hover(state.hover);
}

function hover(query, key) {
  state.hover = query;
  state.at = query ?? link()?.[0] ?? state.at;
  drawTokens(key);
  drawStream();
}

function choose(token) {
  const before = state.chosen;
  if (before.includes(token)) state.chosen = before.filter((other) => other !== token);
  else state.chosen = before.length === 1 ? [...before, token] : [token];
  if (link()) update({ score: "link", head: ranked(valuesOf("link"))[0], hover: null });
  else update({ score: state.score === "link" ? "previous_token" : state.score });
}

function drawMap() {
  for (const [score, tab] of Object.entries(tabs)) tab.ariaPressed = score === state.score;
  const values = valuesOf(state.score);
  cells.forEach((cell, i) => {
    shade(cell, (values[i] ?? 0) / fullScale(state.score));
    const short = values[i] >= 1 ? values[i].toFixed(1) : fixed(values[i]).replace(/^0/, "");
    cell.textContent = roomy ? short : "";
    cell.title = cell.ariaLabel = `${name(heads[i])}: ${fixed(values[i])}, ${heads[i].role}`;
    cell.ariaPressed = i === state.head;
  });
  const [query, key] = link() ?? [];
  const chance = state.score === "link" ? 1 / (query + 1) : data.chance[state.score];
  byId("meaning").replaceChildren(
    data.scores[state.score] ?? `Weight from ${tokens[query]} on ${tokens[key]}, in the prompt.`,
    chance === null ? " The text has no case of it." : ` Chance: ${fixed(chance)}.`,
  );
}

function drawHead() {
  const head = heads[state.head];
  byId("head").textContent = name(head);
  byId("role").textContent = head.role;
  byId("scores").replaceChildren(
    row("th", ["score", name(head), "chance"]),
    ...Object.keys(data.scores).map((s) => row("td", [label(s), fixed(head[s]), fixed(data.chance[s])])),
  );
  // The root keeps the small weights of a long prompt visible.
  const pixel = (key, query) => [key, query, Math.sqrt(weight(state.head, query, key))];
  if (T > MOST_LINES) paint(byId("matrix"), T, T, pairs.map(([query, key]) => pixel(key, query)));
}

function drawTokens(pointed) {
  const query = state.hover ?? link()?.[0] ?? null;
  const weights = tokens.map((_, key) => (query === null ? 0 : weight(state.head, query, key)));
  chips.forEach((chip, key) => {
    shade(chip, weights[key]);
    chip.classList.toggle("query", key === query);
    chip.ariaPressed = state.chosen.includes(key);
  });
  queryLabels.forEach((element, i) => element.classList.toggle("query", i === query));
  lines.forEach((line, i) => {
    const [from, to] = pairs[i];
    line.style.opacity = query === null || from === query ? weight(state.head, from, to) : 0;
  });
  if (query === null) return byId("reading").replaceChildren();
  const keys = pointed <= query ? [pointed] : ranked(weights.slice(0, query + 1)).slice(0, 4);
  const seen = keys.map((key) => `${tokens[key]} ${fixed(weights[key])}`);
  byId("reading").replaceChildren(text(`${tokens[query]} → ${seen.join("   ")}`));
}

function drawRanking() {
  byId("ranking").hidden = !link();
  if (!link()) return;
  const [query, key] = link();
  const values = valuesOf("link");
  byId("link").replaceChildren("Heads that link ", text(`${tokens[query]} → ${tokens[key]}`));
  const entry = (head) =>
    make(
      "button",
      { onclick: () => update({ head, score: "link" }), ariaPressed: head === state.head },
      make("span", {}, name(heads[head])),
      bar(`${100 * values[head]}%`),
      make("span", {}, fixed(values[head])),
    );
  byId("ranked").replaceChildren(...ranked(values).slice(0, 8).map(entry));
}

function drawStream() {
  const { at } = state;
  const share = (step) => step.added[at] / (step.length[at] || 1);
  const most = Math.max(1, ...data.stream.map(share));
  const describe = (step) => {
    const title = `length ${step.added[at]}, in a stream of ${step.length[at]}`;
    const amount = make("span", { title }, bar(`${(65 * share(step)) / most}%`), ` ${fixed(share(step))}`);
    return [amount, [make("span", { className: "hint" }, `${fixed(step.p[at])} `), text(visible(step.next[at]))]];
  };
  byId("at").replaceChildren(text(tokens[at]));
  byId("stream").replaceChildren(
    row("th", ["layer", "attention adds", "next token", "MLP adds", "next token"]),
    ...data.groups.map((_, i) => row("td", [i, ...data.stream.slice(2 * i + 1, 2 * i + 3).flatMap(describe)])),
  );
}

// What follows is built once.
const widest = Math.max(...heads.map((head) => head.head + 1));
const roomy = widest <= 16;
const shared = data.groups.flat().some((size) => size > 1);
const unclear = heads.filter((head) => !head.roles.length).length;
document.title = `Heads of ${data.model}`;
byId("model").textContent = document.title;
byId("shape").textContent =
  `${data.attn.toUpperCase()}, ${data.groups.length} layers, ${heads.length} heads, of which ${unclear} ` +
  `have no clear role. Scored on ${data.tokens.toLocaleString("en")} tokens of ${data.text ?? "a built-in sample"}.`;
const sharing = data.attn === "mla" ? "one latent" : "a KV head";
byId("legend").textContent =
  "A row is a layer. Click a head to see it. A dot marks a clear role. " +
  (shared ? `Heads in one frame share ${sharing}.` : "Each head has its own KV head.");

const tabs = {};
for (const score of Object.keys(data.scores)) {
  const small = make("canvas", {});
  paint(small, widest, data.groups.length, heads.map((h) => [h.head, h.layer, h[score] / fullScale(score)]));
  tabs[score] = make("button", { onclick: () => update({ score }) }, small, label(score));
}
byId("tabs").append(...Object.values(tabs));

const cells = heads.map((head, i) =>
  make("button", { className: head.roles.length ? "cell role" : "cell", onclick: () => update({ head: i }) }),
);
const group = (members) => make("div", { className: "group" }, ...members);
const layerRow = (title, groups) =>
  make("div", { className: "layer" }, make("span", { className: "hint" }, title), ...groups);
const layerRows = data.groups.map((sizes, layer) => {
  const members = (kv) => cells.filter((_, i) => heads[i].layer === layer && heads[i].kv_head === kv);
  return layerRow(layer, sizes.length ? sizes.map((_, kv) => group(members(kv))) : ["no heads"]);
});
byId("map").style.setProperty("--cell", `${Math.max(12, Math.min(56, 520 / widest - 6))}px`);
byId("map").append(make("div", { className: shared ? "shared" : "" }, ...layerRows));
if (data.groups.every((sizes) => `${sizes}` === `${data.groups[0]}`)) {
  let next = 0; // numbers line up with the columns only where all layers are alike
  const number = () => make("span", { className: "cell hint" }, next++);
  byId("map").prepend(layerRow("", data.groups[0].map((length) => group(Array.from({ length }, number)))));
}

function listen(element, token) {
  element.onmouseenter = element.onfocus = () => hover(token);
  element.onmouseleave = element.onblur = () => hover(null);
  element.onclick = () => choose(token);
  return element;
}
const chips = tokens.map((token, i) => listen(make("button", { className: "text" }, token), i));
byId("tokens").append(...chips);

const pairs = tokens.flatMap((_, query) => tokens.slice(0, query + 1).map((_, key) => [query, key]));
const y = (token) => 22 * token + 14;
const column = (x, anchor) =>
  tokens.map((token, i) => shape("text", { x, y: y(i) + 4, "text-anchor": anchor }, token));
const queryLabels = column(86, "end").map(listen);
const lines = (T > MOST_LINES ? [] : pairs).map(([query, key]) =>
  shape("line", { x1: 92, y1: y(query), x2: 208, y2: y(key) }),
);
byId("lines").setAttribute("height", y(T));
byId("lines").append(...lines, ...queryLabels, ...column(214, "start"));
byId("matrix").onmouseleave = () => hover(null);
byId("matrix").onmousemove = ({ target, offsetX, offsetY }) => {
  const token = (offset) => Math.max(0, Math.min(T - 1, Math.floor((T * offset) / target.clientWidth)));
  hover(token(offsetY), token(offsetX));
};
byId(T > MOST_LINES ? "lines" : "matrix").remove();

byId("grammar").hidden = !data.syntax.length;
byId("syntax").append(row("th", ["relation", "looks at", "arcs", "best head", "accuracy", "baseline", "chance"]));
for (const r of data.syntax) {
  const onclick = () => update({ head: heads.findIndex((head) => name(head) === name(r)) });
  const figures = [fixed(r.accuracy), `${fixed(r.baseline)} (−${r.offset})`, fixed(r.chance)];
  const line = row("td", [r.relation, r.looks_at, r.arcs, make("button", { onclick }, name(r)), ...figures]);
  byId("syntax").append(Object.assign(line, { className: r.clear ? "clear" : "" }));
}

update({ head: ranked(valuesOf(state.score))[0] });

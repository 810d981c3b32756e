"use strict";
// The elements are built once, at the bottom. Each event changes `state` and draws it again.
// All text from the data reaches the page as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { heads, tokens } = data;
const T = tokens.length;
const asMatrix = T > 40; // too many tokens for lines
const packed = atob(data.weights);
const fixed = (value) => value?.toFixed(2) ?? "–";
const ranked = (values) => [...values.keys()].sort((a, b) => values[b] - values[a]);

// `chosen` holds the clicked tokens, the later first. With two, the score "link" can be shown.
const state = { score: "previous_token", head: 0, hover: null, at: T - 1, chosen: [] };
const linked = () => state.chosen.length === 2;

// Each head's lower triangle, row after row, in 16 bits.
function weight(head, query, key) {
  if (key > query) return 0;
  const at = head * T * (T + 1) + query * (query + 1) + 2 * key;
  return (packed.charCodeAt(at) + 256 * packed.charCodeAt(at + 1)) / 65535;
}

function scoresOf(score) {
  if (score === "link") return heads.map((_, i) => weight(i, ...state.chosen));
  return heads.map((head) => head[score]);
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const fill = (id, ...children) => byId(id).replaceChildren(...children);
const span = (className, ...children) => make("span", { className }, ...children);
const bar = (share) => make("span", { className: "bar", style: `width: ${100 * share}%` });
const row = (...cells) => make("tr", {}, ...cells.map((cell) => make("td", {}, cell)));
const button = (changes, ...children) => make("button", { onclick: () => update(changes) }, ...children);
const colour = (share) => `rgb(18 78 176 / ${0.05 + share})`;
const fullScale = (score) => (score === "entropy" ? data.chance.entropy : 1);

function shade(element, share, pressed) {
  element.style.background = colour(share);
  element.style.color = share > 0.55 ? "white" : "";
  element.ariaPressed = pressed;
}

function paint(canvas, width, height, pixels) {
  const context = Object.assign(canvas, { width, height }).getContext("2d");
  for (const [x, y, share] of pixels) {
    context.fillStyle = colour(share);
    context.fillRect(x, y, 1, 1);
  }
  return canvas;
}

function update(changes) {
  Object.assign(state, changes);
  drawMap();
  drawHead();
  drawRanking();
  hover(state.hover);
}

function hover(token, key) {
  state.hover = token;
  const query = token ?? (linked() ? state.chosen[0] : null);
  state.at = query ?? state.at;
  drawTokens(query, key);
  drawStream(state.at);
}

function choose(token) {
  const before = state.chosen;
  if (before.includes(token)) state.chosen = before.filter((other) => other !== token);
  else state.chosen = linked() ? [token] : [...before, token].sort((a, b) => b - a);
  if (linked()) update({ score: "link", head: ranked(scoresOf("link"))[0], hover: null });
  else update(state.score === "link" ? { score: "previous_token" } : {});
}

function drawMap() {
  const { score, chosen } = state;
  for (const name in tabs) tabs[name].ariaPressed = name === score;
  scoresOf(score).forEach((value, i) => {
    shade(cells[i], value / fullScale(score), i === state.head);
    const short = value >= 1 ? value.toFixed(1) : fixed(value).replace(/^0/, "");
    cells[i].textContent = data.widest <= 16 ? short : "";
    cells[i].title = cells[i].ariaLabel = `${heads[i].name}: ${fixed(value)}, ${heads[i].role}`;
  });
  fill("meaning", data.meanings[score]);
  fill("chance", fixed(score === "link" ? 1 / (chosen[0] + 1) : data.chance[score]));
}

function drawHead() {
  const head = heads[state.head];
  fill("head", head.name);
  fill("role", head.role);
  fill("scores", ...data.scores.map(([score, label]) => row(label, fixed(head[score]), fixed(data.chance[score]))));
  // The root keeps the small weights of a long prompt visible.
  const pixel = ([query, key]) => [key, query, Math.sqrt(weight(state.head, query, key))];
  if (asMatrix) paint(byId("matrix"), T, T, pairs.map(pixel));
}

function drawTokens(query, pointed) {
  const weights = tokens.map((_, key) => (query === null ? 0 : weight(state.head, query, key)));
  chips.forEach((chip, i) => {
    shade(chip, weights[i], state.chosen.includes(i));
    chip.ariaCurrent = queryLabels[i].ariaCurrent = i === query;
  });
  lines.forEach((line, i) => {
    const [from, to] = pairs[i];
    line.style.opacity = query === null || from === query ? weight(state.head, from, to) : 0;
  });
  if (query === null) return fill("reading");
  const keys = pointed <= query ? [pointed] : ranked(weights.slice(0, query + 1)).slice(0, 4);
  fill("reading", tokens[query], " → ", ...keys.map((key) => `${tokens[key]} ${fixed(weights[key])}   `));
}

function drawRanking() {
  byId("ranking").hidden = !linked();
  if (!linked()) return;
  const values = scoresOf("link");
  const entries = ranked(values).slice(0, 8).map((head) => {
    const entry = button({ head, score: "link" }, span("", heads[head].name), bar(values[head]), fixed(values[head]));
    entry.ariaPressed = head === state.head;
    return entry;
  });
  fill("link", state.chosen.map((token) => tokens[token]).join(" → "));
  fill("ranked", ...entries);
}

function drawStream(at) {
  const most = Math.max(1, ...data.stream.flat().map((term) => term.share[at]));
  const describe = ({ share, p, next }) => [
    span("", bar((0.65 * share[at]) / most), fixed(share[at])),
    span("", span("hint", fixed(p[at])), " ", span("text", next[at])),
  ];
  fill("at", tokens[at]);
  fill("stream", ...data.stream.map((terms, layer) => row(layer, ...terms.flatMap(describe))));
}

// The maps: a small one on each score's tab, and the large one.
const tabs = {};
for (const [score, label] of data.scores) {
  const pixels = heads.map((head) => [head.head, head.layer, head[score] / fullScale(score)]);
  tabs[score] = button({ score }, paint(make("canvas"), data.widest, data.groups.length, pixels), label);
}
fill("tabs", ...Object.values(tabs));

const cells = [];
function nextCell() {
  const head = cells.length;
  cells.push(button({ head }));
  cells[head].className = heads[head].roles.length ? "cell role" : "cell";
  return cells[head];
}
const group = (length) => span("group", ...Array.from({ length }, nextCell));
const layerRow = (sizes, layer) => span("layer", span("hint", layer), ...(sizes.length ? sizes.map(group) : ["no heads"]));
fill("map", ...data.groups.map(layerRow));

// The prompt: a button for each token, and under those the lines or the matrix.
function listen(element, token) {
  element.onmouseenter = element.onfocus = () => hover(token);
  element.onmouseleave = element.onblur = () => hover(null);
  element.onclick = () => choose(token);
  return element;
}
const chips = tokens.map((token) => make("button", { className: "text" }, token)).map(listen);
fill("tokens", ...chips);

const svg = byId("lines");
function draw(tag, attributes, text) {
  const element = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const key in attributes) element.setAttribute(key, attributes[key]);
  element.textContent = text;
  return element;
}
const y = (token) => 22 * token + 14;
const column = (x) => tokens.map((token, i) => draw("text", { x, y: y(i) }, token));
const pairs = tokens.flatMap((_, query) => tokens.slice(0, query + 1).map((_, key) => [query, key]));
const lines = asMatrix ? [] : pairs.map(([query, key]) => draw("line", { x1: 92, y1: y(query), x2: 208, y2: y(key) }));
const queryLabels = column(86).map(listen);
column(214);
svg.setAttribute("height", y(T));
byId("matrix").onmouseleave = () => hover(null);
byId("matrix").onmousemove = ({ target, offsetX, offsetY }) => {
  const token = (offset) => Math.max(0, Math.min(T - 1, Math.floor((T * offset) / target.clientWidth)));
  hover(token(offsetY), token(offsetX));
};
byId(asMatrix ? "lines" : "matrix").remove();

for (const [relation, looksAt, arcs, name, ...figures] of data.syntax) {
  const head = heads.findIndex((head) => head.name === name);
  byId("syntax").append(row(relation, looksAt, arcs, button({ head }, name), ...figures));
}

update({ head: ranked(scoresOf(state.score))[0] });

"use strict";
// The elements are built once, at the bottom. Each event changes `state` and draws it again.
// All text from the data reaches the page as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { heads, tokens, chance, meanings } = data;
const scores = Object.keys(meanings);
const T = tokens.length;
const asMatrix = T > 40; // too many tokens for lines
const widest = Math.max(...heads.map(({ head }) => head + 1));

// `chosen` holds the clicked tokens, the later first. With two, the score "link" can be shown.
const state = { score: scores[0], chosen: [] };
const linked = () => state.chosen.length === 2;
meanings.link = "Weight from the later of the two chosen tokens on the earlier.";

const weight = (head, query, key) => (data.weights[query]?.[head][key] ?? 0) / 10000;
const scoresOf = (score) => heads.map((head, i) => (score === "link" ? weight(i, ...state.chosen) : head[score]));
const ranked = (values) => [...values.keys()].sort((a, b) => values[b] - values[a]);
const fullScale = (score) => (score === "entropy" ? chance.entropy : 1);
const fixed = (value) => value?.toFixed(2) ?? "–";
const label = (score) => score.replace("_", " ");
const colour = (share) => `rgb(18 78 176 / ${0.05 + share})`;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const fill = (id, ...children) => byId(id).replaceChildren(...children);
const span = (className, ...children) => make("span", { className }, ...children);
const bar = (share) => make("span", { className: "bar", style: `width: ${100 * share}%` });
const row = (cells) => make("tr", {}, ...cells.map((cell) => make("td", {}, cell)));
const button = (changes, properties, ...children) =>
  make("button", { onclick: () => update(changes), ...properties }, ...children);

function shade(element, share, pressed) {
  element.style.background = colour(share);
  element.style.color = share > 0.55 ? "white" : "";
  element.ariaPressed = pressed;
}

function paint(canvas, pixels) {
  const context = canvas.getContext("2d");
  for (const [x, y, share] of pixels) {
    context.fillStyle = colour(share);
    context.fillRect(x, y, 1, 1);
  }
  return canvas;
}

function update(changes) {
  Object.assign(state, changes);
  drawMap(state.score);
  drawHead(heads[state.head]);
  byId("ranking").hidden = !linked();
  if (linked()) drawRanking(scoresOf("link"));
  hover();
}

function choose(token) {
  const before = state.chosen;
  if (before.includes(token)) state.chosen = before.filter((other) => other !== token);
  else state.chosen = linked() ? [token] : [...before, token].sort((a, b) => b - a);
  if (linked()) update({ score: "link", head: ranked(scoresOf("link"))[0] });
  else update(state.score === "link" ? { score: scores[0] } : {});
}

function drawMap(score) {
  tabs.forEach((tab, i) => (tab.ariaPressed = scores[i] === score));
  scoresOf(score).forEach((value, i) => {
    const cell = cells[i];
    shade(cell, value / fullScale(score), i === state.head);
    if (widest <= 16) cell.textContent = value >= 1 ? value.toFixed(1) : fixed(value).replace(/^0/, "");
    cell.title = `${heads[i].name}: ${fixed(value)}, ${heads[i].role}`;
  });
  fill("meaning", meanings[score]);
  fill("chance", fixed(score === "link" ? 1 / (state.chosen[0] + 1) : chance[score]));
}

function drawHead(head) {
  fill("head", head.name);
  fill("role", head.role);
  fill("scores", ...scores.map((score) => row([label(score), fixed(head[score]), fixed(chance[score])])));
  if (!asMatrix) return;
  matrix.width = matrix.height = T; // which also clears it
  // The root keeps the small weights of a long prompt visible.
  paint(matrix, pairs.map(([query, key]) => [key, query, Math.sqrt(weight(state.head, query, key))]));
}

function drawRanking(values) {
  const entry = (head) =>
    button({ head }, { ariaPressed: head === state.head }, span("", heads[head].name), bar(values[head]), fixed(values[head]));
  fill("link", state.chosen.map((token) => tokens[token]).join(" → "));
  fill("ranked", ...ranked(values).slice(0, 8).map(entry));
}

// Show where one token looks: by default the later chosen one. With none, all lines are drawn.
function hover(query = state.chosen[0], pointed) {
  const weights = tokens.map((_, key) => weight(state.head, query, key));
  chips.forEach((chip, i) => {
    shade(chip, weights[i], state.chosen.includes(i));
    chip.ariaCurrent = queryLabels[i].ariaCurrent = i === query;
  });
  lines.forEach((line, i) => {
    const [from, to] = pairs[i];
    line.style.opacity = query === undefined ? weight(state.head, from, to) : from === query ? weights[to] : 0;
  });
  if (query === undefined) return fill("reading");
  const keys = pointed <= query ? [pointed] : ranked(weights.slice(0, query + 1)).slice(0, 4);
  fill("reading", tokens[query], " → ", ...keys.map((key) => `${tokens[key]} ${fixed(weights[key])}   `));
  drawStream(query);
}

function drawStream(at) {
  const most = Math.max(1, ...data.stream.flat().map((term) => term.share[at]));
  const describe = ({ share, p, next }) => [
    span("", bar((0.65 * share[at]) / most), fixed(share[at])),
    span("", span("hint", fixed(p[at])), " ", span("text", next[at])),
  ];
  fill("at", tokens[at]);
  fill("stream", ...data.stream.map((terms, layer) => row([layer, ...terms.flatMap(describe)])));
}

// The maps: a small one on each score's tab, and the large one.
const tabs = scores.map((score) => {
  const canvas = make("canvas", { width: widest, height: data.groups.length });
  const pixels = heads.map((head) => [head.head, head.layer, head[score] / fullScale(score)]);
  return button({ score }, {}, paint(canvas, pixels), label(score));
});
fill("tabs", ...tabs);

const cells = heads.map(({ roles }, head) => button({ head }, { className: roles.length ? "cell role" : "cell" }));
const unplaced = [...cells];
const group = (size) => span("group", ...unplaced.splice(0, size));
const layerRow = (sizes, layer) => span("layer", span("hint", layer), ...(sizes.length ? sizes.map(group) : ["no heads"]));
fill("map", ...data.groups.map(layerRow));

// The prompt: a button for each token, and under those the lines or the matrix.
function listen(element, token) {
  element.onmouseenter = element.onfocus = () => hover(token);
  element.onmouseleave = () => hover();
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
const pairs = data.weights.flatMap(([keys], query) => keys.map((_, key) => [query, key]));
const lines = asMatrix ? [] : pairs.map(([query, key]) => draw("line", { x1: 92, y1: y(query), x2: 208, y2: y(key) }));
const queryLabels = column(86).map(listen);
column(214);
svg.setAttribute("height", y(T));

const matrix = byId("matrix");
const tokenAt = (offset) => Math.max(0, Math.min(T - 1, Math.floor((T * offset) / matrix.clientWidth)));
matrix.onmousemove = (event) => hover(tokenAt(event.offsetY), tokenAt(event.offsetX));
(asMatrix ? svg : matrix).remove();

fill("syntax", ...data.syntax.map(row));
drawStream(T - 1);
update({ head: ranked(scoresOf(state.score))[0] });

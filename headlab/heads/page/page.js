"use strict";
// The template has made the elements. Each event changes `state` and fills them in again.
// All text from the data reaches the page as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const all = (selector) => document.querySelectorAll(selector);
const fill = (id, ...children) => byId(id).replaceChildren(...children);

// A map has a value for each head, the value that is drawn darkest, a chance level and a meaning.
const { heads, maps, tokens, weights } = JSON.parse(byId("data").textContent);
const tabs = all("#tabs button");
const cells = all(".cell");
const chips = all("#tokens button");
const matrix = byId("matrix"); // null where the prompt is drawn with lines
const pairs = tokens.flatMap((_, query) => weights[query][0].map((_, key) => [query, key]));
const T = tokens.length;

// `chosen` holds the clicked tokens, the later first. With two, `link` is the map of their link.
const state = { map: maps[0], chosen: [] };

const weight = (head, query, key) => (weights[query]?.[head][key] ?? 0) / 10000;
const ranked = (values) => [...values.keys()].sort((a, b) => values[b] - values[a]);
const fixed = (value) => value?.toFixed(2) ?? "–";
const colour = (share) => `rgb(18 78 176 / ${0.05 + share})`;

function shade(element, share, pressed) {
  element.style.background = colour(share);
  element.style.color = share > 0.55 ? "white" : "";
  element.ariaPressed = pressed;
}

function paint(canvas, x, y, share) {
  const context = canvas.getContext("2d");
  context.fillStyle = colour(share);
  context.fillRect(x, y, 1, 1);
}

function update(changes) {
  Object.assign(state, changes);
  drawMap(state.map);
  drawHead(state.head);
  byId("ranking").hidden = !state.link;
  if (state.link) drawRanking(state.link.values);
  hover();
}

function choose(token) {
  const before = state.chosen;
  if (before.includes(token)) state.chosen = before.filter((other) => other !== token);
  else state.chosen = state.link ? [token] : [...before, token].sort((a, b) => b - a);
  if (state.chosen.length < 2) return update({ link: null, map: state.map === state.link ? maps[0] : state.map });
  const [query, key] = state.chosen;
  const values = heads.map((_, head) => weight(head, query, key));
  const meaning = "Weight from the later of the two chosen tokens on the earlier.";
  const link = { values, full: 1, chance: 1 / (query + 1), meaning };
  update({ link, map: link, head: ranked(values)[0] });
}

function drawMap(map) {
  tabs.forEach((tab, i) => (tab.ariaPressed = maps[i] === map));
  const narrow = heads.some(({ head }) => head >= 16); // the cells have no room for numbers
  cells.forEach((cell, i) => {
    const value = map.values[i];
    shade(cell, value / map.full, i === state.head);
    if (!narrow) cell.textContent = value >= 1 ? value.toFixed(1) : fixed(value).replace(/^0/, "");
    cell.title = `${heads[i].name}: ${fixed(value)}, ${heads[i].role}`;
  });
  fill("meaning", map.meaning);
  fill("chance", fixed(map.chance));
}

function drawHead(head) {
  fill("head", heads[head].name);
  fill("role", heads[head].role);
  maps.forEach(({ values, chance }, i) => {
    const [, own, byChance] = byId("scores").rows[i].cells;
    own.textContent = fixed(values[head]);
    byChance.textContent = fixed(chance);
  });
  if (!matrix) return;
  matrix.width = matrix.height = T; // which also clears it
  // The root keeps the small weights of a long prompt visible.
  for (const [query, key] of pairs) paint(matrix, key, query, Math.sqrt(weight(head, query, key)));
}

function drawRanking(values) {
  fill("link", state.chosen.map((token) => tokens[token]).join(" → "));
  all("#ranked button").forEach((button, place) => {
    const head = ranked(values)[place];
    const [name, bar, value] = button.children;
    name.textContent = heads[head].name;
    bar.style.width = `${100 * values[head]}%`;
    value.textContent = fixed(values[head]);
    button.ariaPressed = head === state.head;
    button.onclick = () => update({ head });
  });
}

// Show where one token looks: by default the later chosen one. With none, all lines are drawn.
function hover(query = state.chosen[0], pointed) {
  const row = tokens.map((_, key) => weight(state.head, query, key));
  chips.forEach((chip, i) => shade(chip, row[i], state.chosen.includes(i)));
  for (const list of [chips, all(".query")]) list.forEach((each, i) => (each.ariaCurrent = i === query));
  all("line").forEach((line, i) => {
    const [from, to] = pairs[i];
    line.style.opacity = from === (query ?? from) ? weight(state.head, from, to) : 0;
  });
  if (query === undefined) return fill("reading");
  const keys = pointed <= query ? [pointed] : ranked(row.slice(0, query + 1)).slice(0, 4);
  fill("reading", tokens[query], " → ", ...keys.map((key) => `${tokens[key]} ${fixed(row[key])}   `));
  drawStream(query);
}

function drawStream(at) {
  fill("at", tokens[at]);
  fill("stream", all("template")[at].content.cloneNode(true));
}

tabs.forEach((tab, i) => {
  const map = maps[i];
  heads.forEach(({ layer, head }, n) => paint(tab.firstChild, head, layer, map.values[n] / map.full));
  tab.onclick = () => update({ map });
});

cells.forEach((cell, head) => {
  cell.classList.toggle("role", heads[head].roles.length);
  cell.onclick = () => update({ head });
});

[...chips, ...all(".query")].forEach((element, i) => {
  element.onmouseenter = element.onfocus = () => hover(i % T);
  element.onmouseleave = () => hover();
  element.onclick = () => choose(i % T);
});

const tokenAt = (offset) => Math.max(0, Math.min(T - 1, Math.floor((T * offset) / matrix.clientWidth)));
if (matrix) matrix.onmousemove = (event) => hover(tokenAt(event.offsetY), tokenAt(event.offsetX));

drawStream(T - 1);
update({ head: ranked(state.map.values)[0] });

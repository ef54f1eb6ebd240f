// The table of examples. Only one page of rows is ever in the document, and data enters it only as text.
const PAGE_ROWS = 25;
const byId = (id) => document.getElementById(id);
const { texts, sets, columns, factors, opening } = JSON.parse(byId("responses").textContent);
const number = (value) => value.toLocaleString("en");
// A search ignores case, accents and the kind of quote. The last four letters have accents that Unicode does not part from them.
const PLAIN = { "‘": "'", "’": "'", "“": '"', "”": '"', Ø: "O", Ł: "L", Đ: "D", Ħ: "H" };
const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").normalize("NFC").toUpperCase()
  .replace(/[‘’“”ØŁĐĦ]/g, (letter) => PLAIN[letter]).replace(/\s+/g, " ");
const headline = document.querySelector("h1").textContent;
let kinds, haystacks, matches, page;

const chosen = () => [columns[byId("before").value], columns[byId("after").value]];

// The indices of the examples, under each kind of change that they show.
function sortByChange(before, after) {
  const binary = before.binary && after.binary;
  const [up, down] = binary ? ["Wrong → right", "Right → wrong"] : ["Higher score", "Lower score"];
  const found = new Map(["All examples", up, down].map((kind) => [kind, []]));
  const add = (kind, index) => (found.get(kind) ?? found.set(kind, []).get(kind)).push(index);
  before.scores.forEach((old, index) => {
    const now = after.scores[index];
    add("All examples", index);
    if (before.cut.has(index) || after.cut.has(index)) add("Cut at the token limit", index);
    if (old === null || now === null) return add("Response missing", index);
    const move = [before.categories[index], after.categories[index]];
    if (old === now) add(binary ? (now ? "Both right" : "Both wrong") : "Equal score", index);
    else add(now > old ? up : down, index);
    const factor = binary && old !== now && factors[move.join(" ")];
    if (factor) add(`Factor: ${factor.toLowerCase()}`, index);
    if (move[0] && move[1]) add(`Form: ${move.join(" → ").toUpperCase()}`, index);
    if (before.responses[index] !== after.responses[index]) add("Response changed", index);
  });
  const entries = [...found];
  return new Map([...entries.slice(0, 3), ...entries.slice(3).sort(([a], [b]) => a.localeCompare(b))]);
}

function choosePair(kept = byId("change").value) {
  const set = chosen()[0].set;
  for (const option of byId("after").options) option.disabled = columns[option.value].set !== set;
  if (chosen()[1].set !== set) byId("after").value = leadingColumn(set);
  const [before, after] = chosen();
  byId("before-name").textContent = before.name;
  byId("after-name").textContent = after.name;
  haystacks = sets[set].map((example, index) =>
    folded([...example.flat(), texts[before.responses[index]], texts[after.responses[index]]].join("\n")));
  kinds = sortByChange(before, after);
  byId("change").replaceChildren(...[...kinds].map(([kind, members]) =>
    new Option(`${kind} (${number(members.length)})`, kind, false, kind === kept)));
  filter();
}

// Punctuation around a word is no part of it, and a comma parts two words unless it lies in a number.
function words(typed) {
  const found = typed.split(/(?<!\d)[,;]|[,;](?!\d)/).map((word) => word.replace(/^\p{P}+|\p{P}+$/gu, ""));
  return found.filter(Boolean);
}

// An example must hold every word, in any order. What stands in double quotes, or is all punctuation, is sought as it is.
function filter() {
  const terms = [...folded(byId("search").value).matchAll(/"([^"]+)"?|[^\s"]+/g)];
  const sought = terms.flatMap(([typed, phrase]) => phrase ?? words(typed));
  const wanted = sought.length ? sought : terms.map(([typed]) => typed);
  matches = kinds.get(byId("change").value).filter((index) => wanted.every((term) => haystacks[index].includes(term)));
  show(0);
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// A long text shows its first lines, above a button that shows the rest.
function longText(text) {
  const box = element("div", "clamped", text);
  clipping.observe(box);
  return box;
}

function offerTheRest(box) {
  if (box.scrollHeight <= box.clientHeight + 1) return box.nextSibling?.remove();
  if (box.nextSibling) return;
  const button = element("button", "", "Show all");
  button.addEventListener("click", () => {
    button.textContent = box.classList.toggle("clamped") ? "Show all" : "Show less";
    if (box.matches(".clamped")) button.scrollIntoView({ block: "nearest" });
  });
  box.after(button);
}

const clipping = new ResizeObserver((entries) => requestAnimationFrame(() => {
  for (const { target } of entries) if (target.matches(".clamped")) offerTheRest(target);
}));

function responseCell(column, index) {
  const [text, score] = [texts[column.responses[index]], column.scores[index]];
  if (text === null) return element("td", "", element("small", "", "no response"));
  const verdict = column.binary ? (score ? "right" : "wrong") : `score ${(100 * score).toFixed(1)}`;
  const tags = [verdict, column.categories[index]?.toUpperCase()].filter(Boolean).join(" · ");
  const cut = column.cut.has(index) ? [element("small", "cut", " · cut at the token limit")] : [];
  return element("td", "", element("small", column.binary ? verdict : "", tags), ...cut, longText(text));
}

function show(wanted) {
  const [before, after] = chosen();
  page = wanted;
  clipping.disconnect();
  const [start, end] = [page * PAGE_ROWS, Math.min(matches.length, (page + 1) * PAGE_ROWS)];
  byId("rows").replaceChildren(...matches.slice(start, end).map((index) => {
    const [text, answers, group] = sets[before.set][index];
    return element("tr", "",
      element("td", "", index),
      element("td", "", element("small", "", group), longText(text)),
      element("td", "", longText(answers.join("\n"))),
      responseCell(before, index),
      responseCell(after, index));
  }));
  const headings = byId("rows").parentElement.tHead.rows[0].cells;
  for (const cell of byId("rows").querySelectorAll("td")) cell.dataset.heading = headings[cell.cellIndex].textContent;
  byId("count").textContent = end ? `${number(start + 1)} to ${number(end)} of ${number(matches.length)}` : "No example matches";
  byId("previous").disabled = page === 0;
  byId("next").disabled = end === matches.length;
}

// The buttons stay at the bottom of the screen, so the focus stays in view. A disabled button would lose it.
function turnTo(wanted, pressed, other) {
  show(wanted);
  if (byId(pressed).disabled) byId(other).focus({ preventScroll: true });
  document.querySelector("#examples .controls").scrollIntoView();
}

// The filters are kept with the page's place in the history, so Back, Forward and reloading bring them back.
function remember() {
  const [before, after] = chosen().map((column) => column.name);
  history.replaceState({ headline, before, after, change: byId("change").value, search: byId("search").value, page }, "");
}

function restore(state) {
  const columnOf = (name, usual) => (columns.some((x) => x.name === name) ? columns.findIndex((x) => x.name === name) : usual);
  byId("before").value = columnOf(state.before, opening[0]);
  byId("after").value = columnOf(state.after, opening[1]);
  byId("search").value = state.search ?? "";
  choosePair(state.change);
  if (state.page * PAGE_ROWS < matches.length) show(state.page);
}

const leadingColumn = (set) => columns.findIndex((column) => column.leading && column.set === set);
for (const column of columns) column.cut = new Set(column.cut);
for (const id of ["before", "after"]) {
  byId(id).append(...columns.map((column, index) => new Option(column.name, index)));
  byId(id).addEventListener("change", () => choosePair());
}
byId("change").addEventListener("change", filter);
byId("search").addEventListener("input", filter);
byId("previous").addEventListener("click", () => turnTo(page - 1, "previous", "next"));
byId("next").addEventListener("click", () => turnTo(page + 1, "next", "previous"));
for (const event of ["change", "click"]) byId("examples").addEventListener(event, remember);
byId("search").addEventListener("input", remember);
addEventListener("popstate", remember); // a link to a section makes a new place in the history
restore(history.state?.headline === headline ? history.state : {}); // the file may have been written anew

// A table or a chart takes the first of its layouts that fits. The styles are in page.css.
function fit(box) {
  const layouts = box.matches(".table") ? ["whole", "wrapped", "stacked"] : ["wide", "narrow"];
  for (const layout of layouts) {
    box.dataset.layout = layout;
    if (box.scrollWidth <= box.clientWidth) return;
  }
}

for (const table of document.querySelectorAll(".table table")) {
  const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  for (const cell of table.querySelectorAll("td")) {
    cell.dataset.heading = headings[cell.cellIndex];
    const [, figure, interval] = cell.textContent.match(/^(\S+ )(\[\S+, \S+\])$/) ?? [];
    if (interval) cell.replaceChildren(figure, Object.assign(document.createElement("span"), { textContent: interval }));
  }
}
const fitAll = () => document.querySelectorAll(".table, .drawing").forEach(fit);
addEventListener("resize", fitAll);
addEventListener("toggle", fitAll, { capture: true });
fitAll();

// Paper cannot be scrolled or unfolded. A browser runs no script on the printed copy, so the page is laid out beforehand.
const unfolded = [];
addEventListener("beforeprint", () => {
  unfolded.push(...document.querySelectorAll("details:not([open])"));
  for (const part of unfolded) part.open = true;
  document.querySelector("main").classList.add("printed");
  fitAll();
});
addEventListener("afterprint", () => {
  for (const part of unfolded.splice(0)) part.open = false;
  document.querySelector("main").classList.remove("printed");
  fitAll();
});

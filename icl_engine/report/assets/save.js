// A saved chart is the wide drawing, in the frame that holds its caption.
for (const button of document.querySelectorAll("[data-save]")) {
  button.addEventListener("click", () => {
    const figure = button.closest("figure");
    const frame = figure.querySelector("template").content.querySelector("svg").cloneNode(true);
    frame.append(...figure.querySelector("svg.wide").cloneNode(true).childNodes);
    const href = URL.createObjectURL(new Blob([new XMLSerializer().serializeToString(frame)], { type: "image/svg+xml" }));
    Object.assign(document.createElement("a"), { href, download: button.dataset.save }).click();
  });
}

for (const button of document.querySelectorAll("[data-save]")) {
  button.addEventListener("click", () => {
    const svg = new XMLSerializer().serializeToString(button.closest("figure").querySelector("svg"));
    const href = URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" }));
    Object.assign(document.createElement("a"), { href, download: button.dataset.save }).click();
  });
}

// Labels and file names only ever go into text nodes, title and alt, never into markup.
const data = JSON.parse(document.getElementById("data").textContent);
const { isMultiLabel, rowNames, thumbnails } = data;
const columnNames = data.columnNames ?? rowNames;

function formatPercent(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}

function appendCaption(figure, className, text, title = text) {
  const caption = figure.appendChild(document.createElement("div"));
  Object.assign(caption, { className, title });
  const parts = className === "name" ? [text] : text.split(/(?<=_)/);
  caption.append(...parts.flatMap((part) => [part, document.createElement("wbr")]).slice(0, -1));
}

function createCard([sampleIndex, name, row, column, score]) {
  const figure = document.createElement("figure");
  if (thumbnails[sampleIndex]) {
    const image = figure.appendChild(new Image());
    image.src = `data:image/jpeg;base64,${thumbnails[sampleIndex]}`;
    image.alt = name;
    image.tabIndex = 0;
  }
  const scoredClass = isMultiLabel ? rowNames[row] : columnNames[column];
  appendCaption(figure, "prediction", `${formatPercent(score)} ${scoredClass}`);
  appendCaption(figure, "label", isMultiLabel ? columnNames[column] : `labeled ${rowNames[row]}`);
  appendCaption(figure, "name", name.split("/").pop(), name);
  return figure;
}

function showCell(dialog, cell, count) {
  const [row, column] = cell.split(",");
  const records = data.cells[cell];
  dialog.querySelector("h2").textContent = isMultiLabel
    ? `${rowNames[row]}: ${columnNames[column]}`
    : `Labeled ${rowNames[row]}, predicted ${columnNames[column]}`;

  let summary = `${count} image(s).`;
  if (records.length < count) {
    summary = `The ${records.length} most confident of ${summary}`;
  }
  if (records.some(([sampleIndex]) => !thumbnails[sampleIndex])) {
    summary += " To keep this page small, some are listed by name only.";
  }
  dialog.querySelector("p").textContent = summary;
  dialog.querySelector(".gallery").replaceChildren(...records.map(createCard));
  dialog.showModal();
}

function initCellDialog() {
  const dialog = document.getElementById("cell");
  document.addEventListener("click", ({ target }) => {
    if (target === dialog) dialog.close();
    if (target.dataset.cell) showCell(dialog, target.dataset.cell, Number(target.dataset.count));
  });
}

function initClassFilter() {
  document.getElementById("filter")?.addEventListener("input", ({ target }) => {
    const query = target.value.toLowerCase();
    for (const row of document.querySelectorAll("#classes tbody tr")) {
      row.hidden = !row.cells[0].textContent.toLowerCase().includes(query);
    }
  });
}

function initThresholdSlider() {
  const { thresholds, coverages, precisions } = data.curve;
  const slider = document.getElementById("threshold");

  function updateReading() {
    const index = slider.value;
    const coverage = formatPercent(coverages[index]);
    const effect = isMultiLabel
      ? `predicts ${coverage} of the true labels`
      : `accepts ${coverage} of the images`;
    document.getElementById("reading").textContent =
      `At ${thresholds[index]}, it ${effect}, and ${formatPercent(precisions[index])} of its ` +
      "predictions are correct.";
  }

  slider.max = thresholds.length - 1;
  slider.value = thresholds.findLastIndex((value) => value <= Number(slider.dataset.initial));
  slider.addEventListener("input", updateReading);
  updateReading();
}

document.getElementById("mistakes").append(...data.topErrors.map(createCard));
initCellDialog();
initClassFilter();
initThresholdSlider();

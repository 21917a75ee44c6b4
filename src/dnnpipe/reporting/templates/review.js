// Labels and file names only ever go into text nodes and values, never into markup.
const data = JSON.parse(document.getElementById("data").textContent);
const { descriptions, images, isMultiLabel, items } = data;
const rows = data.rows.map(([path, labels, split, group]) => ({ path, labels, split, group }));
const classNames = [...data.classNames];
const CLASS_KEY_COUNT = 9;
const PLAIN_LABEL = /^(?!(na|nan|null)$)[\p{L}\p{N}][\p{L}\p{N}_ .-]*$/iu;

const getElement = (id) => document.getElementById(id);
const formatLabels = (labels) => labels.join("; ") || "no class";

// By row index: `{ labels }`, in which null drops the image.
const decisions = new Map();
const undoStack = [];
let visibleItems = items;
let position = 0;

// Each image has its own key, so a page that is written again, or a second tab, loses nothing.
function getStorageKey(rowIndex) {
  return `dnnpipe-review ${JSON.stringify(data.rows[rowIndex].slice(0, 3))}`;
}

function useStorage(action) {
  try {
    action(localStorage);
  } catch {
    getElement("storage-warning").hidden = false;
  }
}

function loadDecisions() {
  useStorage((storage) => {
    for (const row of rows.keys()) {
      const text = storage.getItem(getStorageKey(row));
      rememberDecision(row, text ? JSON.parse(text) : undefined);
    }
  });
}

function rememberDecision(rowIndex, decision) {
  if (!decision) {
    decisions.delete(rowIndex);
    return;
  }
  decisions.set(rowIndex, decision);
  classNames.push(...(decision.labels ?? []).filter((name) => !classNames.includes(name)));
}

function storeDecision(rowIndex, decision) {
  rememberDecision(rowIndex, decision);
  const key = getStorageKey(rowIndex);
  useStorage((storage) =>
    decision ? storage.setItem(key, JSON.stringify(decision)) : storage.removeItem(key),
  );
}

function decideItem(labels) {
  const item = visibleItems[position];
  undoStack.push([item, decisions.get(item.row)]);
  storeDecision(item.row, { labels });
  moveBy(1);
}

function undoDecision() {
  if (!undoStack.length) return;
  const [item, decision] = undoStack.pop();
  storeDecision(item.row, decision);
  if (!visibleItems.includes(item)) {
    getElement("kind").value = "";
    visibleItems = items;
  }
  position = visibleItems.indexOf(item);
  showItem();
}

function moveBy(offset) {
  position = Math.min(Math.max(position + offset, 0), visibleItems.length - 1);
  showItem();
}

function filterItems() {
  const kind = getElement("kind").value;
  visibleItems = items.filter(({ issues }) => !kind || issues.some((issue) => issue.kind === kind));
  position = Math.max(visibleItems.findIndex(({ row }) => !decisions.has(row)), 0);
  showItem();
}

function getSuggestion(item) {
  return item.issues.find((issue) => issue.suggestion !== null)?.suggestion;
}

function showPicture(figure, rowIndex, caption) {
  figure.querySelector("img").src = `data:image/jpeg;base64,${images[rowIndex]}`;
  figure.querySelector(".name").textContent = caption;
}

function describeRow({ labels, split }, name) {
  return [name, labels && formatLabels(labels), split].filter(Boolean).join(" · ");
}

function describeDecision(row, decision) {
  if (!decision) return "";
  if (!decision.labels) return "Dropped";
  const isKept = JSON.stringify(decision.labels) === JSON.stringify(row.labels);
  return isKept ? "Kept" : `Labeled as ${formatLabels(decision.labels)}`;
}

function createClassButton(name, index) {
  const button = document.createElement("button");
  button.appendChild(document.createElement("kbd")).textContent = index + 1;
  button.append(` ${name}`);
  button.addEventListener("click", () => decideItem([name]));
  return button;
}

function showClasses() {
  const list = getElement("class-names");
  if (list.children.length === classNames.length) return;
  list.replaceChildren(...classNames.map((name) => new Option(name, name)));
  const keyedNames = isMultiLabel ? [] : classNames.slice(0, CLASS_KEY_COUNT);
  getElement("class-buttons").replaceChildren(...keyedNames.map(createClassButton));
}

function showItem() {
  const item = visibleItems[position];
  const row = rows[item.row];
  showPicture(getElement("picture"), item.row, describeRow(row, item.name));
  const otherRow = item.issues.find((issue) => issue.otherRow !== null)?.otherRow;
  getElement("other-picture").hidden = otherRow === undefined;
  if (otherRow !== undefined) {
    const name = rows[otherRow].path.split(/[/\\]/).pop();
    const status = describeDecision(rows[otherRow], decisions.get(otherRow));
    const caption = `The other image: ${describeRow(rows[otherRow], name)}${status && ` · ${status}`}`;
    showPicture(getElement("other-picture"), otherRow, caption);
  }

  getElement("position").textContent = `Image ${position + 1} of ${visibleItems.length}`;
  getElement("label").textContent = row.labels ? formatLabels(row.labels) : "No label yet";
  getElement("issues").replaceChildren(
    ...item.issues.map(({ kind, score }) =>
      Object.assign(document.createElement("li"), {
        textContent: `${descriptions[kind]} (${score.toFixed(2)})`,
      }),
    ),
  );
  getElement("decision").textContent = describeDecision(row, decisions.get(item.row));
  const suggestion = getSuggestion(item);
  getElement("accept").hidden = suggestion === undefined;
  getElement("accept").querySelector("span").textContent = `Accept ${formatLabels(suggestion ?? [])}`;
  getElement("keep").hidden = !row.labels;
  getElement("new-label").value = suggestion?.join("; ") ?? "";
  showProgress();
  showClasses();
}

function showProgress() {
  const count = items.filter(({ row }) => decisions.has(row)).length;
  const otherCount = decisions.size - count;
  const note = otherCount ? `, and ${otherCount} more on an earlier page` : "";
  getElement("progress").textContent = `${count} of ${items.length} reviewed${note}`;
}

// `train` refuses `Cat` beside `cat`, so a name that differs only in that way is the known class.
function resolveClassName(text) {
  const normalizeName = (name) => name.normalize("NFKC").toLowerCase().replace(/\s+/g, " ");
  const name = text.trim();
  if (classNames.includes(name) || name.length === 1) return name;
  return classNames.find((known) => normalizeName(known) === normalizeName(name)) ?? name;
}

function submitLabel(event) {
  event.preventDefault();
  const input = getElement("new-label");
  const texts = isMultiLabel ? input.value.split(";") : [input.value];
  const labels = texts.map(resolveClassName).filter(Boolean);
  if (labels.length || isMultiLabel) {
    document.activeElement.blur();
    decideItem(labels);
  }
}

// As a JSON list, any name reaches `train` exactly, and none is a formula to a spreadsheet.
function formatLabelCell(labels) {
  if (labels.length === 1 && PLAIN_LABEL.test(labels[0])) return labels[0];
  return JSON.stringify(labels).replaceAll(";", "\\u003b");
}

function createTable() {
  const columns = ["path", "class", ...["split", "group"].filter((key) => rows.some((row) => row[key]))];
  const formatLine = (cells) => cells.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",");
  const keptRows = rows
    .map((row, index) => ({ ...row, ...decisions.get(index) }))
    .filter(({ labels }) => labels);
  // `train` refuses a class that is only held out, as a new one may be.
  const trainRows = keptRows.filter(({ split }) => split === "train");
  const trainClasses = new Set(trainRows.flatMap(({ labels }) => labels));
  const lines = keptRows.map((row) => {
    const needsTraining = trainRows.length && row.labels.some((name) => !trainClasses.has(name));
    const cells = { ...row, class: formatLabelCell(row.labels), ...(needsTraining && { split: "train" }) };
    return formatLine(columns.map((key) => cells[key]));
  });
  return [columns.join(","), ...lines, ""].join("\n");
}

function downloadTable() {
  const href = URL.createObjectURL(new Blob([createTable()], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: data.tableName }).click();
}

const BUTTON_BY_KEY = {
  a: "accept",
  k: "keep",
  d: "drop",
  u: "undo",
  arrowleft: "previous",
  arrowright: "next",
};

function handleKey(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input")) {
    if (key === "escape") event.target.blur();
    return;
  }
  const button = /^[1-9]$/.test(key)
    ? getElement("class-buttons").children[key - 1]
    : getElement(BUTTON_BY_KEY[key]);
  if (key === "r") {
    event.preventDefault();
    getElement("new-label").focus();
    getElement("new-label").select();
  } else if (button) {
    event.preventDefault();
    // A key that is held down may page through the images, but decides about only one.
    if (!button.hidden && (!event.repeat || key.startsWith("arrow"))) button.click();
  }
}

function initReview() {
  const actions = {
    accept: () => decideItem(getSuggestion(visibleItems[position])),
    keep: () => decideItem(rows[visibleItems[position].row].labels),
    drop: () => decideItem(null),
    undo: undoDecision,
    previous: () => moveBy(-1),
    next: () => moveBy(1),
  };
  for (const [id, action] of Object.entries(actions)) {
    getElement(id).addEventListener("click", action);
  }
  const kinds = new Set(items.flatMap(({ issues }) => issues.map((issue) => issue.kind)));
  getElement("kind").append(new Option("all", ""), ...[...kinds].map((kind) => new Option(kind)));
  getElement("kind").addEventListener("change", filterItems);
  getElement("relabel").addEventListener("submit", submitLabel);
  document.addEventListener("keydown", handleKey);
  window.addEventListener("storage", () => {
    loadDecisions();
    showItem();
  });
  getElement("item").hidden = false;
  filterItems();
}

getElement("download").addEventListener("click", downloadTable);
loadDecisions();
showProgress();
if (items.length) initReview();

// Names and labels are only ever assigned to `textContent`, so they stay text.

const TOP_K = 5;
const MAX_CARD_COUNT = 200;
const CAMERA_JPEG_QUALITY = 0.92;
const CAMERA_INTERVAL_MS = 100;
const UNAUTHORIZED = 401;

const getElement = (id) => document.getElementById(id);
const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);

// The key is kept only here, never in storage or in a URL.
let apiKey = "";
let models = [];
let cameraStream = null;
// Files are sent one at a time, so that dropping many cannot fill the server's queue.
let lastUpload = Promise.resolve();

async function fetchJson(path, options = {}) {
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  const content = await response.json();
  if (!response.ok) {
    throw new Error(content.error, { cause: response.status });
  }
  return content;
}

function showError(message) {
  getElement("error").textContent = message;
}

const getSelectedModel = () => models[getElement("model").selectedIndex];

async function loadModels() {
  try {
    models = await fetchJson("models");
  } catch (error) {
    const needsKey = error.cause === UNAUTHORIZED;
    getElement("key-form").hidden = !needsKey;
    showError(needsKey ? apiKey && "That is not the server's API key." : error.message);
    getElement("key").focus();
    return;
  }
  showError("");
  getElement("model").replaceChildren(...models.map((model) => new Option(model.name)));
  getElement("model-field").hidden = models.length === 1;
  getElement("key-form").hidden = true;
  getElement("drop-area").hidden = false;
  if (apiKey) {
    getElement("choose").focus();
  }
  showModel();
}

function showModel() {
  const model = getSelectedModel();
  getElement("model-summary").textContent =
    `${model.name}: ${model.labels.length} classes, ${model.architecture}`;
  getElement("heatmap-field").hidden = !model.has_heatmaps;
}

function showImage(card, blob) {
  const image = card.querySelector(".original");
  URL.revokeObjectURL(image.src);
  image.onerror = () => (image.hidden = true); // The server reads formats that a browser cannot.
  image.src = URL.createObjectURL(blob);
}

function showRow(card, row, caption) {
  const title = row.ood || !row.labels ? row.label : row.labels.join(", ") || "none";
  card.classList.toggle("rejected", Boolean(row.ood));
  card.querySelector("h2").textContent = title;
  card.querySelector(".note").textContent = row.ood
    ? `Unlike the training images (score ${row.ood_score.toFixed(2)}), so these are guesses.`
    : "";
  card.querySelector("ol").replaceChildren(...row.top.map(createScoreItem));
  card.querySelector(".runtime").textContent = caption;
  const heatmap = card.querySelector(".heatmap");
  heatmap.hidden = !row.heatmap;
  if (row.heatmap) {
    heatmap.src = row.heatmap;
  }
}

function createScoreItem({ label, score }) {
  const item = cloneTemplate("class-score");
  item.querySelector(".label").textContent = label;
  item.querySelector(".score").textContent = `${(100 * score).toFixed(1)}%`;
  item.querySelector("meter").value = score;
  return item;
}

async function classifyInto(card, blob, model, explain) {
  const query = new URLSearchParams({ model: model.name, top_k: TOP_K, explain });
  const startTime = performance.now();
  const row = await fetchJson(`classify?${query}`, { method: "POST", body: blob });
  const milliseconds = Math.round(performance.now() - startTime);
  showRow(card, row, `${model.name} on ${row.backend}/${row.target}, ${row.precision}, ${milliseconds} ms`);
}

function addFiles(fileList) {
  const model = getSelectedModel();
  if (!model || !fileList.length) {
    return;
  }
  const files = [...fileList].slice(0, MAX_CARD_COUNT);
  showError(files.length < fileList.length ? `Only the first ${MAX_CARD_COUNT} files are shown.` : "");
  const results = getElement("results");
  results.prepend(...files.map((file) => createFileCard(file, model)));
  for (const card of [...results.children].slice(MAX_CARD_COUNT)) {
    URL.revokeObjectURL(card.querySelector(".original").src);
    card.remove();
  }
}

function createFileCard(file, model) {
  const card = cloneTemplate("card");
  card.querySelector(".source").textContent = file.name;
  showImage(card, file);
  lastUpload = lastUpload
    .then(() => classifyInto(card, file, model, model.has_heatmaps))
    .catch((error) => {
      card.classList.add("rejected");
      card.querySelector("h2").textContent = "Error";
      card.querySelector(".note").textContent = error.message;
    });
  return card;
}

async function runCamera() {
  if (!navigator.mediaDevices) {
    throw new Error("A browser allows the webcam only on localhost or over HTTPS.");
  }
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  stopCamera(); // A second click may have started another stream meanwhile.
  cameraStream = stream;
  getElement("toggle-camera").textContent = "Stop webcam";
  const video = getElement("camera");
  video.srcObject = stream;
  await video.play();
  const card = cloneTemplate("card");
  getElement("live").replaceChildren(card);
  while (cameraStream === stream) {
    const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
    canvas.getContext("2d").drawImage(video, 0, 0);
    const frame = await canvas.convertToBlob({ type: "image/jpeg", quality: CAMERA_JPEG_QUALITY });
    const model = getSelectedModel();
    await classifyInto(card, frame, model, model.has_heatmaps && getElement("show-heatmaps").checked);
    showImage(card, frame);
    await new Promise((resolve) => setTimeout(resolve, CAMERA_INTERVAL_MS));
  }
}

function stopCamera() {
  cameraStream?.getTracks().forEach((track) => track.stop());
  cameraStream = null;
  getElement("toggle-camera").textContent = "Start webcam";
  getElement("live").replaceChildren();
}

getElement("toggle-camera").addEventListener("click", () => {
  showError("");
  if (cameraStream) {
    stopCamera();
    return;
  }
  runCamera().catch((error) => {
    stopCamera();
    showError(`The webcam stopped: ${error.message}`);
  });
});
getElement("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = getElement("key").value.trim();
  loadModels();
});
getElement("model").addEventListener("change", showModel);
getElement("choose").addEventListener("click", () => getElement("files").click());
getElement("files").addEventListener("change", (event) => {
  addFiles(event.target.files);
  event.target.value = "";
});
document.addEventListener("paste", (event) => addFiles(event.clipboardData.files));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  addFiles(event.dataTransfer.files);
});

loadModels();

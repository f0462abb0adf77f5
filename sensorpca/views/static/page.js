// Displays the page that the URL fragment names: fetched from the daemon, or embedded in a report.
"use strict";

const root = document.getElementById("page");
const errorBanner = document.getElementById("lost");
const embeddedPages = document.getElementById("pages");
// On a touch screen, a drag scrolls the page instead of zooming.
const IS_TOUCH_SCREEN = matchMedia("(pointer: coarse)").matches;
const MIN_REGULAR_WIDTH = 480; // in pixels; narrower plots get the compact layout
const PLOTLY_CONFIG = {
  displaylogo: false,
  showSendToCloud: false,
  displayModeBar: IS_TOUCH_SCREEN ? false : "hover",
  doubleClick: "autosize",
  modeBarButtonsToRemove: ["select2d", "lasso2d", "resetScale2d"],
};
const plots = new Map(); // figure name -> { element, figureJson, renderKey }
let currentPage = {};
let latestRequestId = 0;
let refreshTimer;
let renderedAt;
let isPointerDown = false;

// The view state (scroll position, zoom, search, filter, layer and sort order) is stored in the
// browser's history entry, so that a reload and Back restore it.
history.scrollRestoration = "manual";
const getViewState = () => history.state ?? {};
function updateViewState(changes) {
  if (location.hash !== currentPage.fragment) return;
  history.replaceState({ ...getViewState(), ...changes }, "");
}

async function decompressPages() {
  const binaryText = atob(embeddedPages.textContent);
  const bytes = Uint8Array.from(binaryText, (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return (await new Response(stream).text()).split("\n");
}
const embeddedLines = embeddedPages && decompressPages();

async function loadPage(fragment) {
  if (embeddedPages) {
    const lines = await embeddedLines;
    const line = lines.find((candidate) => candidate.startsWith(`${fragment} `)) ?? lines[0];
    return JSON.parse(line.slice(line.indexOf(" ")));
  }
  const response = await fetch(`page?${fragment.slice(1)}`, { signal: AbortSignal.timeout(30000) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

function applyCompactLayout(data, layout) {
  layout.font.size = 9;
  layout.margin = { ...layout.margin, l: 8, r: 8 };
  for (const axis of [layout.xaxis, layout.yaxis]) {
    Object.assign(axis.title, { standoff: 2, font: { size: 10 } });
  }
  for (const trace of data) {
    const colourBar = trace.colorbar ?? trace.marker?.colorbar;
    if (!colourBar) continue;
    Object.assign(colourBar, { orientation: "h", x: 0.5, y: 1, len: 0.8, thickness: 6 });
  }
}

async function drawPlot(name, plot) {
  const width = plot.element.clientWidth;
  const renderKey = `${width} ${getViewState().layer} ${plot.figureJson}`;
  if (plot.renderKey === renderKey) return;
  const isNew = !plot.renderKey;
  plot.renderKey = renderKey;
  const { data: traces, layout, layers } = JSON.parse(plot.figureJson);
  const layer = layers[getViewState().layer];
  const data = layer ? [{ ...traces[0], ...layer }] : traces;
  if (width < MIN_REGULAR_WIDTH) applyCompactLayout(data, layout);
  if (IS_TOUCH_SCREEN) layout.dragmode = false;
  for (const [axis, range] of Object.entries(getViewState().zooms?.[name] ?? {})) {
    Object.assign(layout[axis], { range: [...range], autorange: false });
  }
  await Plotly.react(plot.element, data, { ...layout, width }, PLOTLY_CONFIG);
  if (!isNew) return;
  plot.element.on?.("plotly_click", ({ points: [{ customdata }] }) => {
    if (customdata) location.hash = customdata;
  });
  plot.element.on?.("plotly_relayout", () => {
    const axes = ["xaxis", "yaxis"].map((axis) => [axis, plot.element.layout[axis]]);
    const zoomedAxes = axes.filter(([, axis]) => axis.autorange === false);
    const zoom = Object.fromEntries(zoomedAxes.map(([key, axis]) => [key, axis.range]));
    updateViewState({ zooms: { ...getViewState().zooms, [name]: zoom } });
  });
}

const drawAllPlots = () => Promise.all([...plots].map(([name, plot]) => drawPlot(name, plot)));

function filterItems() {
  const { search = "", tag } = getViewState();
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const items = [...root.querySelectorAll("[data-find]")];
  for (const item of items) {
    const text = `${item.textContent} ${item.dataset.find}`.toLowerCase();
    const isTagged = !tag || item.dataset.tags.split(" ").includes(tag);
    item.hidden = !(isTagged && words.every((word) => text.includes(word)));
  }
  const matchCount = items.filter((item) => !item.hidden).length;
  const output = root.querySelector("output");
  if (!output) return;
  output.textContent = matchCount < items.length ? `${matchCount} of ${items.length}` : "";
}

// Sorts by a cell's numeric data-value if it has one, otherwise by its text. Empty cells come last.
function sortTable() {
  const table = root.querySelector(".sortable");
  const { order } = getViewState();
  if (!table || !order) return;
  for (const heading of table.tHead.rows[0].cells) {
    const direction = order.sign > 0 ? "ascending" : "descending";
    heading.ariaSort = heading.cellIndex === order.column ? direction : null;
  }
  const { compare } = new Intl.Collator("en", { numeric: true });
  const rows = [...table.tBodies[0].rows].map((row) => {
    const { dataset, textContent } = row.cells[order.column];
    const key = dataset.value ?? textContent.trim();
    return { row, key, isNumber: "value" in dataset, rank: row.cells[0].dataset.value };
  });
  const compareAscending = (a, b) => (a.isNumber ? a.key - b.key : compare(a.key, b.key));
  rows.sort((a, b) => !a.key - !b.key || order.sign * compareAscending(a, b) || a.rank - b.rank);
  table.tBodies[0].append(...rows.map(({ row }) => row));
}

function applyViewState() {
  for (const button of root.querySelectorAll("[data-choice]")) {
    const isSelected = (getViewState()[button.dataset.choice] ?? "") === button.value;
    button.ariaCurrent = isSelected ? "true" : null;
  }
  filterItems();
  sortTable();
}

function replaceHtml(html, hasNavigated) {
  const getControls = () => [...root.querySelectorAll("a, button, input")];
  const focusIndex = hasNavigated ? -1 : getControls().indexOf(document.activeElement);
  const { selectionStart, selectionEnd } = document.activeElement;
  const scrollTop = hasNavigated ? (getViewState().scrollTop ?? 0) : scrollY;
  root.innerHTML = html;
  // Reuse each plot's element, which preserves the traces hidden through the legend.
  for (const placeholder of root.querySelectorAll(".plot")) {
    const name = placeholder.dataset.figure;
    if (!plots.has(name)) plots.set(name, { element: placeholder });
    plots.get(name).element.style.height = placeholder.style.height;
    placeholder.replaceWith(plots.get(name).element);
  }
  const input = root.querySelector("input[type=search]");
  if (input) input.value = getViewState().search ?? "";
  applyViewState();
  getControls()[focusIndex]?.focus({ preventScroll: true });
  getControls()[focusIndex]?.setSelectionRange?.(selectionStart, selectionEnd);
  scrollTo(scrollX, scrollTop);
}

async function showPage(fragment, { html, figures, title }) {
  const hasNavigated = fragment !== currentPage.fragment;
  for (const [name, plot] of plots) {
    if (hasNavigated || !Object.hasOwn(figures, name)) {
      Plotly.purge(plot.element);
      plots.delete(name);
    }
  }
  if (hasNavigated || html !== currentPage.html) replaceHtml(html, hasNavigated);
  currentPage = { fragment, html };
  document.title = title ?? "sensorpca";
  for (const [name, plot] of plots) plot.figureJson = JSON.stringify(figures[name]);
  await drawAllPlots();
  root.dataset.shown = fragment;
}

async function refreshPage() {
  clearTimeout(refreshTimer);
  const requestId = ++latestRequestId;
  const fragment = location.hash;
  const startTime = Date.now();
  const page = await loadPage(fragment).catch(() => null);
  if (requestId !== latestRequestId) return;
  errorBanner.hidden = page !== null;
  renderedAt = page?.rendered_at ?? renderedAt;
  const staleNotice = renderedAt ? ` This page is as it was on ${renderedAt}.` : "";
  errorBanner.textContent = embeddedPages
    ? "This browser cannot unpack the report, or the file is damaged."
    : `Lost the daemon; still trying.${staleNotice}`;
  // A delay of 20 times the response time (2 to 30 s) bounds the load on the server.
  const delayMs = page ? Math.min(Math.max(20 * (Date.now() - startTime), 2000), 30000) : 2000;
  if (!embeddedPages) refreshTimer = setTimeout(() => document.hidden || refreshPage(), delayMs);
  // Re-rendering would interrupt a drag or a click.
  const isInteracting = fragment === currentPage.fragment && isPointerDown;
  if (page && !isInteracting) await showPage(fragment, page);
}

addEventListener("pointerdown", () => (isPointerDown = true), true);
for (const name of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
  addEventListener(name, () => (isPointerDown = false));
}
for (const name of ["scrollend", "click", "pagehide"]) {
  addEventListener(name, () => updateViewState({ scrollTop: scrollY }), true);
}
root.addEventListener("input", ({ target }) => {
  updateViewState({ search: target.value });
  filterItems();
});
root.addEventListener("click", ({ target }) => {
  if (target.matches("[data-choice]")) {
    updateViewState({ [target.dataset.choice]: target.value });
  } else if (target.matches("th button")) {
    const column = target.parentElement.cellIndex;
    const { order } = getViewState();
    updateViewState({ order: { column, sign: order?.column === column ? -order.sign : 1 } });
  } else return;
  applyViewState();
  drawAllPlots();
});
for (const name of ["beforeprint", "afterprint"]) {
  addEventListener(name, () => {
    document.body.classList.toggle("printing", name === "beforeprint");
    drawAllPlots();
  });
}
new ResizeObserver(drawAllPlots).observe(root);
addEventListener("hashchange", refreshPage);
document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
refreshPage();

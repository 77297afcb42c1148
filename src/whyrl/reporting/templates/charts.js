// Shared helpers, and the charts that reporting/charts.py builds. Colors are names of CSS variables.
const PALETTE = ["blue", "orange", "green", "purple"];
const MARKER_SYMBOLS = ["circle", "square", "diamond", "triangle-up"];
const LINE_DASHES = ["solid", "dash", "dot"];
const ROUNDING_ERROR = 1e-12;

function getColor(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

// Plotly interprets a subset of HTML in labels.
function escapeLabel(label) {
  return String(label).replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function formatNumber(value) {
  const digitCount = Math.abs(value) >= 100 ? 4 : 3;
  return String(Number(value.toPrecision(digitCount)));
}

function createImageUrl(base64Webp) {
  return `data:image/webp;base64,${base64Webp}`;
}

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Decodes the output of charts.pack_series: base64 of the three high bytes of each little-endian float32.
function unpackSeries(packed) {
  const highBytes = atob(packed);
  const bytes = new Uint8Array(highBytes.length / 3 * 4);
  for (let index = 0; index < highBytes.length; index++) {
    bytes[index + 1 + Math.floor(index / 3)] = highBytes.charCodeAt(index);
  }
  return Array.from(new Float32Array(bytes.buffer), (value) => (Math.abs(value) < ROUNDING_ERROR ? 0 : value));
}

function createAxis(title, settings = {}) {
  return {
    title: { text: escapeLabel(title) },
    gridcolor: getColor("border"),
    zerolinecolor: getColor("border"),
    automargin: true,
    exponentformat: "none", // Plotly's default writes 0.0002 as 200µ
    ...settings,
  };
}

function createDashedVerticalLine(x, colorName) {
  const line = { color: getColor(colorName), width: 1.5, dash: "dash" };
  return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line };
}

function drawPlot(element, traces, layout) {
  const defaultLayout = {
    paper_bgcolor: getColor("card-background"),
    plot_bgcolor: getColor("card-background"),
    font: { color: getColor("text"), family: "system-ui, sans-serif" },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    dragmode: false,
  };
  // On a resize, Plotly drops the layout's height and takes the element's.
  element.style.height = `${layout.height}px`;
  Plotly.react(element, traces, { ...defaultLayout, ...layout }, { responsive: true, displayModeBar: false });
}

function drawBarChart(element, { rows, x: title, reference }) {
  const trace = {
    mode: "markers",
    x: rows.map((row) => row.value),
    y: rows.map((row) => escapeLabel(row.name)),
    marker: { size: 10, color: rows.map((row) => getColor(row.muted ? "muted" : "blue")) },
    error_x: {
      array: rows.map((row) => row.high - row.value),
      arrayminus: rows.map((row) => row.value - row.low),
      color: getColor("muted"),
      thickness: 1.5,
      width: 0,
    },
    hovertemplate: "%{y}: %{x:.4~g}<extra></extra>",
  };
  drawPlot(element, [trace], {
    height: 80 + 26 * rows.length,
    xaxis: createAxis(title),
    yaxis: createAxis("", { autorange: "reversed", type: "category" }),
    shapes: reference === null ? [] : [createDashedVerticalLine(reference, "orange")],
  });
}

// Draws lines, or for the kind "dots" a scatter plot with the diagonal x = y.
function drawSeriesChart(element, chart) {
  const isScatter = chart.kind === "dots";
  const traces = Object.entries(chart.series).map(([name, [x, y]], index) => ({
    name: escapeLabel(name),
    x,
    y,
    mode: isScatter ? "markers" : "lines+markers",
    marker: { symbol: MARKER_SYMBOLS[index % MARKER_SYMBOLS.length], opacity: 0.8 },
    line: {
      color: getColor(PALETTE[index % PALETTE.length]),
      dash: LINE_DASHES[Math.floor(index / PALETTE.length) % LINE_DASHES.length],
    },
  }));
  const shapes = [];
  if (isScatter) {
    const xValues = traces.flatMap((trace) => trace.x).sort((a, b) => a - b);
    const low = xValues[0];
    const high = xValues.at(-1);
    shapes.push({ type: "line", x0: low, y0: low, x1: high, y1: high, line: { color: getColor("muted"), width: 1 } });
  }
  const axes = { xaxis: createAxis(chart.x), yaxis: createAxis(chart.y) };
  drawPlot(element, traces, { height: 360, showlegend: true, ...axes, shapes });
}

// The player's charts over the steps of an episode: failure probability, and reward, risk and importance.
const BAND_COLORS = { "better action": "green", onset: "purple", "most sensitive": "blue" };
const SERIES_COLORS = { risk: "purple", importance: "blue" };
const CLIP_COLORS = ["muted", "green"];
// Fixed, so that the charts line up and a pixel maps to a step without a query to Plotly.
const CHART_MARGIN = { l: 58, r: 10, t: 8, b: 40 };

// Returns a chart with a cursor. Its legend is outside the plot, so it never covers a trace.
function createStepChart(className) {
  const legend = createElement("p", { className: "chart-legend" });
  const plot = createElement("div", { className: "chart-plot" });
  const cursor = createElement("div", { className: "step-cursor" });
  const area = createElement("div", { className: `chart ${className}` }, plot, cursor);
  const totalMargin = CHART_MARGIN.l + CHART_MARGIN.r;
  let lastStep = 1;
  return {
    element: createElement("div", {}, legend, area),
    area,
    getStepAt({ clientX }) {
      const { left, width } = area.getBoundingClientRect();
      const fraction = (clientX - left - CHART_MARGIN.l) / (width - totalMargin);
      return Math.max(0, Math.min(lastStep, Math.floor(fraction * (lastStep + 1))));
    },
    showStep(step) {
      const fraction = (step + 0.5) / (lastStep + 1);
      cursor.style.left = `calc(${CHART_MARGIN.l}px + (100% - ${totalMargin}px) * ${fraction})`;
    },
    drawChart({ traces, layout, legendItems }, stepCount) {
      lastStep = stepCount;
      legend.replaceChildren(...legendItems);
      const xaxis = createAxis("step", { range: [-0.5, lastStep + 0.5], showgrid: false, automargin: false });
      drawPlot(plot, traces, { ...layout, xaxis, margin: CHART_MARGIN, showlegend: false, hovermode: false });
    },
  };
}

function createLegendItem(name, colorName, opacity = "") {
  const swatch = createElement("span", { className: "swatch" });
  Object.assign(swatch.style, { background: `var(--${colorName})`, opacity });
  return createElement("span", {}, swatch, name);
}

function addBands(chart, bands) {
  for (const [name, [start, stop]] of bands) {
    const colorName = BAND_COLORS[name] ?? "orange";
    chart.legendItems.push(createLegendItem(name, colorName));
    chart.layout.shapes.push({
      type: "rect",
      x0: start - 0.5,
      x1: stop - 0.5,
      yref: "paper",
      y0: 0,
      y1: 1,
      layer: "below",
      opacity: 0.35,
      fillcolor: getColor(colorName),
      line: { width: 1.5, color: getColor(colorName) },
    });
  }
}

function addPointOfNoReturn(chart, step) {
  chart.layout.shapes.push(createDashedVerticalLine(step, "text"));
  chart.legendItems.push(createElement("span", {}, "┆ point of no return, at the earliest"));
}

function addHazardMarkers(chart, steps, risk, yaxis) {
  const marker = { symbol: "diamond", size: 7, color: getColor("text") };
  chart.traces.push({ x: steps, y: steps.map((step) => risk[step]), yaxis, mode: "markers", marker });
  chart.legendItems.push(createElement("span", {}, "◆ hazard"));
}

function hasProbability(track) {
  return Boolean(track.probability?.length);
}

function buildProbabilityChart(track) {
  const [x, values, lows, highs] = [0, 1, 2, 3].map((column) => track.probability.map((point) => point[column]));
  const orange = getColor("orange");
  const traces = [
    { x, y: lows, mode: "lines", line: { width: 0 } },
    { x, y: highs, mode: "lines", line: { width: 0 }, fill: "tonexty", fillcolor: `${orange}2e` },
    { x, y: values, mode: "lines+markers", line: { color: orange, width: 2 }, marker: { size: 5 } },
  ];
  const yaxis = createAxis("", { range: [-0.03, 1.05], tickvals: [0, 0.5, 1], tickformat: ".0%", automargin: false });
  const title = createElement("span", {}, createElement("b", {}, "Failure probability"), ", with its 95% interval");
  const chart = { traces, legendItems: [title], layout: { height: 160, yaxis, shapes: [] } };
  addBands(chart, Object.entries(track.bands ?? {}).filter(([name]) => name !== "most sensitive"));
  if (track.noReturn != null) addPointOfNoReturn(chart, track.noReturn);
  return chart;
}

function createStepTrace(values, yaxis, colorName) {
  return { y: values, yaxis, mode: "lines", line: { color: getColor(colorName), width: 1.5, shape: "hvh" } };
}

// Returns a chart with a row for the rewards of `panes`, and above it one for each series that `track` has.
function buildTimelineChart(track, panes) {
  const seriesNames = Object.keys(SERIES_COLORS).filter((name) => track[name]);
  const rowCount = 1 + seriesNames.length;
  const createRowAxis = (name, rowIndex) => createAxis(name, {
    domain: [rowIndex / rowCount, (rowIndex + 0.86) / rowCount],
    rangemode: "tozero",
    nticks: 4,
    automargin: false,
  });
  const clipTitles = panes.length > 1 ? track.takes.map((clip) => clip.title.split(":")[0]) : [];
  const chart = {
    traces: panes.map((pane, index) => createStepTrace(pane.rewards, "y", CLIP_COLORS[index])),
    legendItems: clipTitles.map((title, index) => createLegendItem(title, CLIP_COLORS[index], "1")),
    layout: { height: 60 + 85 * rowCount, shapes: [], yaxis: createRowAxis("reward", 0) },
  };
  seriesNames.forEach((name, seriesIndex) => {
    const rowIndex = seriesIndex + 1;
    const axisNumber = rowIndex + 1; // Plotly names its axes y, y2, y3
    const axis = createRowAxis(name, rowIndex);
    const values = unpackSeries(track[name]);
    chart.layout[`yaxis${axisNumber}`] = axis;
    chart.traces.push({ ...createStepTrace(values, `y${axisNumber}`, SERIES_COLORS[name]), fill: "tozeroy" });
    if (name === "risk") {
      axis.range = [0, 1.1 * values.reduce((a, b) => Math.max(a, b), 0.1)];
      axis.tickformat = ".0%";
      if (track.hazards?.length) addHazardMarkers(chart, track.hazards, values, `y${axisNumber}`);
    }
  });
  addBands(chart, Object.entries(track.bands ?? {}));
  if (track.noReturn != null && !hasProbability(track)) addPointOfNoReturn(chart, track.noReturn);
  return chart;
}

// The exhibits that reporting/bones.py builds.

function drawGallery(element, { cards }) {
  const figures = cards.map(({ title, where: traits, place: location, frame }) => {
    const caption = createElement(
      "figcaption",
      {},
      createElement("b", {}, title),
      createElement("span", {}, traits),
      createElement("span", { className: "small" }, location),
    );
    const image = frame ? createElement("img", { src: createImageUrl(frame), alt: location }) : "";
    return createElement("figure", {}, image, caption);
  });
  element.classList.add("gallery");
  element.replaceChildren(...figures);
}

function drawTree(element, { nodes }) {
  const getNodeColor = ({ action }) => getColor(action < 0 ? "border" : PALETTE[action % PALETTE.length]);
  const trace = {
    type: "icicle",
    tiling: { orientation: "v" },
    branchvalues: "remainder",
    sort: true,
    ids: nodes.map((node) => node.id),
    parents: nodes.map((node) => node.parent),
    values: nodes.map((node) => node.share),
    labels: nodes.map((node) => escapeLabel(node.label)),
    customdata: nodes.map((node) => escapeLabel(node.detail)),
    marker: { colors: nodes.map(getNodeColor), line: { color: getColor("card-background"), width: 1 } },
    hovertemplate: "%{label}<br>%{customdata}<br>%{percentRoot:.1%} of decisions<extra></extra>",
  };
  drawPlot(element, [trace], { height: 260, uniformtext: { minsize: 10, mode: "hide" } });
}

// Adds a scatter plot with a feature selector for each axis. Returns the function that redraws it.
function mountRiskMap(element, chart) {
  const plot = createElement("div");
  const risk = unpackSeries(chart.risk);
  // The highest risk is drawn last, so that it stays visible.
  const order = [...risk.keys()].sort((a, b) => risk[a] - risk[b]);
  const sortByRisk = (values) => order.map((index) => values[index]);
  const selectors = ["Across", "Up"].map((label, axisIndex) => {
    const options = chart.names.map((name) => new Option(name));
    const selector = createElement("select", { onchange: drawMap }, ...options);
    selector.selectedIndex = Math.min(axisIndex, chart.names.length - 1);
    element.append(createElement("label", {}, `${label} `, selector));
    return selector;
  });
  element.append(plot);

  function drawMap() {
    const [xFeature, yFeature] = selectors.map((selector) => selector.selectedIndex);
    const stepTrace = {
      x: sortByRisk(unpackSeries(chart.steps[xFeature])),
      y: sortByRisk(unpackSeries(chart.steps[yFeature])),
      mode: "markers",
      marker: {
        size: 5,
        opacity: 0.7,
        color: sortByRisk(risk),
        cmin: 0,
        cmax: 0.5,
        colorscale: [[0, getColor("blue")], [1, getColor("orange")]],
        colorbar: { title: { text: "risk" }, thickness: 10 },
      },
      hovertemplate: "risk %{marker.color:.2f}<extra></extra>",
    };
    const boneTrace = {
      x: unpackSeries(chart.bones[xFeature]),
      y: unpackSeries(chart.bones[yFeature]),
      mode: "markers",
      text: chart.actions.map(escapeLabel),
      marker: { symbol: "x-thin", size: 7, line: { color: getColor("text"), width: 1.5 } },
      hovertemplate: "%{text}<extra></extra>",
    };
    const axes = { xaxis: createAxis(chart.names[xFeature]), yaxis: createAxis(chart.names[yFeature]) };
    drawPlot(plot, [stepTrace, boneTrace], { height: 440, showlegend: false, ...axes });
  }

  drawMap();
  return drawMap;
}

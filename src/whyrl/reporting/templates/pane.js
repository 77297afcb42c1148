// A pane shows one video clip of the player at a step: its frame or feature traces, its action and features.
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

function createSparkline(values, stepCount) {
  const min = values.reduce((a, b) => Math.min(a, b));
  const range = values.reduce((a, b) => Math.max(a, b)) - min;
  const getY = (value) => (range ? 0.95 - 0.9 * (value - min) / range : 0.5);
  const line = document.createElementNS(SVG_NAMESPACE, "polyline");
  line.setAttribute("points", values.map((value, step) => `${step},${getY(value)}`).join(" "));
  line.setAttribute("vector-effect", "non-scaling-stroke");
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  svg.setAttribute("viewBox", `0 0 ${stepCount} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.append(line);
  return svg;
}

// Returns a function from a step to the text of the action that `clip` takes there.
function createActionFormatter(clip) {
  if (clip.choices) {
    const labelIndices = unpackSeries(clip.choices);
    return (step) => clip.labels[labelIndices[step]];
  }
  const entries = Object.entries(clip.controls ?? {}).map(([name, packed]) => [name, unpackSeries(packed)]);
  return (step) => entries.map(([name, values]) => `${name} ${formatNumber(values[step])}`).join(", ");
}

// `stepCount` is the length of the track's longest clip.
function createPane(clip, featureNames, stepCount) {
  const features = clip.features.map(unpackSeries);
  const rewards = unpackSeries(clip.rewards);
  const formatAction = createActionFormatter(clip);
  const hasFrames = clip.frames.length > 0;
  const view = hasFrames ? createElement("img", { alt: clip.title }) : createElement("div", { className: "traces" });
  const actionText = createElement("p", { className: "action" });
  const valueCells = featureNames.map(() => createElement(hasFrames ? "dd" : "span"));
  const valueList = createElement("dl");
  const maxNameLength = Math.max(0, ...featureNames.map((name) => name.length));
  valueList.style.setProperty("--column-width", `${maxNameLength + 7}ch`);
  const cursors = [];
  featureNames.forEach((name, index) => {
    if (hasFrames) {
      valueList.append(createElement("div", {}, createElement("dt", {}, name), valueCells[index]));
      return;
    }
    const cursor = createElement("div", { className: "step-cursor" });
    const sparkline = createSparkline(features[index], stepCount);
    cursors.push(cursor);
    view.append(
      createElement("span", { className: "name" }, name),
      createElement("div", { className: "sparkline" }, sparkline, cursor),
      valueCells[index],
    );
  });
  const outcome = createElement("span", { className: "outcome" }, clip.outcome ?? "");
  const caption = createElement("figcaption", {}, clip.title, outcome);

  function showStep(requestedStep) {
    const step = Math.min(requestedStep, clip.length);
    if (hasFrames) {
      const [, frame] = clip.frames.findLast(([frameStep]) => frameStep <= step);
      view.src = createImageUrl(frame);
    }
    cursors.forEach((cursor) => { cursor.style.left = `${100 * step / stepCount}%`; });
    const hasEnded = step >= clip.length;
    actionText.textContent = hasEnded ? "ended" : `${formatAction(step)} (reward ${formatNumber(rewards[step])})`;
    valueCells.forEach((cell, index) => { cell.textContent = formatNumber(features[index][step]); });
  }

  return { element: createElement("figure", {}, caption, view, actionText, valueList), rewards, showStep };
}

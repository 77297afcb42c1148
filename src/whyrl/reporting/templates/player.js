// The player that reporting/player.py builds. A track is one episode, with one or two video clips.
const TIMER_INTERVAL_MS = 40;

// Returns the playback time per step: an episode takes 9 s, or up to 25 s if it is long.
function computeStepDurationMs(stepCount) {
  const minDurationMs = Math.min(25, 25_000 / stepCount);
  return Math.min(300, Math.max(9000 / stepCount, minDurationMs));
}

// Adds the player to `element`. Returns the function that redraws its charts.
function mountPlayer(element, { tracks }) {
  const section = element.closest("section");
  const probabilityChart = createStepChart("probability");
  const timelineChart = createStepChart("timeline");
  const paneContainer = createElement("div", { className: "panes" });
  const evidenceList = createElement("ul", { className: "evidence" });
  const stepLabel = createElement("output");
  const slider = createElement("input", { type: "range", min: 0, ariaLabel: "Step" });
  const playButton = createElement("button", { className: "play" }, "Play");
  const unpinButton = createElement("button", { className: "unpin" }, "Unpin");
  const link = createElement("a", {}, "Link to this step");
  const controls = createElement("div", { className: "controls" }, playButton, slider, stepLabel, unpinButton, link);
  element.append(probabilityChart.element, controls, paneContainer, evidenceList, timelineChart.element);
  // The table of the next section lists the tracks, in order.
  const tableBody = document.querySelector(`section[data-index="${Number(section.dataset.index) + 1}"] tbody`);
  const rows = [...tableBody?.rows ?? []].slice(0, tracks.length);

  let trackIndex = 0;
  let stepCount = 0;
  let panes = [];
  let playbackTimer = null;
  // Hovering previews a step, and leaving the chart returns to `selectedStep`. Pinning disables the preview.
  let selectedStep = 0;
  let isPinned = false;

  const getShownStep = () => Number(slider.value);
  const getTrackKey = (index) => String(tracks[index].key ?? index);
  const isPlaying = () => playbackTimer !== null;

  function showStep(requestedStep) {
    slider.value = requestedStep; // the slider clamps it to the track
    const step = getShownStep();
    stepLabel.textContent = `step ${step}`;
    link.hash = new URLSearchParams({ episode: getTrackKey(trackIndex), step });
    [...panes, probabilityChart, timelineChart].forEach((view) => view.showStep(step));
  }

  // Stops playback, and shows `step`.
  function selectStep(step) {
    clearInterval(playbackTimer);
    playbackTimer = null;
    playButton.textContent = "Play";
    showStep(step);
    selectedStep = getShownStep();
  }

  function setPinned(value) {
    isPinned = value;
    unpinButton.hidden = !value;
  }

  function stopPlayback() {
    selectStep(getShownStep());
  }

  function startPlayback() {
    const startTime = performance.now();
    const firstStep = getShownStep() === stepCount ? 0 : getShownStep();
    const stepDurationMs = computeStepDurationMs(stepCount);
    playbackTimer = setInterval(() => {
      showStep(firstStep + Math.floor((performance.now() - startTime) / stepDurationMs));
      if (getShownStep() === stepCount) stopPlayback();
    }, TIMER_INTERVAL_MS);
    playButton.textContent = "Pause";
  }

  function drawCharts() {
    const track = tracks[trackIndex];
    probabilityChart.element.hidden = !hasProbability(track);
    if (hasProbability(track)) probabilityChart.drawChart(buildProbabilityChart(track), stepCount);
    timelineChart.drawChart(buildTimelineChart(track, panes), stepCount);
    showStep(getShownStep());
  }

  // With no `step`, the track opens at its focus, or else at the start of its first band.
  function selectTrack(index, step) {
    const track = tracks[index];
    const [headline, ...evidenceLines] = track.story;
    trackIndex = index;
    stepCount = Math.max(...track.takes.map((clip) => clip.length));
    slider.max = stepCount;
    const heading = section.querySelector("h2");
    heading.textContent = headline;
    heading.hidden = tracks.length === 1 && document.querySelector("h1").textContent === headline;
    evidenceList.replaceChildren(...evidenceLines.map((line) => createElement("li", {}, line)));
    panes = track.takes.map((clip) => createPane(clip, track.names, stepCount));
    paneContainer.replaceChildren(...panes.map((pane) => pane.element));
    rows.forEach((row, rowIndex) => row.setAttribute("aria-current", rowIndex === index));
    setPinned(false);
    const [firstBand] = Object.values(track.bands ?? {});
    selectStep(step ?? track.focus ?? firstBand?.[0] ?? 0);
    drawCharts();
  }

  function selectTrackFromUrl() {
    const parameters = new URLSearchParams(location.hash.slice(1));
    const index = tracks.findIndex((_, candidate) => getTrackKey(candidate) === parameters.get("episode"));
    const step = Number.parseInt(parameters.get("step"), 10);
    if (index < 0) selectTrack(0);
    else selectTrack(index, Number.isNaN(step) ? undefined : step);
  }

  slider.oninput = () => selectStep(getShownStep());
  playButton.onclick = () => (isPlaying() ? stopPlayback() : startPlayback());
  unpinButton.onclick = () => setPinned(false);
  for (const chart of [probabilityChart, timelineChart]) {
    chart.area.onpointermove = (event) => {
      if (!isPlaying() && !isPinned) showStep(chart.getStepAt(event));
    };
    chart.area.onpointerleave = () => {
      if (!isPlaying()) showStep(selectedStep);
    };
    chart.area.onclick = (event) => {
      selectStep(chart.getStepAt(event));
      setPinned(true);
    };
  }
  rows.forEach((row, index) => {
    row.tabIndex = 0;
    row.addEventListener("select", () => selectTrack(index));
    row.onclick = () => {
      selectTrack(index);
      section.scrollIntoView({ block: "start" });
    };
    row.addEventListener("keydown", (event) => {
      if (event.key === "Enter") row.click();
    });
  });
  // In a notebook's iframe, following the link would load the notebook into the iframe.
  link.hidden = location.protocol === "about:";
  link.href = location.href;
  addEventListener("hashchange", selectTrackFromUrl);
  selectTrackFromUrl();
  return drawCharts;
}

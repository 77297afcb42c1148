// The entry point: draws the exhibits of the embedded document, and makes the tables interactive.

// Returns a mount function for an exhibit that has no state of its own.
function createStatelessMount(drawExhibit) {
  return (element, exhibit) => {
    const redraw = () => drawExhibit(element, exhibit);
    redraw();
    return redraw;
  };
}

// By an exhibit's kind. Each draws it in an element, and returns a function that redraws it in a new theme.
const MOUNT_FUNCTIONS = {
  bars: createStatelessMount(drawBarChart),
  lines: createStatelessMount(drawSeriesChart),
  dots: createStatelessMount(drawSeriesChart),
  gallery: createStatelessMount(drawGallery),
  tree: createStatelessMount(drawTree),
  map: mountRiskMap,
  player: mountPlayer,
};

const { sections } = JSON.parse(document.getElementById("data").textContent).document;
for (const section of document.querySelectorAll("section[data-index]")) {
  section.querySelectorAll(".exhibit").forEach((element, exhibitIndex) => {
    const exhibit = sections[section.dataset.index].exhibits[exhibitIndex];
    const redraw = MOUNT_FUNCTIONS[exhibit.kind](element, exhibit);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  });
}
document.querySelectorAll("table").forEach(enableSorting);
document.querySelectorAll("section:has(table)").forEach(enableFilters);

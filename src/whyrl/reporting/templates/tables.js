// Sorting and filtering of the report's tables.

// Returns the number that starts a cell, after an optional word as in "seed 12". NaN if there is none.
function parseLeadingNumber(text) {
  const match = text.replaceAll(",", "").match(/^(?:\w+ )?([-+]?[\d.]+(?:e[-+]?\d+)?)/);
  return parseFloat(match?.[1]);
}

function compareCells(text, otherText) {
  const difference = parseLeadingNumber(text) - parseLeadingNumber(otherText);
  return difference || text.localeCompare(otherText, "en", { numeric: true });
}

function enableSorting(table) {
  const headers = [...table.tHead.rows[0].cells];
  const body = table.tBodies[0];
  headers.forEach((header, column) => header.addEventListener("click", () => {
    const isAscending = header.ariaSort !== "ascending";
    headers.forEach((other) => { other.ariaSort = null; });
    header.ariaSort = isAscending ? "ascending" : "descending";
    const sign = isAscending ? 1 : -1;
    const getText = (row) => row.cells[column].textContent;
    body.append(...[...body.rows].sort((a, b) => sign * compareCells(getText(a), getText(b))));
  }));
}

// Shows the rows that match both the search box and the pressed group button.
function enableFilters(section) {
  const searchBox = section.querySelector("input[type=search]");
  const groupButtons = [...section.querySelectorAll(".groups button")];
  const groupColumn = [...section.querySelectorAll("th")].findIndex((header) => header.textContent === "group");
  function applyFilters() {
    const query = searchBox?.value.trim().toLowerCase() ?? "";
    const group = groupButtons.find((button) => button.ariaPressed === "true")?.value;
    for (const row of section.querySelectorAll("tbody tr")) {
      const matchesQuery = [...row.cells].some((cell) => cell.textContent.toLowerCase().includes(query));
      row.hidden = !matchesQuery || (group !== undefined && row.cells[groupColumn].textContent !== group);
    }
  }
  searchBox?.addEventListener("input", applyFilters);
  for (const button of groupButtons) {
    button.addEventListener("click", () => {
      const isPressed = button.ariaPressed !== "true";
      groupButtons.forEach((other) => { other.ariaPressed = String(isPressed && other === button); });
      applyFilters();
      if (isPressed) section.querySelector("tbody tr:not([hidden])")?.dispatchEvent(new Event("select"));
    });
  }
}

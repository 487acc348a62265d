// A click on a heading sorts each section of its table apart, so unlike settings never mix.
for (const heading of document.querySelectorAll("thead th")) {
  const button = document.createElement("button");
  button.append(...heading.childNodes);
  heading.append(button);
  button.addEventListener("click", () => sortBy(heading));
}

function sortBy(heading) {
  const numeric = heading.classList.contains("number");
  const order = heading.getAttribute("aria-sort");
  const sign = (order ? order === "ascending" : numeric) ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");

  const text = (row) => row.cells[heading.cellIndex].textContent;
  const missing = (row) => (numeric ? Number.isNaN(amount(text(row))) : text(row) === "-");
  const compare = (a, b) =>
    numeric ? amount(text(a)) - amount(text(b)) : text(a).localeCompare(text(b), "en", { numeric: true });
  for (const section of heading.closest("table").tBodies) {
    const rows = [...section.rows].slice(1);
    section.append(...rows.sort((a, b) => missing(a) - missing(b) || sign * compare(a, b) || 0));
  }
}

function amount(text) {
  return parseFloat(text) * (/ h\b/.test(text) ? 3600 : / min\b/.test(text) ? 60 : 1);
}

"use strict";

document.addEventListener("input", ({ target }) => {
  target.closest(".wipe")?.style.setProperty("--at", `${target.value}%`);
  if (target.matches(".zoom")) target.closest(".card").scrollIntoView({ block: "center" });
});

const collator = new Intl.Collator("en", { numeric: true });

document.addEventListener("click", ({ target }) => {
  const head = target.closest(".sortable th");
  if (!head) return;
  const sign = head.ariaSort === "ascending" ? -1 : 1;
  for (const other of head.parentElement.cells) other.ariaSort = null;
  head.ariaSort = sign > 0 ? "ascending" : "descending";

  const body = head.closest("table").tBodies[0];
  const rows = Array.from(body.rows, (row) => {
    const cell = row.cells[head.cellIndex];
    return { row, key: cell.dataset.value ?? cell.textContent, numeric: "value" in cell.dataset };
  });
  rows.sort((a, b) => {
    if (!a.key || !b.key) return !a.key - !b.key; // a missing figure goes last either way
    return sign * (a.numeric ? a.key - b.key : collator.compare(a.key, b.key));
  });
  body.replaceChildren(); // taking rows out one by one is quadratic
  for (const { row } of rows) body.append(row);
});

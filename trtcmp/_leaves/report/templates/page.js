"use strict";

document.addEventListener("input", ({ target }) => {
  target.closest(".wipe")?.style.setProperty("--at", `${target.value}%`);
  if (target.matches(".zoom")) {
    target.closest(".card").classList.toggle("zoomed", target.checked);
    target.closest(".card").scrollIntoView({ block: "center" });
  }
});

// A table that is wider than its box gets a hint above it, since touch screens show no scroll bar.
for (const box of document.querySelectorAll(".scroll")) {
  const hint = document.createElement("p");
  Object.assign(hint, { className: "hint", textContent: "Scroll sideways for more columns \u2192", hidden: true });
  box.before(hint);
  const observer = new ResizeObserver(() =>
    requestAnimationFrame(() => (hint.hidden = box.scrollWidth <= box.clientWidth)),
  );
  observer.observe(box);
  observer.observe(box.querySelector("table"));
}

const collator = new Intl.Collator("en", { numeric: true });
const tables = new WeakMap(); // tbody -> all its rows, shown or not

function allRows(body) {
  if (!tables.has(body)) {
    tables.set(body, [...body.rows, ...(body.querySelector("template")?.content.children ?? [])]);
  }
  return tables.get(body);
}

function show(body, count) {
  const rows = allRows(body).slice(0, count);
  body.replaceChildren(); // taking rows out one by one is quadratic
  for (const row of rows) body.append(row);
}

function sortBy(head) {
  const sign = head.ariaSort === "ascending" ? -1 : 1;
  for (const other of head.parentElement.cells) other.ariaSort = null;
  head.ariaSort = sign > 0 ? "ascending" : "descending";

  const body = head.closest("table").tBodies[0];
  const keyed = allRows(body).map((row) => {
    const cell = row.cells[head.cellIndex];
    const value = cell.getAttribute("data-value");
    return { row, key: value ?? cell.textContent, numeric: value !== null };
  });
  keyed.sort((a, b) => {
    if (!a.key || !b.key) return !a.key - !b.key; // a missing figure goes last either way
    return sign * (a.numeric ? a.key - b.key : collator.compare(a.key, b.key));
  });
  tables.set(body, keyed.map(({ row }) => row));
  show(body, body.rows.length);
}

document.addEventListener("click", ({ target }) => {
  const head = target.closest(".sortable th");
  if (head && !target.matches(".help")) sortBy(head);
  if (target.matches(".more")) {
    const body = target.closest(".linked").querySelector("tbody");
    show(body, 4 * body.rows.length);
    target.parentElement.hidden = body.rows.length === allRows(body).length;
  }
});

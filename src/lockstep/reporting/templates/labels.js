// Keeps, relabels or drops each suspect, and saves the file that lockstep/data/corrections.py reads.
const review = JSON.parse(document.getElementById("review").textContent);
const figures = [...document.querySelectorAll("#suspects figure")];
const entry = document.getElementById("entry");
const input = entry.querySelector("input");
const decisions = new Map(); // by the place of the figure
let current = 0;
let isSaved = true;

function select(place) {
  figures[current].classList.remove("current");
  current = Math.min(Math.max(place, 0), figures.length - 1);
  figures[current].classList.add("current");
  entry.hidden = true;
  figures[current].focus();
  const saved = isSaved ? "" : ", not saved";
  document.getElementById("progress").textContent = `${decisions.size} of ${figures.length} decided${saved}.`;
}

function decide(decision, text) {
  if (decision) decisions.set(current, decision);
  else decisions.delete(current);
  figures[current].className = decision ? decision.action : "";
  figures[current].querySelector("output").textContent = text;
  isSaved = false;
  select(decision ? current + 1 : current);
}

// As the image's own source spells it. Undefined if the text is no label of this set.
function parseLabel(text) {
  const spellings = review.spellings[figures[current].dataset.split];
  const spell = (name) => spellings[review.classes.indexOf(name)] ?? spellings[review.classes.indexOf(name.trim())];
  if (review.holds === "class") return spell(text);
  if (review.holds === "tags") {
    const tags = spell(text) ? [spell(text)] : text.split(/\||, /).filter((name) => name.trim()).map(spell);
    return tags.includes(undefined) ? undefined : tags;
  }
  const numbers = text.trim() ? text.trim().split(/,?\s+/).map(Number) : [];
  if (numbers.length !== spellings.length || !numbers.every(Number.isFinite)) return undefined;
  return Object.fromEntries(spellings.map((name, place) => [name, numbers[place]]));
}

function openEntry(text) {
  entry.hidden = false;
  input.value = text;
  input.setCustomValidity("");
  input.focus();
}

function relabel(text) {
  const label = parseLabel(text);
  if (label !== undefined) return decide({ action: "relabel", label }, `now ${text || "none"}`);
  openEntry(text);
  const isNumber = review.holds === "numbers";
  input.setCustomValidity(isNumber ? `Give a number for: ${review.classes.join(", ")}.` : "This set has no such label.");
  input.reportValidity();
}

function save() {
  const decided = review.suspects.flatMap((own, place) => (decisions.has(place) ? { ...own, ...decisions.get(place) } : []));
  const content = { format_version: review.format_version, corrections: [...review.earlier, ...decided] };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(content, null, 1) + "\n"], { type: "application/json" }));
  link.download = "corrections.json";
  link.click();
  isSaved = true;
  select(current);
}

const actions = {
  arrowleft: () => select(current - 1),
  arrowright: () => select(current + 1),
  k: () => decide({ action: "keep" }, "kept"),
  r: () => relabel(figures[current].querySelector(".predicted").dataset.label),
  e: () => openEntry(""),
  d: () => decide({ action: "drop" }, "dropped"),
  u: () => decide(undefined, ""),
  s: save,
};

function onKey(event) {
  if (event.key === "Escape") return select(current);
  const action = actions[event.key?.toLowerCase()];
  if (!action || event.target === input || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
}

if (figures.length) {
  document.addEventListener("keydown", onKey);
  for (const button of document.querySelectorAll("#keys button")) button.addEventListener("click", actions[button.dataset.key]);
  figures.forEach((figure, place) => figure.addEventListener("focus", () => place === current || select(place)));
  input.addEventListener("input", () => input.setCustomValidity(""));
  entry.addEventListener("submit", (event) => {
    event.preventDefault();
    relabel(input.value);
  });
  window.addEventListener("beforeunload", (event) => isSaved || event.preventDefault());
  select(0);
}

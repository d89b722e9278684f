"use strict";

// Keeps the page current. dashboard/updates.py describes what the server sends.

const PAUSE_MS = 2000;
const PATIENCE_MS = 30000;
const container = document.getElementById("sections");
const outage = document.getElementById("outage");
const drawings = new Map();
let version = "";
let updatedAt = null;

// Open lists, scrolled tables and drawn charts outlive their section's HTML.
function replaceContent(section, html) {
  const marked = () => [...section.querySelectorAll("[data-keep]")];
  const before = new Map(
    marked().map((each) => {
      const { open, scrollLeft, scrollTop } = each;
      return [each.dataset.keep, { open, scrollLeft, scrollTop }];
    }),
  );
  const plots = new Map([...section.querySelectorAll(".plot")].map((plot) => [plot.id, plot]));
  section.innerHTML = html;
  showLocalTimes(section);
  for (const each of marked()) Object.assign(each, before.get(each.dataset.keep));
  for (const box of section.querySelectorAll("[name=compare]")) {
    box.checked = history.state?.includes(box.value);
  }
  for (const fresh of section.querySelectorAll(".plot")) {
    const drawn = plots.get(fresh.id);
    if (plots.delete(fresh.id)) {
      drawn.ariaLabel = fresh.ariaLabel;
      fresh.replaceWith(drawn);
    }
  }
  for (const gone of plots.values()) Plotly.purge(gone);
}

function showSections(sections) {
  const ids = new Set(sections.map(({ id }) => id));
  for (const old of [...container.children]) if (!ids.has(old.id)) old.remove();
  sections.forEach(({ id, html }, index) => {
    let section = document.getElementById(id);
    if (!section) {
      section = Object.assign(document.createElement("section"), { id });
      container.insertBefore(section, container.children[index] ?? null);
    }
    if (html !== null) replaceContent(section, html);
  });
}

function extended(id, { lines, ...rest }) {
  const key = (line) => `${line.role} ${line.label}`;
  const known = new Map(drawings.get(id)?.lines.map((line) => [key(line), line]));
  const whole = lines.map(({ line, keep }) => {
    const join = (part) => (keep ? known.get(key(line))[part].slice(0, keep) : []).concat(line[part]);
    return { ...line, rounds: join("rounds"), values: join("values") };
  });
  drawings.set(id, { ...rest, lines: whole });
  return drawings.get(id);
}

async function show(update) {
  const first = updatedAt === null;
  version = ""; // so that a failure here is followed by the whole page
  document.title = `${update.title} · fedscaffold`;
  showSections(update.sections);
  if (first) document.getElementById(location.hash.slice(1))?.scrollIntoView();
  for (const [id, change] of Object.entries(update.drawings)) {
    await new Promise((resume) => setTimeout(resume)); // lets the browser paint and scroll
    await draw(id, extended(id, change));
  }
  version = update.version;
}

function showOutage(cause) {
  const age = updatedAt ? ` What you see is from ${updatedAt.toLocaleString()}.` : "";
  outage.textContent = cause ? `${cause}${age} This page keeps trying.` : "";
  outage.hidden = !cause;
  container.classList.toggle("stale", Boolean(cause));
}

async function refresh() {
  let pause = PAUSE_MS;
  try {
    if (document.hidden && version) return;
    const query = new URLSearchParams(location.search);
    query.set("have", version);
    const response = await fetch(`updates?${query}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.status === 401) return location.reload();
    const update = await response.json();
    if (update.outage) return showOutage(update.outage);
    if (update.version !== version) await show(update);
    updatedAt = new Date();
    showOutage(null);
    if (update.incomplete) pause = 0;
  } catch (error) {
    console.warn(error);
    showOutage("The dashboard is not answering.");
  } finally {
    setTimeout(refresh, pause);
  }
}

// The ticks are kept in the browser's history, so that Back finds them again.
container.addEventListener("change", () => {
  history.replaceState([...container.querySelectorAll(":checked")].map((box) => box.value), "");
});
refresh();

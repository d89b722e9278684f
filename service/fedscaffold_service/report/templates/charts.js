"use strict";

// Plotly reads a few HTML tags in the text that it is given.
const asText = (label) => label.replace(/[&<>]/g, (c) => `&#${c.charCodeAt(0)};`);

function traceOf(line) {
  return {
    x: line.rounds,
    y: line.values,
    text: line.rounds.map(() => asText(line.label)),
    mode: line.rounds.length < 12 ? "lines+markers" : "lines",
    marker: { size: 5 },
    line: {
      color: line.colour,
      width: { main: 2.5, site: 1.5, unnamed: 1 }[line.role],
      dash: line.dashed ? "dash" : "solid",
    },
    hovertemplate: "%{text}<br>round %{x}: %{y:.4~g}<extra></extra>",
  };
}

// Hundreds of traces are slow to draw, and one with gaps is not.
function joined(traces) {
  const column = (key) => traces.flatMap((trace) => [...trace[key], null]);
  return { ...traces[0], x: column("x"), y: column("y"), text: column("text") };
}

function shade([first, last]) {
  const box = { x0: first - 0.5, x1: last + 0.5, y0: 0, y1: 1, yref: "paper" };
  return { ...box, type: "rect", layer: "below", fillcolor: "#fbe7b5", line: { width: 0 } };
}

function draw(id, { lines, undone }) {
  const traces = (role) => lines.filter((line) => line.role === role).map(traceOf);
  const unnamed = traces("unnamed");
  const last = Math.max(...lines.map((line) => line.rounds.at(-1)));
  // Dragging must scroll the page on a phone, so the axes are fixed.
  const axis = { fixedrange: true, automargin: true, gridcolor: "#eceef2", zeroline: false };
  return Plotly.react(
    id,
    [...(unnamed.length ? [joined(unnamed)] : []), ...traces("site").reverse(), ...traces("main")],
    {
      shapes: undone.map(shade),
      showlegend: false,
      dragmode: false,
      hovermode: "closest",
      margin: { l: 40, r: 8, t: 8, b: 36 },
      font: { family: "system-ui, sans-serif", color: "#566170" },
      xaxis: { ...axis, title: { text: "round", standoff: 4 }, ...(last < 8 && { dtick: 1 }) },
      yaxis: { ...axis, type: "linear", exponentformat: "e" },
    },
    { displayModeBar: false, responsive: true },
  );
}

function showLocalTimes(root) {
  const format = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
  for (const time of root.querySelectorAll("time")) {
    time.textContent = format.format(new Date(time.dateTime));
  }
}

const saved = document.getElementById("drawings");
if (saved) {
  showLocalTimes(document);
  for (const [id, drawing] of Object.entries(JSON.parse(saved.textContent))) draw(id, drawing);
}

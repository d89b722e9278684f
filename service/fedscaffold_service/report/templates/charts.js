"use strict";

// Plotly reads a few HTML tags in the text that it is given.
const asText = (label) => label.replace(/[&<>]/g, (c) => `&#${c.charCodeAt(0)};`);

function traceOf(line, across) {
  return {
    x: line.rounds,
    y: line.values,
    text: line.rounds.map(() => asText(line.label)),
    mode: line.rounds.length < 12 ? "lines+markers" : "lines",
    marker: { size: 5 },
    line: {
      color: line.colour,
      width: { main: 2.5, site: 1.5, unnamed: 1 }[line.role],
      dash: line.dash,
    },
    hovertemplate: `%{text}<br>${across} %{x}: %{y:,.6~g}<extra></extra>`,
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

// Whole numbers, where Plotly would cut a short axis into fractions.
function wholeTicks(values) {
  return Math.max(...values) - Math.min(...values) < 8 ? { dtick: 1, tickformat: ",d" } : {};
}

// With a viewBox, the style sheet can scale a chart to the paper.
function makeScalable(plot) {
  for (const svg of plot.querySelectorAll("svg.main-svg")) {
    svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
  }
}

async function draw(id, { lines, undone, across, counts }) {
  const traces = (role) => lines.filter((l) => l.role === role).map((l) => traceOf(l, across));
  const unnamed = traces("unnamed");
  const ends = lines.flatMap((line) => [line.rounds[0], line.rounds.at(-1)]);
  const whole = counts && { rangemode: "tozero", ...wholeTicks([0, ...lines[0].values]) };
  const rangemode = lines.some((line) => Math.min(...line.values) <= 0) ? "normal" : "nonnegative";
  // Dragging must scroll the page on a phone, so the axes are fixed.
  const axis = { fixedrange: true, automargin: true, gridcolor: "#eceef2", zeroline: false };
  const plot = await Plotly.react(
    id,
    [...(unnamed.length ? [joined(unnamed)] : []), ...traces("site").reverse(), ...traces("main")],
    {
      shapes: undone.map(shade),
      showlegend: false,
      dragmode: false,
      hovermode: "closest",
      margin: { l: 40, r: 8, t: 8, b: 36 },
      font: { family: "system-ui, sans-serif", color: "#566170" },
      xaxis: { ...axis, minallowed: -0.5, title: { text: across, standoff: 4 }, ...(across === "round" && wholeTicks(ends)) },
      yaxis: { ...axis, type: "linear", exponentformat: "e", separatethousands: true, rangemode, ...whole },
    },
    { displayModeBar: false, responsive: true },
  );
  makeScalable(plot);
  plot.removeAllListeners("plotly_afterplot");
  plot.on("plotly_afterplot", () => makeScalable(plot));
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

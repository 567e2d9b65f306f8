// Draws plots with Plotly, in the page's colours.

import { h } from "./dom.js";
import { sentence } from "./format.js";
import { loadPlotly } from "./libraries.js";

const CONFIG = { displayModeBar: false, showTips: false, typesetMath: false };
const DARK = matchMedia("(prefers-color-scheme: dark)");
const COLOURS = {
  light: "#0b7f92 #c2570c #6d4fc2 #2b8a3e #c2255c #1c62c9 #8a6d00 #566573".split(" "),
  dark: "#5cc6d6 #ffa35c #b69cff #6bd28c #ff8fb8 #7db6ff #ebd35c #98a7b4".split(" "),
};
const MAX_LEGEND = 12;
const plots = new WeakMap();

/**
 * Draws in `element`, or updates what is there. Keep `element` out of what `patch` replaces.
 *
 * Each of `series` has `name`, `x` and `y`, and may have each point's address in `links` and its
 * name in `labels`. `xType` is linear, log, category or date; a date is a `Date`, or milliseconds.
 * `yType` is linear or log. `yFormat` is a format of d3, such as `.3~s`. `categories` orders those.
 */
export async function plot(element, figure) {
  if (!plots.has(element)) plots.set(element, {});
  const state = plots.get(element);
  state.figure = figure;
  element.classList.add("plot");
  element.role = "img";
  element.ariaLabel = `Plot of ${figure.yTitle} against ${figure.xTitle || "time"}`;
  let Plotly;
  try {
    Plotly = await loadPlotly();
  } catch (error) {
    element.role = "alert";
    return element.replaceChildren(h("p.problem", sentence(error.message)));
  }
  if (!state.watcher) {
    element.replaceChildren();
    state.watcher = new ResizeObserver(() => requestAnimationFrame(() => draw(Plotly, element)));
    state.watcher.observe(element);
  }
  await draw(Plotly, element);
}

DARK.addEventListener("change", () => {
  for (const element of document.querySelectorAll(".plot")) plot(element, plots.get(element).figure);
});

async function draw(Plotly, element) {
  const state = plots.get(element);
  const { figure } = state;
  const size = { width: element.clientWidth, height: element.clientHeight };
  const key = JSON.stringify([figure, size, DARK.matches]);
  if (!size.width || key === state.drawn) return;
  state.drawn = key;
  const traces = figure.series.map((series) => trace(series, figure));
  await Plotly.react(element, traces, { ...layout(element, figure), ...size }, CONFIG);
  element.removeAllListeners("plotly_click");
  element.on("plotly_click", ({ points: [{ customdata }] }) => {
    if (customdata?.startsWith("#")) location.hash = customdata;
  });
}

/** Plotly reads tags and entities in every label. */
const literal = (text) =>
  String(text ?? "")
    .replaceAll("&", "&amp;")
    .replaceAll("<", "&lt;")
    .replaceAll(">", "&gt;");

/** Plotly knows no time zones, so it is given the reader's wall clock. */
function wallClock(time) {
  const date = new Date(time);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, -1);
}

function trace({ name, x, y, links, labels }, { xType, lines, series }) {
  const convert = { category: literal, date: wallClock }[xType];
  const named = series.length > 1 ? "%{fullData.name}<br>" : "";
  // A line cannot show a value that has a gap on both sides.
  const alone = y.map((value, n) => value != null && y[n - 1] == null && y[n + 1] == null);
  const size = lines ? alone.map((is) => (is ? 6 : 0)) : x.length > 500 ? 5 : 9;
  return {
    type: "scatter",
    mode: !lines ? "markers" : alone.includes(true) ? "lines+markers" : "lines",
    name: literal(name),
    x: convert ? x.map(convert) : x,
    y,
    customdata: links,
    text: labels?.map(literal),
    hovertemplate: `${labels ? "%{text}<br>" : named}%{x}: %{y}<extra></extra>`,
    marker: { size, opacity: 0.8, line: { width: 0 } },
    line: { width: 2 },
  };
}

function layout(element, { series, xTitle, yTitle, xType, yType, yFormat, lines, categories }) {
  // plots.css sets these properties, so that the browser resolves them for the theme.
  const { color, backgroundColor, outlineColor, fontFamily } = getComputedStyle(element);
  const axis = (title, type = "linear") => ({
    type,
    title: { text: literal(title), standoff: 10 },
    automargin: true,
    gridcolor: outlineColor,
    zerolinecolor: outlineColor,
    exponentformat: "e",
    ...(type === "log" && element.clientWidth > 700 && { minorloglabels: "complete" }),
  });
  return {
    xaxis: { ...axis(xTitle, xType), categoryarray: categories?.map(literal) },
    yaxis: {
      ...axis(yTitle, yType),
      tickformat: yFormat,
      hoverformat: yFormat ?? ".6~g",
      rangemode: lines ? "tozero" : "normal",
    },
    colorway: COLOURS[DARK.matches ? "dark" : "light"],
    font: { color, family: fontFamily, size: 12 },
    paper_bgcolor: backgroundColor,
    plot_bgcolor: backgroundColor,
    margin: { t: 16, r: 16, b: 32, l: 48 },
    showlegend: series.length > 1 && series.length <= MAX_LEGEND,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
    uirevision: JSON.stringify([xTitle, yTitle, xType, yType]), // new data keeps the reader's zoom
  };
}

// A sweep's metric against a parameter. The query has `y`, `x`, `colour`, `xscale` and `yscale`.

import { h, patch } from "../dom.js";
import { count } from "../format.js";
import { address } from "../page.js";
import { select } from "../parts.js";
import { plot } from "../plot.js";
import { isMissing, numberIn, sorted } from "../results.js";

const MAX_CHOICES = 1000;
const MAX_COLOURS = 8;
const SCALES = [
  ["", "Automatic"],
  ["linear", "Linear"],
  ["log", "Logarithmic"],
];

export function sweepPlot(page) {
  const [controls, canvas, note] = [h("div.filters"), h("div"), h("p.muted")];
  const element = h("section.sweep-plot", { hidden: true }, h("h2", "Plot"), controls);
  element.append(h("div.card", canvas), note);
  let drawn = {};

  function show(rows, { parameters, metrics, duration }, version) {
    // Thousands of points take a while to draw, so they are redrawn less often.
    const fresh = drawn.version === version || Date.now() - drawn.at < rows.length;
    if (drawn.query === page.query && fresh) return;
    drawn = { version, query: page.query, at: Date.now() };
    element.hidden = !parameters.length;
    if (element.hidden) return;

    const variety = (column) => new Set(rows.map(column.value)).size;
    const groupings = parameters.filter((c) => variety(c) > 1 && variety(c) <= MAX_COLOURS);
    const measures = [...metrics, duration];
    const usual = { x: parameters.find((c) => variety(c) > 1) ?? parameters[0], y: measures[0] };
    const chosen = (key) => page.get(key) || (usual[key]?.name ?? "");
    const names = (columns) => columns.slice(0, MAX_CHOICES).map(({ name }) => [name, name]);
    const choice = (label, key, options) =>
      select(label, chosen(key), options, (value) => page.go({ [key]: value }));
    patch(
      controls,
      choice("Metric", "y", names(measures)),
      choice("Parameter", "x", names(parameters)),
      parameters.length > 1 && choice("Colour by", "colour", [["", "Nothing"], ...names(groupings)]),
      choice("Metric's scale", "yscale", SCALES),
      choice("Parameter's scale", "xscale", [...SCALES, ["category", "Categories"]]),
    );

    const named = (columns, key) => columns.find(({ name }) => name === chosen(key));
    const [x, y] = [named(parameters, "x"), named(measures, "y")];
    canvas.parentElement.hidden = !(x && y);
    if (!(x && y)) return patch(note, `No point has ${chosen(x ? "y" : "x")}.`);
    const scales = [page.get("xscale"), page.get("yscale")];
    const figure = figureOf(rows, x, y, named(groupings, "colour"), scales);
    if (y === duration) figure.yTitle = "duration (seconds)";
    const left = rows.length - figure.series.reduce((sum, { x }) => sum + x.length, 0);
    const why = `Left out: ${count(left, "point")} with no value that these axes can show.`;
    patch(note, "Click a point to open its job. ", left > 0 && why);
    plot(canvas, figure);
  }

  return { element, show };
}

/** Logarithmic if the values span two orders of magnitude, unless the reader has chosen. */
function scaleOf(numbers, wanted) {
  if (wanted === "linear" || wanted === "log") return wanted;
  const least = numbers.reduce((a, b) => Math.min(a, b), Infinity);
  return least > 0 && numbers.some((number) => number / least > 99.9) ? "log" : "linear";
}

function figureOf(rows, x, y, colour, [xScale, yScale]) {
  const placed = rows.filter((row) => !isMissing(x.value(row)));
  const measured = placed.filter((row) => !isMissing(y.value(row)));
  const numbers = placed.map((row) => numberIn(x.value(row)));
  const numeric = xScale !== "category" && numbers.every(Number.isFinite);
  const xType = numeric ? scaleOf(numbers, xScale) : "category";
  const yType = scaleOf(measured.map(y.value), yScale);
  const across = (row) => (numeric ? numberIn(x.value(row)) : x.value(row));
  const shown = measured.filter(
    (row) => (xType !== "log" || across(row) > 0) && (yType !== "log" || y.value(row) > 0),
  );
  const distinct = (column, among) => sorted([...new Set(among.map(column.value))], (v) => v);
  const series = (colour ? distinct(colour, rows) : [undefined]).map((value) => {
    const own = shown.filter((row) => colour?.value(row) === value);
    return {
      name: colour ? `${colour.name}=${value ?? ""}` : y.name,
      x: own.map(across),
      y: own.map(y.value),
      links: own.map(({ id }) => address(["jobs", id])),
      labels: own.map(({ name, status }) => `${name} (${status})`),
    };
  });
  const categories = numeric ? undefined : distinct(x, placed);
  return { series, xTitle: x.name, yTitle: y.name, xType, yType, categories, lines: false };
}

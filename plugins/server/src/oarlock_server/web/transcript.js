// The recent lines of several replicas, in one bounded list. Each replica has its own screen.

import { Screen } from "./screen.js";

export const MAX_LINES = 5000;
const MAX_WEIGHT = 1_000_000; // characters, over all lines
const MIN_WEIGHT = MAX_WEIGHT / MAX_LINES; // of a line
const RUN_WEIGHT = 40; // a change of colour costs an element
const MAX_ROWS = 20; // of a screen, in one line; a longer line continues on the next
const BLANK = { runs: [], hidden: true };

export class Transcript {
  /**
   * Oldest first. Each has `source`, `runs` of `{text, style}`, and `hidden` if it was erased and
   * nothing of its source comes after it.
   */
  lines = new Set();
  /** New or redrawn lines, and dropped ones that were given an `element`. The reader clears it. */
  changed = new Set();
  trimmed = false;
  #Xterm;
  #weight = 0;
  #shares = new Map();
  #writers = new Map();

  constructor(Xterm) {
    this.#Xterm = Xterm;
  }

  async write(source, bytes) {
    if (!this.#writers.has(source)) {
      const writer = { source, slots: [] }; // a slot ties a row of the screen to its line
      writer.screen = new Screen(this.#Xterm, (row) => {
        this.#put(writer, 0, row);
        writer.above = writer.slots.shift();
      });
      this.#writers.set(source, writer);
    }
    const writer = this.#writers.get(source);
    await writer.screen.write(bytes);
    const rows = writer.screen.rows();
    const height = Math.max(rows.length, writer.slots.length);
    for (let y = 0; y < height; y++) this.#put(writer, y, rows[y] ?? BLANK);
  }

  /** A line of the page's own. */
  note(text) {
    const line = this.#add(null);
    line.slots.push({ runs: [{ text, style: {} }] });
    this.#update(line);
  }

  /** Later output comes from new processes. */
  restart() {
    for (const { screen } of this.#writers.values()) screen.close();
    this.#writers.clear();
  }

  #put({ source, slots, above }, y, { runs, wrapped, hidden = false }) {
    const slot = (slots[y] ??= {});
    const drawn = JSON.stringify([runs, hidden]);
    if (slot.drawn === drawn) return;
    Object.assign(slot, { drawn, runs, hidden });
    if (!this.lines.has(slot.line)) {
      const start = wrapped && (y ? slots[y - 1] : above)?.line;
      const continues = this.lines.has(start) && start.slots.length < MAX_ROWS;
      slot.line = continues ? start : this.#add(source);
      slot.line.slots.push(slot);
    }
    this.#update(slot.line);
  }

  #add(source) {
    if (!this.#shares.has(source)) this.#shares.set(source, { lines: [], weight: 0 });
    const line = { source, slots: [], weight: 0 };
    this.#shares.get(source).lines.push(line);
    this.lines.add(line);
    return line;
  }

  #update(line) {
    line.runs = line.slots.flatMap(({ runs }) => runs);
    line.hidden = line.slots.every(({ hidden }) => hidden);
    const weight = line.runs.reduce((sum, { text }) => sum + text.length + RUN_WEIGHT, 0);
    this.#weigh(line, Math.max(weight, MIN_WEIGHT));
    this.changed.add(line);
    while (this.#weight > MAX_WEIGHT) this.#trim();
  }

  #weigh(line, weight) {
    this.#shares.get(line.source).weight += weight - line.weight;
    this.#weight += weight - line.weight;
    line.weight = weight;
  }

  /** Takes from whoever has most, so that a noisy replica never pushes out a quiet one's lines. */
  #trim() {
    const largest = [...this.#shares.values()].reduce((a, b) => (b.weight > a.weight ? b : a));
    const line = largest.lines.shift();
    this.#weigh(line, 0);
    this.lines.delete(line);
    if (line.element) this.changed.add(line);
    else this.changed.delete(line);
    this.trimmed = true;
  }
}

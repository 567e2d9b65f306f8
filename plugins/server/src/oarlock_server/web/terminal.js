// Turns programs' output into a bounded list of coloured lines, as the core's screen.py does.

export const MAX_LINES = 5000;
const MAX_WEIGHT = 1_000_000; // characters, over all lines
const RUN_WEIGHT = 40; // a change of colour costs an element
const LINE_WEIGHT = 20_000; // a longer line continues on the next
const MAX_HEIGHT = 200; // how far up the cursor can go
const MAX_COLUMN = 1000;

// Text, a control sequence, a title or link, a short escape, or one control character.
const TOKEN =
  /([^\0-\x08\n-\x1f\x7f]{1,4000})|\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[^]/gu;
const UNFINISHED = /\x1b(?:\[[0-?]{0,64}[ -/]?|\][^\x07\x1b\n]{0,2048}\x1b?|[ -/])?$/;
const SHORT_ESCAPES = { "\x1b7": "s", "\x1b8": "u" };
const PALETTE = "8b98a5 ff8b84 7ad98f e8c468 7db9ff d9a6ff 62d3de dbe3ea".split(" ");
const PLAIN = {};

export class Terminal {
  /**
   * Each has `source`, `runs` of `{text, style}`, and `changed`, which its reader clears.
   * One that is `hidden` has been erased, and nothing of its source comes after it.
   */
  lines = [];
  trimmed = false;
  #weight = 0;
  #writers = new Map();

  /** Chunks may end anywhere. Each `source` has its own cursor and colour. */
  write(source, bytes) {
    if (!this.#writers.has(source)) {
      const cursor = { rows: [], y: 0, x: 0, style: PLAIN };
      this.#writers.set(source, { source, decoder: new TextDecoder(), rest: "", ...cursor });
    }
    const writer = this.#writers.get(source);
    const text = writer.rest + writer.decoder.decode(bytes, { stream: true });
    writer.rest = UNFINISHED.exec(text)?.[0] ?? "";
    const whole = text.slice(0, text.length - writer.rest.length);
    for (const [token, printable, codes, command] of whole.matchAll(TOKEN)) {
      if (printable) this.#print(writer, printable);
      else if (token === "\n") this.#endLine(writer);
      else if (token === "\r") [writer.x, writer.returned] = [0, true];
      else if (token === "\b") move(writer, 0, writer.x - 1);
      else if (command === "m") writer.style = restyle(writer.style, codes);
      else this.#obey(writer, command ?? SHORT_ESCAPES[token], Number(codes) || 0);
    }
    let unused = true;
    for (let y = writer.rows.length - 1; y >= 0; y--) {
      const line = writer.rows[y];
      unused &&= y >= writer.y && line.runs.every((run) => !run.text.trim());
      hide(line, unused);
    }
    this.#trim();
  }

  /** A line of the page's own. */
  note(text) {
    this.lines.push({ source: null, runs: [{ text, style: PLAIN }], weight: 0, changed: true });
    this.#trim();
  }

  /** Later output comes from new processes. */
  restart() {
    this.#writers.clear();
  }

  #obey(writer, command, number) {
    const [steps, { x, y, rows, saved }] = [number || 1, writer];
    if (command === "A") move(writer, -steps);
    else if (command === "B") move(writer, steps);
    else if (command === "C") move(writer, 0, x + steps);
    else if (command === "D") move(writer, 0, x - steps);
    else if (command === "E") move(writer, steps, 0);
    else if (command === "F") move(writer, -steps, 0);
    else if (command === "G") move(writer, 0, steps - 1);
    else if (command === "K" && number === 1) this.#blank(rows[y], x + 1);
    else if (command === "K") this.#cut(rows[y], number ? 0 : x);
    else if (command === "J" && !number) {
      rows.slice(y).forEach((line, below) => this.#cut(line, below ? 0 : x));
    } else if ((command === "H" || command === "f") && rows[y]?.width) this.#endLine(writer);
    else if (command === "s") writer.saved = { line: this.#open(writer), x };
    else if (command === "u" && rows.includes(saved?.line)) {
      move(writer, rows.indexOf(saved.line) - y, saved.x);
    }
  }

  #open(writer) {
    const line = writer.rows[writer.y];
    if (line && !line.gone) return line;
    if (line) writer.x = 0;
    this.lines.push({ source: writer.source, runs: [], width: 0, weight: 0, changed: true });
    return (writer.rows[writer.y] = this.lines.at(-1));
  }

  #print(writer, text) {
    if (writer.returned) this.#cut(writer.rows[writer.y], 0);
    writer.returned = false;
    if (writer.rows[writer.y]?.weight > LINE_WEIGHT) this.#endLine(writer);
    const line = this.#open(writer);
    const end = writer.x + [...text].length;
    const after = end < line.width ? slice(line.runs, end, line.width) : [];
    this.#cut(line, writer.x);
    this.#append(line, " ".repeat(writer.x - line.width), PLAIN);
    this.#append(line, text, writer.style);
    for (const run of after) this.#append(line, run.text, run.style);
    writer.x = end;
  }

  #endLine(writer) {
    hide(writer.rows[writer.y] ?? this.#open(writer), false);
    if (writer.y < MAX_HEIGHT) writer.y++;
    else writer.rows.shift();
    [writer.x, writer.returned] = [0, false];
  }

  #append(line, text, style) {
    if (!text) return;
    const last = line.runs.at(-1);
    if (last?.style === style) last.text += text;
    else line.runs.push({ text, style });
    line.width += [...text].length;
    this.#grow(line, text.length + (last?.style === style ? 0 : RUN_WEIGHT));
  }

  #replace(line, runs) {
    this.#grow(line, -line.weight);
    [line.runs, line.width] = [[], 0];
    for (const { text, style } of runs) this.#append(line, text, style);
  }

  /** Erases from this column on. */
  #cut(line, column) {
    if (line?.width > column) this.#replace(line, slice(line.runs, 0, column));
  }

  /** Erases up to this column. */
  #blank(line, column) {
    if (!line) return;
    const spaces = { text: " ".repeat(Math.min(column, line.width)), style: PLAIN };
    this.#replace(line, [spaces, ...slice(line.runs, column, line.width)]);
  }

  #grow(line, weight) {
    line.changed = true;
    line.weight += weight;
    if (!line.gone) this.#weight += weight;
  }

  #trim() {
    let excess = 0;
    while (this.lines.length - excess > MAX_LINES || this.#weight > MAX_WEIGHT) {
      const line = this.lines[excess++];
      this.#weight -= line.weight;
      line.gone = this.trimmed = true;
    }
    this.lines.splice(0, excess);
  }
}

/** Moves the cursor within the writer's own rows. */
function move(writer, down, column = writer.x) {
  writer.y = Math.min(Math.max(0, writer.y + down), writer.rows.length);
  const widest = Math.max(MAX_COLUMN, writer.rows[writer.y]?.width ?? 0);
  [writer.x, writer.returned] = [Math.min(Math.max(0, column), widest), false];
}

function hide(line, hidden) {
  if (hidden !== Boolean(line.hidden)) [line.hidden, line.changed] = [hidden, true];
}

/** The runs between two columns. */
function slice(runs, start, end) {
  const kept = [];
  for (const { text, style } of runs) {
    if (end <= 0) break;
    const letters = [...text];
    kept.push({ text: letters.slice(Math.max(0, start), end).join(""), style });
    [start, end] = [start - letters.length, end - letters.length];
  }
  return kept;
}

/** Applies an SGR sequence. Backgrounds are left out, and colours lightened, so all is legible. */
function restyle(before, sequence) {
  let style = { ...before };
  const codes = sequence.split(/[;:]+/).map(Number);
  while (codes.length) {
    const code = codes.shift();
    if (code === 0) style = {};
    else if (code === 1) style.fontWeight = "bold";
    else if (code === 3) style.fontStyle = "italic";
    else if (code === 4) style.textDecoration = "underline";
    else if (code === 22) delete style.fontWeight;
    else if (code === 23) delete style.fontStyle;
    else if (code === 24) delete style.textDecoration;
    else if (code === 39) delete style.color;
    else if (/^[39][0-7]$/.test(code)) style.color = `#${PALETTE[code % 10]}`;
    else if (code === 38) style.color = extendedColour(codes);
    else if (code === 48 || code === 58) extendedColour(codes);
  }
  return Object.keys(style).length ? style : PLAIN;
}

function extendedColour(codes) {
  const lighten = (rgb) => `rgb(${rgb.map((part) => 105 + Math.min(part, 255) * 0.58)})`;
  if (codes.shift() === 2) return lighten(codes.splice(0, 3));
  const index = codes.shift();
  if (index < 16) return `#${PALETTE[index % 8]}`;
  if (index > 231) return lighten(Array(3).fill((index - 231) * 10));
  return lighten([36, 6, 1].map((step) => (Math.floor((index - 16) / step) % 6) * 51));
}

// Turns programs' output into a bounded list of coloured lines.

export const MOST_LINES = 5000;
const MOST_WEIGHT = 1_000_000; // characters, over all lines
const RUN_WEIGHT = 40; // a change of colour costs an element
const LINE_WEIGHT = 20_000; // a longer line continues on the next

// Text, a control sequence, a title or link, a short escape, or one control character.
const TOKEN =
  /([^\0-\x08\n-\x1f\x7f]{1,4000})|\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[^]/gu;
const UNFINISHED = /\x1b(?:\[[0-?]{0,64}[ -/]?|\][^\x07\x1b\n]{0,2048}\x1b?|[ -/])?$/;
const PALETTE = "8b98a5 ff8b84 7ad98f e8c468 7db9ff d9a6ff 62d3de dbe3ea".split(" ");
const PLAIN = {};

export class Terminal {
  /** Each has `source`, `runs` of `{text, style}`, and `changed`, which its reader clears. */
  lines = [];
  trimmed = false;
  #weight = 0;
  #writers = new Map();

  /** Chunks may end anywhere. Each `source` has its own unfinished line and colour. */
  write(source, bytes) {
    if (!this.#writers.has(source)) {
      this.#writers.set(source, { source, decoder: new TextDecoder(), rest: "", style: PLAIN });
    }
    const writer = this.#writers.get(source);
    const text = writer.rest + writer.decoder.decode(bytes, { stream: true });
    writer.rest = UNFINISHED.exec(text)?.[0] ?? "";
    const whole = text.slice(0, text.length - writer.rest.length);
    for (const [token, printable, codes, command] of whole.matchAll(TOKEN)) {
      if (printable) this.#print(writer, printable);
      else if (token === "\n") this.#endLine(writer);
      else if (token === "\r" || command === "G") writer.returned = true;
      else if (token === "\b") this.#backspace(writer.line);
      else if (command === "m") writer.style = restyle(writer.style, codes);
      else if (command === "K" && (writer.returned || codes === "2")) this.#clear(writer.line);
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

  #open(writer) {
    if (!writer.line || writer.line.gone || writer.line.weight > LINE_WEIGHT) {
      writer.line = { source: writer.source, runs: [], weight: 0, changed: true };
      this.lines.push(writer.line);
    }
    return writer.line;
  }

  #print(writer, text) {
    if (writer.returned) this.#clear(writer.line);
    writer.returned = false;
    const line = this.#open(writer);
    const last = line.runs.at(-1);
    if (last?.style === writer.style) last.text += text;
    else line.runs.push({ text, style: writer.style });
    this.#grow(line, text.length + (last?.style === writer.style ? 0 : RUN_WEIGHT));
  }

  #endLine(writer) {
    if (!writer.line) this.#open(writer);
    writer.line = null;
    writer.returned = false;
  }

  #backspace(line) {
    const last = line?.runs.at(-1);
    if (!last) return;
    last.text = last.text.slice(0, -1);
    if (!last.text) line.runs.pop();
    this.#grow(line, last.text ? -1 : -1 - RUN_WEIGHT);
  }

  #clear(line) {
    if (!line) return;
    line.runs = [];
    this.#grow(line, -line.weight);
  }

  #grow(line, weight) {
    line.changed = true;
    line.weight += weight;
    if (!line.gone) this.#weight += weight;
  }

  #trim() {
    let excess = 0;
    while (this.lines.length - excess > MOST_LINES || this.#weight > MOST_WEIGHT) {
      const line = this.lines[excess++];
      this.#weight -= line.weight;
      line.gone = this.trimmed = true;
    }
    this.lines.splice(0, excess);
  }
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

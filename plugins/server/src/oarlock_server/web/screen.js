// One process's screen. xterm.js interprets its output; this reads the rows back as coloured text.

const SIZE = { cols: 1000, rows: 100, scrollback: 1 }; // a cursor can go no further
const OPTIONS = { ...SIZE, convertEol: true, allowProposedApi: true, logLevel: "off" };
const PALETTE = "8b98a5 ff8b84 7ad98f e8c468 7db9ff d9a6ff 62d3de dbe3ea".split(" ");

// What may mean something else once the next chunk has come.
const UNFINISHED = /(?:\r(?:\x1b\[[\d;]{0,32}m){0,8})?(?:\x1b(?:\[[\d;]{0,32})?)?$/;
const REDRAW = /\r(?=(?:\x1b\[[\d;]{0,32}m){0,8}[^\0-\x1f])/g;
const JUMP = /\x1b\[[\d;]{0,32}[Hf]/g;

export class Screen {
  #xterm;
  #decoder = new TextDecoder();
  #rest = "";
  #height = 0; // rows that the cursor has reached; reading the others would waste time

  /** `leave(row)` is given each row as it scrolls off the top. */
  constructor(Xterm, leave) {
    this.#xterm = new Xterm(OPTIONS);
    keepHistory(this.#xterm);
    this.#xterm.onScroll(() => leave(this.#row(-1)));
    const { parser } = this.#xterm;
    const goingUp = () => void this.#measure();
    for (const final of "AFu") parser.registerCsiHandler({ final }, goingUp);
    for (const final of "8M") parser.registerEscHandler({ final }, goingUp);
  }

  /** Chunks may end anywhere. */
  write(bytes) {
    const text = this.#rest + this.#decoder.decode(bytes, { stream: true });
    this.#rest = UNFINISHED.exec(text.slice(-400))[0];
    const logged = text
      .slice(0, text.length - this.#rest.length)
      .replace(/[\x0e\x80-\x9f]/g, "") // in a log these are stray bytes, not commands
      .replace(REDRAW, "\r\x1b[K") // text after a return replaces the line, as in `oarlock logs`
      .replace(JUMP, "\n")
      .replaceAll("\n", "\x18\n"); // cancels a broken sequence, which would hide all that follows
    return new Promise((resolve) => this.#xterm.write(logged, resolve));
  }

  /** From the top, without the empty ones from the cursor down. */
  rows() {
    const rows = Array.from({ length: this.#measure() }, (_, y) => this.#row(y));
    const used = rows.findLastIndex(({ runs }) => runs.some(({ text }) => text.trim())) + 1;
    return rows.slice(0, Math.max(used, this.#xterm.buffer.active.cursorY));
  }

  close() {
    this.#xterm.dispose();
  }

  #measure() {
    return (this.#height = Math.max(this.#height, this.#xterm.buffer.active.cursorY + 1));
  }

  /** `runs` has `{text, style}`. A row that is `wrapped` continues the one above. */
  #row(y) {
    const buffer = this.#xterm.buffer.active;
    const [line, cell, runs] = [buffer.getLine(buffer.baseY + y), buffer.getNullCell(), []];
    let left = line.translateToString(true).length;
    for (let x = 0, before; left > 0 && line.getCell(x, cell); x += cell.getWidth() || 1) {
      const text = cell.getChars() || " ";
      const look = lookOf(cell);
      if (look === before) runs.at(-1).text += text;
      else runs.push({ text, style: styleOf(cell) });
      [before, left] = [look, left - text.length];
    }
    return { runs, wrapped: line.isWrapped };
  }
}

/** Turns off what would wipe or garble a log, or take long: clearing, scrolling, modes and links. */
function keepHistory({ parser, buffer }) {
  const ignore = () => true;
  for (const final of "HILMSTZbdfhlr") parser.registerCsiHandler({ final }, ignore);
  for (const final of "Jhl") parser.registerCsiHandler({ prefix: "?", final }, ignore);
  for (const [intermediates, final] of [" @", " A", "'}", "'~"]) {
    parser.registerCsiHandler({ intermediates, final }, ignore);
  }
  parser.registerCsiHandler({ final: "J" }, ([part]) => part > 0);
  for (const final of "cno") parser.registerEscHandler({ final }, ignore);
  for (const [intermediates, final] of ["#8", "(0"]) {
    parser.registerEscHandler({ intermediates, final }, ignore);
  }
  parser.registerEscHandler({ final: "M" }, () => buffer.active.cursorY === 0);
  for (const code of [0, 1, 2, 8, 52]) parser.registerOscHandler(code, ignore);
}

/** A number that differs between cells whose styles do. */
const lookOf = (cell) =>
  (cell.getFgColorMode() + cell.getFgColor()) * 8 +
  (cell.isBold() ? 4 : 0) +
  (cell.isItalic() ? 2 : 0) +
  (cell.isUnderline() ? 1 : 0);

/** Backgrounds are left out, and colours lightened, so that all is legible. */
function styleOf(cell) {
  const style = {};
  if (cell.isBold()) style.fontWeight = "bold";
  if (cell.isItalic()) style.fontStyle = "italic";
  if (cell.isUnderline()) style.textDecoration = "underline";
  if (!cell.isFgDefault()) style.color = colourOf(cell.getFgColor(), cell.isFgRGB());
  return style;
}

function colourOf(number, isRgb) {
  const lighten = (rgb) => `rgb(${rgb.map((part) => 105 + part * 0.58)})`;
  if (isRgb) return lighten([16, 8, 0].map((shift) => (number >> shift) & 255));
  if (number < 16) return `#${PALETTE[number % 8]}`;
  if (number > 231) return lighten(Array(3).fill((number - 231) * 10));
  return lighten([36, 6, 1].map((step) => (Math.floor((number - 16) / step) % 6) * 51));
}

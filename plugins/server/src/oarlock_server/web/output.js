// Paints replicas' output into a box, as text that can be selected, searched and read aloud.

import { sleep } from "./api.js";
import { h, patch } from "./dom.js";
import { count, sentence } from "./format.js";
import { loadXterm } from "./libraries.js";
import { Transcript } from "./transcript.js";

const PAINT_MS = 100;
const RETRY_MS = 3000;
const MAX_BACKLOG = 1 << 24; // characters that have come, and are not yet painted

/**
 * Returns `print(chunks)`, for the chunks of a log stream, and `blame(replica)`, to mark its lines.
 * `painted` is told whether lines have been dropped.
 */
export function printer(box, { signal, jump = h("button"), labelled = false, painted }) {
  const change = keepAtEnd(box, jump, signal);
  const hues = new Map();
  let [backlog, waiting] = [[], 0];
  let transcript, attempt, blamed, busy, skipped;

  function print(chunks) {
    backlog.push(...chunks);
    waiting += chunks.reduce((sum, { text }) => sum + text.length, 0);
    while (waiting > MAX_BACKLOG) {
      waiting -= backlog.shift().text.length;
      skipped = true;
    }
    if (!busy) work();
  }

  async function work() {
    busy = true;
    while (backlog.length && !signal.aborted) {
      transcript ??= await loadXterm().then((Xterm) => new Transcript(Xterm), unavailable);
      if (!transcript) continue;
      const chunks = backlog;
      [backlog, waiting] = [[], 0];
      await interpret(chunks);
      change(paint);
      await sleep(PAINT_MS);
    }
    busy = false;
  }

  function unavailable(error) {
    box.dataset.problem = `${sentence(error.message)}. Trying again…`;
    return sleep(RETRY_MS);
  }

  async function interpret(chunks) {
    const unwritten = new Map();
    async function flush() {
      const joined = [...unwritten].map(([replica, parts]) => [replica, concatenate(parts)]);
      unwritten.clear();
      await Promise.all(joined.map(([replica, bytes]) => transcript.write(replica, bytes)));
    }
    for (const { replica, attempt: number, dropped, text, data } of chunks) {
      if (attempt && number !== attempt) {
        await flush();
        transcript.restart();
        transcript.note(`Attempt ${number}`);
      }
      attempt = number;
      if (dropped) {
        await flush();
        transcript.note(`${count(dropped, "byte")} of ${replica} were dropped`);
      }
      if (!unwritten.has(replica)) unwritten.set(replica, []);
      const bytes = data && Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
      unwritten.get(replica).push(bytes || new TextEncoder().encode(text));
    }
    await flush();
  }

  function label(source) {
    if (!hues.has(source)) hues.set(source, 50 + ((140 + hues.size * 67) % 250)); // red is for blame
    return h("span.source", { style: { color: `hsl(${hues.get(source)} 55% 72%)` } }, `${source} `);
  }

  const mark = ({ element, source }) => element.classList.toggle("blamed", source === blamed);

  function paint() {
    for (const line of transcript.changed) {
      if (!transcript.lines.has(line)) {
        line.element.remove();
        continue;
      }
      line.element ??= box.appendChild(h(line.source ? "p" : "p.note"));
      line.element.hidden = line.hidden;
      mark(line);
      const runs = line.runs.map(({ text, style }) => h("span", { style }, text));
      patch(line.element, labelled && line.source && label(line.source), runs);
    }
    transcript.changed.clear();
    painted?.(transcript.trimmed || skipped);
  }

  function blame(replica) {
    if (!labelled || replica === blamed) return;
    blamed = replica;
    for (const line of transcript?.lines ?? []) if (line.element) mark(line);
  }

  return { print, blame };
}

function concatenate(parts) {
  const bytes = new Uint8Array(parts.reduce((sum, { length }) => sum + length, 0));
  parts.reduce((at, part) => (bytes.set(part, at), at + part.length), 0);
  return bytes;
}

/** Returns what makes a change to `box`. It stays at its end, unless the reader has left that. */
function keepAtEnd(box, jump, signal) {
  let [pinned, top, width] = [true, 0, 0];
  const atEnd = () => box.scrollHeight - box.scrollTop - box.clientHeight < 24;

  function look() {
    const leftIt = box.scrollTop < top && box.clientWidth === width; // rewrapping scrolls too
    pinned = atEnd() || (pinned && !leftIt);
    top = box.scrollTop;
    jump.hidden = atEnd();
  }

  function change(edit) {
    look();
    edit?.();
    const selection = getSelection();
    const reading = !selection.isCollapsed && box.contains(selection.anchorNode);
    if (pinned && !reading) box.scrollTop = box.scrollHeight;
    [top, width] = [box.scrollTop, box.clientWidth];
    look();
  }

  box.onscroll = look;
  jump.onclick = () => {
    getSelection().removeAllRanges();
    box.scrollTop = box.scrollHeight;
    box.focus();
  };
  addEventListener("resize", () => change(), { signal });
  return change;
}

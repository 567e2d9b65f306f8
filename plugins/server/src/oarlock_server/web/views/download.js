// Saves one of a job's files. It passes through this tab's memory, as only a script can send the
// token without putting it in an address.

import { send } from "../api.js";
import { h } from "../dom.js";

export const MAX_BYTES = 512 * 2 ** 20;
const BLOCK = 512;
const MAX_HEADER_BYTES = 2 ** 16;

export class TooLargeError extends Error {}

/** Returns its size. `tell(done, whole)` is called as it arrives. */
export async function download(job, path, signal, tell) {
  const response = await send(`jobs/${job}/files`, { path }, { signal });
  const reader = response.body.getReader();
  const pieces = [];
  let [received, member] = [0, null];
  for (let part; !(part = await reader.read().catch(cutShort)).done; ) {
    pieces.push(part.value);
    received += part.value.length;
    try {
      member ??= firstFile(await new Blob(pieces).slice(0, MAX_HEADER_BYTES).arrayBuffer());
      if (received > MAX_BYTES + 2 * MAX_HEADER_BYTES) throw new TooLargeError();
    } catch (error) {
      await reader.cancel();
      throw error;
    }
    if (member) tell(Math.min(member.size, received - member.start), member.size);
  }
  // A whole tar ends with two empty blocks.
  if (!member || received < member.start + member.size + 2 * BLOCK) cutShort();
  // With this type a browser never shows it, whatever the job wrote.
  const type = "application/octet-stream";
  const file = new Blob(pieces).slice(member.start, member.start + member.size, type);
  const href = URL.createObjectURL(file);
  h("a", { href, download: path.split("/").at(-1) }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return member.size;
}

function cutShort() {
  throw new Error("it was cut short on its way; try again");
}

/** Where the content of a tar's one file is, or null if its header has not all come. */
function firstFile(buffer) {
  const field = (from, length) => new TextDecoder("latin1").decode(buffer.slice(from, from + length));
  for (let at = 0; at + BLOCK <= buffer.byteLength; ) {
    const [size, type] = [parseInt(field(at + 124, 12), 8), field(at + 156, 1)];
    // From 8 GiB on, a size is not octal, or is in an extended header.
    if (!(size <= MAX_BYTES)) throw new TooLargeError();
    if (type === "0") return { start: at + BLOCK, size };
    if (!"xL".includes(type)) throw new Error("it is not a file any more");
    if (/(^|\n)\d+ size=/.test(field(at + BLOCK, size))) throw new TooLargeError();
    at += BLOCK * (1 + Math.ceil(size / BLOCK)); // a header that only has a long name or a time
  }
  return null;
}

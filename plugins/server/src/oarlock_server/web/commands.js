// A job's commands, as a person would type them.

const BRIEF = 70; // characters

const quoted = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
const typed = (command) => (Array.isArray(command) ? command.map(quoted).join(" ") : command);

/** `[role, command]`, for the roles that have one. */
export const commands = (job) =>
  Object.entries(job.commands)
    .filter(([, command]) => command)
    .map(([role, command]) => [role, typed(command)]);

/** All of them on one line. */
export function commandLine(job) {
  const all = commands(job);
  const texts = new Set(all.map(([, command]) => command));
  const line = texts.size > 1 ? all.map((pair) => pair.join(": ")).join("; ") : [...texts].join("");
  return line.trim().replace(/\s+/g, " ");
}

/** By job id. A long command keeps its start, and the words in which similar ones differ. */
export function briefCommands(jobs) {
  const lines = new Map();
  for (const line of new Set(jobs.map(commandLine))) {
    const words = line.split(/(?<=[ ,])/);
    // A value counts with the word before it, so that `--seed 1` differs from `--epochs 1`.
    const keys = words.map((word, n) => `${isFlag(word) ? "" : words[n - 1]}${word.trim()}`);
    lines.set(line, { line, words, keys, has: new Set(keys) });
  }
  const all = [...lines.values()];
  for (const one of all) one.brief = one.line.length > BRIEF ? shorten(one, all) : one.line;
  return new Map(jobs.map((job) => [job.id, lines.get(commandLine(job)).brief]));
}

const isFlag = (word) => /^--?[a-z]|=/i.test(word);

function shorten({ words, keys }, all) {
  const shared = (other) => keys.filter((key) => other.has.has(key)).length;
  const similar = all.filter((other) => shared(other) * 2 > keys.length);
  const differs = keys.map((key) => similar.some((other) => !other.has.has(key)));
  const kept = words.map((word, n) => differs[n] || (differs[n + 1] && !isFlag(words[n + 1])));
  let room = BRIEF - words.filter((_, n) => kept[n]).join("").length;
  for (let n = 0; n < words.length && (kept[n] || words[n].length <= room); n++) {
    if (!kept[n]) [kept[n], room] = [true, room - words[n].length];
  }
  if (!kept.includes(true)) return `${words[0].slice(0, BRIEF)}…`;
  const gap = (n) => (n === 0 || kept[n - 1] ? "… " : "");
  return words
    .map((word, n) => (kept[n] ? word : gap(n)))
    .join("")
    .trim();
}

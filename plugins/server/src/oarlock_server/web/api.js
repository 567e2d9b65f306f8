// Requests and event streams, with the token.

const RETRY_MS = 1000;
const SILENCE_MS = 35_000; // three missed heartbeats
const SLOW_MS = 2000; // until a request is slow enough to ask whether the server answers at all
const PROBE_MS = 3000;
let skew = 0;
let probing = false;

/** Tells of `refused` (the token), `offline` and `online`. */
export const connection = new EventTarget();
const tell = (news) => connection.dispatchEvent(new Event(news));

export const token = {
  get: () => sessionStorage.getItem("oarlock-token"),
  set: (secret) => sessionStorage.setItem("oarlock-token", secret),
  forget: () => sessionStorage.clear(), // with what the user searched for
};

/** In seconds, by the server's clock. */
export const now = () => (Date.now() + skew) / 1000;

/** A `status` of 0 means that the server did not answer. */
export class ApiError extends Error {
  constructor(status, { message, field } = { message: "the server cannot be reached" }) {
    super(field ? `${field}: ${message}` : message);
    this.status = status;
  }

  get passing() {
    return this.status === 0 || this.status >= 500;
  }
}

/** `?a=1&b=2&b=3`, without the values that are empty. */
export function queryString(query) {
  const pairs = Object.entries(query).flatMap(([key, all]) => [all].flat().map((v) => [key, v]));
  const text = String(new URLSearchParams(pairs.filter(([, value]) => value)));
  return text && `?${text}`;
}

/** The response, whose body is yet to be read. */
export async function send(path, query, { secret = token.get(), headers, ...options }) {
  if (secret === null) throw new ApiError(401, { message: "signed out" }); // during a load
  // A header holds bytes.
  const authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(secret))}`;
  const response = await fetch(`api/v1/${path}${queryString(query)}`, {
    ...options,
    headers: { ...headers, authorization },
  });
  const offset = Date.parse(response.headers.get("date")) - Date.now();
  skew = Math.abs(offset) > 5000 ? offset : 0;
  if (response.ok) return response;
  const { error } = await response.json(); // a proxy's own error page throws here
  if (response.status === 401 && secret === token.get()) tell("refused");
  throw new ApiError(response.status, error);
}

/** Tells a server that hangs from one request that takes long, such as to a distant cluster. */
async function probe() {
  if (probing) return;
  probing = true;
  const timer = setTimeout(() => tell("offline"), PROBE_MS);
  await request("queues").catch(() => {});
  clearTimeout(timer);
  probing = false;
}

export async function request(path, query = {}, options = {}) {
  const slow = setInterval(probe, SLOW_MS);
  try {
    const response = await send(path, query, { signal: AbortSignal.timeout(60_000), ...options });
    const body = await response.json();
    tell("online");
    return body;
  } catch (error) {
    tell(error.status ? "online" : "offline");
    throw error.status ? error : new ApiError(0);
  } finally {
    clearInterval(slow);
  }
}

export function post(path, body) {
  const headers = { "content-type": "application/json" };
  return request(path, {}, { method: "POST", headers, body: JSON.stringify(body) });
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Calls `receive(kind, data)` for each message, and with the kinds `open` and `lost`.
 * It resumes where it was cut, until `end`, a lasting `error` or the signal.
 */
export async function stream(path, query, signal, receive) {
  const headers = {};
  while (!signal.aborted) {
    try {
      // A browser allows six connections to a host, so a hidden tab holds none.
      for await (const message of document.hidden ? [] : messages(path, query, headers, signal)) {
        if (signal.aborted) return;
        if (message.id) headers["last-event-id"] = message.id;
        const data = JSON.parse(message.data);
        if (message.event === "error") {
          throw new ApiError(data.error.code === "unavailable" ? 503 : 400, data.error);
        }
        receive(message.event, data);
        if (message.event === "end") return;
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error.status && !error.passing) return receive("error", error);
      receive("lost", error);
    }
    await sleep(RETRY_MS);
  }
}

async function* messages(path, query, headers, signal) {
  const line = new AbortController();
  const cut = () => line.abort();
  signal.addEventListener("abort", cut, { signal: line.signal });
  document.addEventListener("visibilitychange", cut, { signal: line.signal });
  let watchdog = setTimeout(cut, SILENCE_MS);
  try {
    const response = await send(path, query, { headers, signal: line.signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    yield { event: "open", data: "{}" };
    for (let rest = "", part; !(part = await reader.read()).done;) {
      clearTimeout(watchdog);
      watchdog = setTimeout(cut, SILENCE_MS);
      const blocks = (rest + part.value).split("\n\n");
      rest = blocks.pop();
      for (const block of blocks.filter((text) => text !== ":")) {
        yield Object.fromEntries(block.split("\n").map((text) => text.split(/: (.*)/s, 2)));
      }
    }
  } finally {
    clearTimeout(watchdog);
    cut();
  }
}

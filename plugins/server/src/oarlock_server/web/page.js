// One visit to a view: its address, its element, and the loop that keeps it up to date.

import { ApiError, queryString, sleep, stream } from "./api.js";
import { h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { callout, empty } from "./parts.js";

const POLL_MS = 3000; // a waiting reason or a replica can change with no event
const PAUSE_MS = 300; // between loads, however many events come

export const address = (path, query = {}) =>
  `#/${path.map(encodeURIComponent).join("/")}${queryString(query)}`;

// Where a list was left: its address, its scroll position and the link that had the focus.
const placeIn = (section) => JSON.parse(sessionStorage.getItem(`oarlock-list-${section}`));

/** The address of a list as it was last seen, such as `backTo("jobs")` for a breadcrumb. */
export const backTo = (section) => placeIn(section)?.address ?? address([section]);

export class Page {
  root = h("div.page");
  #closing = new AbortController();
  signal = this.#closing.signal;
  #stale = true;
  #wake = () => {};
  #onshown = () => {};
  /** Called when the query changes. */
  onquery = () => {};

  constructor(path, query, user) {
    Object.assign(this, { path, query, user });
  }

  close() {
    this.#closing.abort();
    this.#wake();
  }

  /** As a list is left. */
  rememberPlace() {
    const link = document.activeElement?.getAttribute("href");
    const place = { address: this.link({}), top: scrollY, link };
    sessionStorage.setItem(`oarlock-list-${this.path[0]}`, JSON.stringify(place));
  }

  /** Once the list is drawn, and if it is the same list. */
  restorePlace() {
    const place = placeIn(this.path[0]);
    this.#onshown = () => {
      this.#onshown = () => {};
      if (place?.address !== this.link({})) return;
      const link = [...this.root.querySelectorAll("a")].find((one) => one.hash === place.link);
      if (document.activeElement?.matches("h1")) link?.focus({ preventScroll: true });
      scrollTo(0, place.top);
    };
  }

  set title(text) {
    document.title = `${text} · Oarlock`;
  }

  get(name) {
    return this.query.get(name) ?? "";
  }

  /** This page's address, with some of its query changed. */
  link(changes) {
    const kept = [...this.query.keys()].map((key) => [key, this.query.getAll(key)]);
    return address(this.path, { ...Object.fromEntries(kept), ...changes });
  }

  /** `replace` adds nothing to the browser's history: it is for typing. */
  go(changes, { replace = false } = {}) {
    history[replace ? "replaceState" : "pushState"](null, "", this.link(changes));
    dispatchEvent(new Event("hashchange"));
  }

  setQuery(query) {
    this.query = query;
    this.onquery();
    this.refresh();
  }

  refresh() {
    this.#stale = true;
    this.#wake();
  }

  refreshOnEvents() {
    stream("events/stream", {}, this.signal, (kind) => kind !== "open" && this.refresh());
  }

  /** Keeps `render(await load())` in `region`. After a passing error, the last data stays. */
  async live(region, load, render) {
    let shown, error;
    const draw = (this.draw = () => {
      const usable = shown && (!error || (error.passing && shown.query === this.query));
      if (usable) patch(region, error?.status > 0 && outdated(error), render(shown.data));
      else patch(region, error ? this.#failure(error) : h("p.loading", "Loading…"));
      if (usable) this.#onshown();
    });
    document.addEventListener("visibilitychange", () => this.refresh(), { signal: this.signal });
    draw();
    for (let loadedAt = 0; !this.signal.aborted;) {
      const due = Date.now() - loadedAt > POLL_MS && (!error || error.passing);
      const { query } = this;
      if ((this.#stale || due) && !document.hidden) {
        this.#stale = false;
        const result = await load().then(
          (data) => ({ data }),
          (problem) => ({ problem }),
        );
        if (this.signal.aborted) return;
        if (query !== this.query) continue;
        [error, loadedAt] = [result.problem, Date.now()];
        if (!error) shown = { data: result.data, query };
        else if (!(error instanceof ApiError)) reportError(error);
      }
      draw(); // durations tick between loads
      await sleep(PAUSE_MS);
      if (this.#stale && !document.hidden) continue;
      await new Promise((resolve) => setTimeout((this.#wake = resolve), 1000 - PAUSE_MS));
    }
  }

  #failure(error) {
    const retry = h("button", { type: "button", onclick: () => this.refresh() }, "Try again");
    const title = error.status === 404 ? "Not found" : "This cannot be shown";
    return h("div.failure", { role: "alert" }, empty(title, sentence(error.message), retry));
  }
}

const outdated = (error) => callout("warn", "This may be out of date", sentence(error.message));

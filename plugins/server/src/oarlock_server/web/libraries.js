// Loads other projects' scripts on first use. The server has them from installed Python packages.

function script(name) {
  return new Promise((onload, reject) => {
    const element = Object.assign(document.createElement("script"), { onload });
    element.src = new URL(`lib/${name}`, import.meta.url);
    element.onerror = () => {
      element.remove();
      reject(new Error(`${name} could not be loaded from the server`));
    };
    document.head.append(element);
  });
}

/** After a failure, the next call tries again. */
function once(load) {
  let loading;
  return () =>
    (loading ??= load().catch((error) => {
      loading = undefined;
      throw error;
    }));
}

export const loadPlotly = once(async () => {
  // It adds inline styles for maps, which we do not draw and the content security policy refuses.
  const { head } = document;
  head.appendChild = (node) => (node.matches("style") && node.textContent) || head.append(node);
  await script("plotly.js").finally(() => delete head.appendChild);
  return globalThis.Plotly;
});

/**
 * The `Terminal` class of xterm.js. Its bundle exports only a Vue component, so this sets one up
 * without Vue, and takes the class from the terminal that the component hands to an add-on.
 */
export const loadXterm = once(async () => {
  const nothing = () => {};
  globalThis.Vue = { ref: nothing, watch: nothing, onMounted: nothing, onBeforeUnmount: nothing };
  await script("xterm.js").finally(() => delete globalThis.Vue);
  let terminal;
  const set = (given) => (terminal = given);
  Object.defineProperty(Object.prototype, "_terminal", { set, configurable: true });
  try {
    const component = (_, { setup }) => setup({ listen: [] }, { expose: nothing });
    globalThis.trame_xterm.install({ component });
  } finally {
    delete Object.prototype._terminal;
  }
  terminal.dispose();
  return terminal.constructor;
});

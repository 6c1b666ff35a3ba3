// What the browser keeps. Each tab has its own copy, and a new tab starts from the one that was changed last.

const KEY = `mkml ${location.pathname}`;
let lastSaved = null;

// Null if nothing was saved.
export function load() {
  try {
    return JSON.parse(sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY));
  } catch {
    return null;
  }
}

export function save(saved) {
  const json = JSON.stringify(saved);
  if (json === lastSaved) return;
  sessionStorage.setItem(KEY, json);
  // A tab's first save holds only what it has loaded, which may be stale by now.
  if (lastSaved !== null) localStorage.setItem(KEY, json);
  lastSaved = json;
}

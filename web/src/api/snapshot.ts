const embedded = document.getElementById("snapshot")?.textContent;

/** In a saved report or a notebook there is no server, and these answers stand in for it. */
export const snapshot: Record<string, unknown> | null = embedded ? JSON.parse(embedded) : null;

import { useEffect, useState } from "preact/hooks";
import { recall, remember } from "./storage";

export type Theme = "light" | "dark";

const system = matchMedia("(prefers-color-scheme: dark)");
const listeners = new Set<(theme: Theme) => void>();
let chosen = recall("theme");

const current = (): Theme => ((chosen ? chosen === "dark" : system.matches) ? "dark" : "light");

function apply(): void {
  document.documentElement.dataset.theme = current();
  listeners.forEach((listener) => listener(current()));
}

system.addEventListener("change", apply);
apply();

export function chooseTheme(theme: Theme): void {
  remember("theme", (chosen = theme));
  apply();
}

/** What draws on a canvas depends on this, to draw again. */
export function useTheme(): Theme {
  const [theme, setTheme] = useState(current);
  useEffect(() => {
    listeners.add(setTheme);
    return () => void listeners.delete(setTheme);
  }, []);
  return theme;
}

/** A token's present value, such as `cssToken("ink")`, for a canvas. */
export function cssToken(name: string): string {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

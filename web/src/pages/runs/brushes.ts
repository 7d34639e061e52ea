// A brush is a filter on one axis. The address holds it in the JSON form that the server reads.
import { setParams } from "../../routing";
import { formatValue, shortName } from "./fields";

export type Limits = { in: unknown[] } | { ge: number; le: number };

export function readBrush(text: string): [field: string, limits: Limits] | undefined {
  try {
    const [field, limits] = Object.entries(JSON.parse(text))[0] as [string, Record<string, unknown>];
    const isWhole = Array.isArray(limits.in) || (typeof limits.ge === "number" && typeof limits.le === "number");
    return isWhole ? [field, limits as Limits] : undefined;
  } catch {
    return undefined;
  }
}

export function setBrush(brushes: string[], field: string, limits?: Limits): void {
  const others = brushes.filter((text) => readBrush(text)?.[0] !== field);
  setParams({ brush: limits ? [...others, JSON.stringify({ [field]: limits })] : others, page: null }, "push");
}

export function describeBrush(text: string): string {
  const [field, limits] = readBrush(text) ?? [];
  if (!field || !limits) return text;
  return "in" in limits
    ? `${shortName(field)} in ${limits.in.map((value) => formatValue(value)).join(", ")}`
    : `${formatValue(limits.ge)} ≤ ${shortName(field)} ≤ ${formatValue(limits.le)}`;
}

type Value = string | number | boolean;
export type Params = Record<string, Value | Value[] | null | undefined>;

/** With its "?", or empty. A list repeats its key, and a missing value is left out. */
export function toQuery(params: Params = {}): string {
  const query = new URLSearchParams();
  for (const [key, value] of Object.entries(params)) {
    for (const each of [value ?? []].flat()) query.append(key, String(each));
  }
  const text = query.toString().replace(/%2F/g, "/").replace(/%3A/g, ":");
  return text && `?${text}`;
}

// A sandboxed frame, or a browser set to keep nothing, throws at any use of storage.

export function recall(key: string): string | null {
  try {
    return localStorage.getItem(`traindbg ${key}`);
  } catch {
    return null;
  }
}

export function remember(key: string, value: string): boolean {
  try {
    localStorage.setItem(`traindbg ${key}`, value);
    return true;
  } catch {
    return false;
  }
}

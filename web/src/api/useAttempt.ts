import { useState } from "preact/hooks";

/** For what a click sends to the server: whether it is on its way, and why the last one failed. */
export function useAttempt() {
  const [state, setState] = useState<{ busy: boolean; error?: string }>({ busy: false });
  const attempt = async (work: () => Promise<unknown>) => {
    setState({ busy: true });
    try {
      await work();
      setState({ busy: false });
    } catch (caught) {
      setState({ busy: false, error: (caught as Error).message });
    }
  };
  return { ...state, attempt };
}

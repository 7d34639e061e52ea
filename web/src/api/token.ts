// The token moves from the address into storage, so that a view's link can be copied without it.
import { recall, remember } from "../storage";

const KEY = `token ${location.pathname}`;
const fromAddress = new URLSearchParams(location.search).get("token");

export const token = fromAddress ?? recall(KEY) ?? "";

if (fromAddress && remember(KEY, fromAddress)) history.replaceState(null, "", location.pathname + location.hash);

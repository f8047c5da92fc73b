import { noAnswer, refusal } from "./error";
import { isLoopback, storeToken } from "./token";

const PREFIX = "#code=";

export function hasLinkCode(): boolean {
  return isLoopback && location.hash.startsWith(PREFIX);
}

/** Takes the one-time code out of the address, and exchanges it for a token. It gives the refusal, if any. */
export async function redeemLink(): Promise<Error | null> {
  if (!hasLinkCode()) return null;
  const code = location.hash.slice(PREFIX.length);
  history.replaceState(null, "", "/");
  try {
    const response = await fetch("/console/session", {
      method: "POST",
      headers: { Authorization: `Bearer ${code}` },
    });
    const body: unknown = await response.json();
    if (!response.ok) return refusal(response.status, body);
    storeToken((body as { token: string }).token);
    return null;
  } catch {
    return noAnswer();
  }
}

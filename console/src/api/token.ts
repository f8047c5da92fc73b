// The token is never a cookie, since a browser would send that to every port of the host.

const KEY = "vgpuctl-token";

/** `vgpuctl console` serves HTTP, and the daemon's listener only HTTPS. */
export const isLoopback = location.protocol === "http:";

/** A link's token ends with its console, so tabs may share it. A client's lasts, so it goes with its tab. */
const storage = isLoopback ? localStorage : sessionStorage;

export function storedToken(): string | null {
  return storage.getItem(KEY);
}

export function storeToken(token: string) {
  storage.setItem(KEY, token);
}

export function signOut() {
  storage.removeItem(KEY);
  location.reload();
}

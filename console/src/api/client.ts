import createClient from "openapi-fetch";
import { noAnswer, refusal } from "./error";
import type { paths } from "./schema";
import { storedToken } from "./token";

/** The daemon gives up on a read after 15 s. */
const TIMEOUT_MS = 20_000;

export const api = createClient<paths>({
  baseUrl: location.origin,
  fetch(request) {
    const token = storedToken();
    if (token && !request.headers.has("Authorization"))
      request.headers.set("Authorization", `Bearer ${token}`);
    return fetch(request, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  },
});

interface Answer<T> {
  data?: T;
  error?: unknown;
  response: Response;
}

/** Gives a call's document, or throws an `ApiError`. */
export async function documentOf<T>(call: Promise<Answer<T>>): Promise<T> {
  const { data, error, response } = await call.catch(() => {
    throw noAnswer();
  });
  if (data === undefined) throw refusal(response.status, error);
  return data;
}

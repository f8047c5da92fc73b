import { ApiError } from "./error";

/** These are the keys of the calls that may have been carried out without an answer, by what they asked for. */
const unanswered = new Map<string, string>();

function isRefusal(error: unknown): boolean {
  return error instanceof ApiError && error.status >= 400 && error.status < 500;
}

/** Makes a call under the key that the same call has had, until it gets an answer. So nothing is done twice. */
export async function withIdempotencyKey<T>(
  what: unknown,
  call: (header: { "Idempotency-Key": string }) => Promise<T>,
): Promise<T> {
  const name = JSON.stringify(what);
  const key = unanswered.get(name) ?? crypto.randomUUID();
  unanswered.set(name, key);
  try {
    const answer = await call({ "Idempotency-Key": key });
    unanswered.delete(name);
    return answer;
  } catch (error) {
    if (isRefusal(error)) unanswered.delete(name);
    throw error;
  }
}

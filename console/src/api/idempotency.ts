import { useMemo } from "preact/hooks";

/** The key lasts while the body stays the same, so a second try after a broken connection does nothing twice. */
export function useIdempotencyKey(body: unknown) {
  return useMemo(() => ({ "Idempotency-Key": crypto.randomUUID() }), [JSON.stringify(body)]);
}

import { isLoopback } from "./token";

/** A call has been refused, or has had no answer, in which case its status is 0. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    message: string,
    readonly remedy: string,
  ) {
    super(message);
  }
}

interface ErrorBody {
  error?: { message: string; remedy: string };
  /** The templates' routes have only this. */
  message?: string;
}

export function refusal(status: number, body: unknown): ApiError {
  const { error, message } = (body ?? {}) as ErrorBody;
  return new ApiError(
    status,
    error?.message ?? message ?? `the server answered with status ${status}`,
    error?.remedy ?? "try again, or see `journalctl -u vgpuctl`",
  );
}

export function noAnswer(): ApiError {
  const remedy = isLoopback
    ? "check that `vgpuctl console` still runs, and any tunnel to it"
    : "check your connection, and `systemctl status vgpuctl` on the host";
  return new ApiError(0, "the server does not answer", remedy);
}

export function isUnauthorized(error: Error | null): boolean {
  return error instanceof ApiError && error.status === 401;
}

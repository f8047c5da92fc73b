import { useMutation } from "@tanstack/preact-query";
import { useState } from "preact/hooks";
import { api, documentOf } from "../api/client";
import { withIdempotencyKey } from "../api/idempotency";
import { refresh } from "../api/polling";
import type { PoolRequest } from "../api/types";
import { announce } from "../components/Announcer";
import { Dialog } from "../components/Dialog";
import { TextField } from "../components/Field";
import { describeTime } from "./describe";

export function ExtendDialog({ request, onClose }: { request: PoolRequest; onClose: () => void }) {
  const [duration, setDuration] = useState("1h");
  const body = { duration: duration.trim() };
  const path = { id: request.id };
  const extend = useMutation({
    mutationFn: () =>
      withIdempotencyKey([path, body], (header) =>
        documentOf(api.POST("/v1/requests/{id}/extend", { params: { path, header }, body })),
      ),
    onError: () => refresh("queue"),
    onSuccess(extended) {
      refresh("queue");
      announce(`Request ${request.id} is extended. ${describeTime(extended)}.`);
      onClose();
    },
  });
  return (
    <Dialog
      title={`Extend request ${request.id}`}
      action={{ label: "Extend", isReady: !extend.isPending, run: () => extend.mutate() }}
      error={extend.error}
      onClose={onClose}
    >
      <p>
        A hold can grow within the quota, if that delays no promised start.
        <small>{describeTime(request)}</small>
      </p>
      <TextField
        label="Longer by"
        hint="Such as 30m, 2h or 1d"
        required
        value={duration}
        onChange={setDuration}
      />
    </Dialog>
  );
}

import { useMutation } from "@tanstack/preact-query";
import { api, documentOf } from "../api/client";
import { refresh } from "../api/polling";
import type { PoolRequest } from "../api/types";
import { announce } from "../components/Announcer";
import { Dialog } from "../components/Dialog";
import { focusHeading } from "../components/Page";
import { describeDevices } from "./describe";

export function ReleaseDialog({ request, onClose }: { request: PoolRequest; onClose: () => void }) {
  const release = useMutation({
    mutationFn: () =>
      documentOf(api.POST("/v1/requests/{id}/release", { params: { path: { id: request.id } } })),
    onSuccess() {
      refresh("queue");
      announce(`Request ${request.id} is released.`);
      onClose();
      // The button that opened the dialog is about to go with its row.
      setTimeout(focusHeading);
    },
  });
  const action = {
    label: "Release",
    isDestructive: true,
    isReady: !release.isPending,
    run: () => release.mutate(),
  };
  return (
    <Dialog
      title={`Release request ${request.id}`}
      action={action}
      error={release.error}
      onClose={onClose}
    >
      <p class="inset">
        <strong>{describeDevices(request)}</strong>
        <small>
          for {request.owner}, in the pool {request.pool}
        </small>
      </p>
      <p>
        {request.state === "queued"
          ? "The request loses its place in the queue."
          : "The hold ends, and the pool may shut down any guest that has its devices."}{" "}
        This cannot be undone.
      </p>
    </Dialog>
  );
}

import { useMutation, useQuery } from "@tanstack/preact-query";
import { useEffect, useState } from "preact/hooks";
import { api, documentOf } from "../api/client";
import { withIdempotencyKey } from "../api/idempotency";
import { POLL, refresh } from "../api/polling";
import type { Caller, PoolRequest } from "../api/types";
import { announce } from "../components/Announcer";
import { Dialog } from "../components/Dialog";
import { ErrorNote, Note, ProblemNotes } from "../components/ProblemNote";
import { formatDuration, formatFromNow, formatTime, joinFacts } from "../format";
import { describeDevices } from "./describe";
import { bodyOf, DEFAULT_DURATION, EMPTY_FORM } from "./form";
import { RequestFields } from "./RequestFields";

const TYPING_PAUSE_MS = 300;

function describeStart({ state, estimated_start: start }: PoolRequest): string {
  if (state === "starting") return "It would start now";
  if (!start) return "It would wait, with no estimate yet";
  if (Date.parse(start) <= Date.now()) return "It would start in a moment";
  return `It would start ${formatFromNow(start)}, at ${formatTime(start)}`;
}

function mayEvict(request: PoolRequest): boolean {
  const lacksRight = request.problems.some((problem) => problem.code === "may-not-evict");
  return request.may_evict && request.state === "queued" && !request.start_at && !lacksRight;
}

function Preview({ request }: { request: PoolRequest }) {
  const isNow = request.state === "starting";
  const facts = joinFacts(
    `${describeDevices(request)} for ${formatDuration(request.duration_seconds)}`,
    `pool ${request.pool}`,
    !isNow && request.position != null && `place ${request.position}`,
    !isNow && request.estimated_start && (request.promised ? "promised" : "an estimate"),
  );
  return (
    <>
      <Note tone={isNow ? "good" : "waiting"} heading={describeStart(request)} message={facts} />
      {mayEvict(request) && (
        <Note
          tone="warning"
          heading="It may evict"
          message="To make room, it ends holds of a lower priority, and takes the room of such bookings."
        />
      )}
      <ProblemNotes problems={request.problems} />
    </>
  );
}

export function RequestDialog({ caller, onClose }: { caller: Caller; onClose: () => void }) {
  const [form, setForm] = useState({ ...EMPTY_FORM, duration: DEFAULT_DURATION });
  const [settledForm, setSettledForm] = useState(form);
  useEffect(() => {
    const timer = setTimeout(() => setSettledForm(form), TYPING_PAUSE_MS);
    return () => clearTimeout(timer);
  }, [form]);
  const body = bodyOf(form);
  const preview = useQuery({
    queryKey: ["preview", body],
    queryFn: () => documentOf(api.POST("/v1/requests/preview", { body })),
    enabled: form === settledForm,
    refetchInterval: POLL.cluster,
    gcTime: 0,
  });
  const create = useMutation({
    mutationFn: () =>
      withIdempotencyKey(body, (header) =>
        documentOf(api.POST("/v1/requests", { params: { header }, body })),
      ),
    onError: () => refresh("queue"),
    onSuccess(request) {
      refresh("queue");
      announce(`Request ${request.id} is ${request.state}.`);
      onClose();
    },
  });
  // A call that had no answer may have been stored, and the preview may then refuse its repetition.
  const isReady = (preview.isSuccess || create.isError) && !create.isPending;
  const change = (changed: typeof form) => {
    setForm(changed);
    create.reset();
  };
  const isDestructive = preview.isSuccess && mayEvict(preview.data);
  const label = isDestructive ? "Send, and evict" : "Send the request";
  const outcome = (
    <div class="stack tight" aria-live="polite">
      {preview.isPending && (
        <Note
          tone="neutral"
          heading="Checking"
          message="The daemon is working out when it would start."
        />
      )}
      {preview.isSuccess && <Preview request={preview.data} />}
      <ErrorNote error={preview.error} />
    </div>
  );
  return (
    <Dialog
      title="New request"
      action={{ label, isDestructive, isReady, run: () => create.mutate() }}
      outcome={outcome}
      error={create.error}
      onClose={onClose}
    >
      <RequestFields caller={caller} form={form} onChange={change} />
    </Dialog>
  );
}

import { useMutation, useQuery } from "@tanstack/preact-query";
import { useEffect } from "preact/hooks";
import { api, documentOf } from "../api/client";
import { POLL, refresh } from "../api/polling";
import type { JobOptions } from "../api/types";
import type { GpuTarget } from "./target";

/** Starts a partition job, and follows it to its end. */
export function usePartitionJob({ host, headers }: GpuTarget) {
  const start = useMutation({
    mutationFn: ({ properties, key }: { properties: JobOptions; key: string }) =>
      documentOf(
        api.PUT("/v1/jobs/GpuCreatePartition", {
          body: { properties },
          params: { header: { "Idempotency-Key": key } },
          headers,
        }),
      ),
  });
  const jobId = start.data?.properties.jobId ?? "";
  const progress = useQuery({
    queryKey: ["job", host, jobId],
    queryFn: () =>
      documentOf(api.GET("/v1/jobs/{jobId}", { params: { path: { jobId } }, headers })),
    enabled: start.isSuccess,
    refetchInterval: ({ state }) =>
      !state.data || state.data.properties.status === "InProgress" ? POLL.progress : false,
  });
  const job = progress.data ?? start.data;
  const status = job?.properties.status;
  useEffect(() => {
    if (status && status !== "InProgress") refresh("gpu", "fleet");
  }, [status]);
  return { start, job, status, error: start.error ?? progress.error };
}

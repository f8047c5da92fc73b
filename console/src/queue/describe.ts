// This module puts requests and templates into words.

import type { PoolRequest, Template } from "../api/types";
import type { Tone } from "../components/Icon";
import { formatCount, formatFromNow, formatTime, joinFacts } from "../format";

export function describeState(request: PoolRequest): { tone: Tone; label: string } {
  switch (request.state) {
    case "queued":
      return { tone: "waiting", label: request.start_at ? "booked" : "queued" };
    case "starting":
      return { tone: "info", label: "starting" };
    case "holding":
      return { tone: "good", label: "holding" };
    case "ending":
      return { tone: "warning", label: "ending" };
    case "overdue":
      return { tone: "bad", label: "overdue" };
    case "ended":
      return {
        tone: request.reason === "failed" ? "bad" : "neutral",
        label: request.reason ?? "ended",
      };
  }
}

export function describeDevices(request: PoolRequest): string {
  const least = request.memory_gb ? `at least ${request.memory_gb} GB` : "the largest type";
  const type = request.devices[0]?.type_name ?? request.type ?? least;
  return `${request.size} × ${type}${request.nodes > 1 ? ` on each of ${request.nodes} hosts` : ""}`;
}

function at(words: string, time?: string | null): string {
  return time ? `${words} ${formatTime(time)} (${formatFromNow(time)})` : "";
}

export function describeTime(request: PoolRequest): string {
  switch (request.state) {
    case "queued":
      return (
        at(request.promised ? "Promised for" : "Estimated for", request.estimated_start) ||
        "No estimate yet"
      );
    case "starting":
      return "Its devices are being created";
    case "holding":
      return at("Until", request.expires);
    case "ending":
      return at("Stops", request.stop_at);
    case "overdue":
      return "A guest still has a device";
    case "ended":
      return at("Ended", request.ended);
  }
}

export function describeTemplate(template: Template): string {
  return joinFacts(
    formatCount(template.numberOfGPUs, "device"),
    template.memoryPerGpu > 0 && `${template.memoryPerGpu} GB`,
    template.gpuShape,
    template.exitDuration,
    `priority ${template.priority}`,
    template.enableEviction && "may evict",
    template.enforceIdleTimeOut && `ends if idle for ${template.idleTimeOutDuration}`,
  );
}

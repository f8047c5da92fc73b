// An empty field is left out of the request, so that the template or the pool decides it.

import type { NewRequest } from "../api/types";

export const EMPTY_FORM = {
  template: "",
  pool: "",
  type: "",
  memory: "",
  size: "",
  nodes: "",
  duration: "",
  priority: "",
  startAt: "",
  guest: "",
};
export const DEFAULT_DURATION = "2h";

export type RequestForm = typeof EMPTY_FORM;

function text(value: string): string | undefined {
  return value.trim() || undefined;
}

function number(value: string): number | undefined {
  return value ? Number(value) : undefined;
}

/** The field has the browser's local time. The daemon gets to refuse one that is no date. */
function time(value: string): string | undefined {
  return Number.isNaN(Date.parse(value)) ? text(value) : new Date(value).toISOString();
}

export function bodyOf(form: RequestForm): NewRequest {
  return {
    template: text(form.template),
    pool: text(form.pool),
    type: text(form.type),
    memory_gb: number(form.memory),
    size: number(form.size),
    nodes: number(form.nodes),
    duration: text(form.duration),
    priority: text(form.priority),
    start_at: time(form.startAt),
    guest: text(form.guest),
  };
}

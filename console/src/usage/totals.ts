// This module adds up the rows of a usage report, by name and by step.

import type { UsageGrouping, UsageRow } from "../api/types";

export const MEASURES = { device_hours: "Device-hours", gb_hours: "GB-hours" };
export type Measure = keyof typeof MEASURES;

/** So many names have a colour of their own, and the rest share one. */
const MAX_SERIES = 5;

export interface Total extends Record<Measure, number> {
  meanLoad: number | null;
}

export interface NamedTotal extends Total {
  key: string;
  name: string;
  rows: UsageRow[];
}

export interface Series {
  name: string;
  values: number[];
}

export function totalOf(rows: UsageRow[]): Total {
  const sum = (figure: (row: UsageRow) => number) =>
    rows.reduce((total, row) => total + figure(row), 0);
  const measured = sum((row) => row.measured_seconds);
  const load = sum((row) => (row.mean_load_percent ?? 0) * row.measured_seconds);
  return {
    device_hours: sum((row) => row.device_hours),
    gb_hours: sum((row) => row.gb_hours),
    meanLoad: measured > 0 ? load / measured : null,
  };
}

function groupRows<Key>(rows: UsageRow[], keyOf: (row: UsageRow) => Key): Map<Key, UsageRow[]> {
  const groups = new Map<Key, UsageRow[]>();
  for (const row of rows) {
    const key = keyOf(row);
    const group = groups.get(key) ?? [];
    group.push(row);
    groups.set(key, group);
  }
  return groups;
}

/** The largest comes first. Two projects may have one name, and are told apart by their ids. */
export function totalsByName(rows: UsageRow[], by: UsageGrouping, measure: Measure): NamedTotal[] {
  const nameOf = (row?: UsageRow) =>
    by === "gpu" ? [row?.host, row?.gpu].join(" ") : (row?.[by] ?? `(no ${by})`);
  const groups = groupRows(rows, (row) => `${row.project_id ?? ""}/${nameOf(row)}`);
  const totals = [...groups].map(([key, group]) => ({
    key,
    name: nameOf(group[0]),
    rows: group,
    ...totalOf(group),
  }));
  return totals.sort((a, b) => b[measure] - a[measure]);
}

export function totalsByStep(rows: UsageRow[], starts: number[]): Total[] {
  // The browser may know other rules for the zone than the daemon does, so a row goes to the nearest step.
  const first = starts[0] ?? 0;
  const lastIndex = starts.length - 1;
  const meanStep = lastIndex > 0 ? ((starts[lastIndex] ?? 0) - first) / lastIndex : Infinity;
  const groups = groupRows(rows, (row) =>
    Math.min(Math.round((Date.parse(row.start ?? "") - first) / meanStep), lastIndex),
  );
  return starts.map((_, index) => totalOf(groups.get(index) ?? []));
}

export function seriesOf(totals: NamedTotal[], starts: number[], measure: Measure): Series[] {
  const groups: { name: string; rows: UsageRow[] }[] = totals.slice(0, MAX_SERIES);
  const rest = totals.slice(MAX_SERIES);
  if (rest.length > 0)
    groups.push({ name: `${rest.length} more`, rows: rest.flatMap(({ rows }) => rows) });
  return groups.map(({ name, rows }) => ({
    name,
    values: totalsByStep(rows, starts).map((total) => total[measure]),
  }));
}

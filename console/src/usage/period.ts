import { formatClock, formatDay } from "../format";

const HOUR_MS = 3_600_000;

export const PERIODS = {
  day: { label: "Last 24 hours", steps: 24, stepHours: 1, stepName: "hour" },
  week: { label: "Last 7 days", steps: 7, stepHours: 24, stepName: "day" },
  month: { label: "Last 30 days", steps: 30, stepHours: 24, stepName: "day" },
  quarter: { label: "Last 13 weeks", steps: 13, stepHours: 168, stepName: "week" },
};

export type PeriodName = keyof typeof PERIODS;
export type Period = (typeof PERIODS)[PeriodName];

/** Gives the time at which each step begins. The last ends with this hour, or with this day. */
export function stepStarts(period: Period): number[] {
  const end = new Date();
  if (period.stepHours === 1) {
    end.setMinutes(60, 0, 0);
  } else {
    end.setHours(24, 0, 0, 0);
  }
  return Array.from(
    { length: period.steps },
    (_, index) => end.getTime() - (period.steps - index) * period.stepHours * HOUR_MS,
  );
}

/** Summer time can move the beginning of a day's step into the day before, so its noon names it. */
export function stepLabel(period: Period, start: number): string {
  return period.stepHours === 1
    ? formatClock(new Date(start))
    : formatDay(new Date(start + 12 * HOUR_MS));
}

import { formatClock, formatDay } from "../format";

const HOUR_MS = 3_600_000;
const STEP_HOURS = { hour: 1, day: 24, week: 168 };

export const PERIOD_NAMES = {
  day: "Last 24 hours",
  week: "Last 7 days",
  month: "Last 30 days",
  quarter: "Last 13 weeks",
  thisMonth: "This month",
  lastMonth: "Last month",
  dates: "Between two dates",
};

export type PeriodName = keyof typeof PERIOD_NAMES;

/** The first and the last day of a period, as a date field has them. */
export interface Dates {
  first: string;
  last: string;
}

export interface Period {
  since: Date;
  until: Date;
  stepName: keyof typeof STEP_HOURS;
}

function midnight(day: Date, daysLater: number): Date {
  return new Date(day.getFullYear(), day.getMonth(), day.getDate() + daysLater);
}

export function dateText(day: Date): string {
  const twoDigits = (number: number) => String(number).padStart(2, "0");
  return `${day.getFullYear()}-${twoDigits(day.getMonth() + 1)}-${twoDigits(day.getDate())}`;
}

export function areValid({ first, last }: Dates): boolean {
  return first >= "2000" && first <= last && last.length === first.length;
}

/** A period begins and ends on the hour, or at midnight, in the browser's zone. */
export function periodOf(name: PeriodName, dates: Dates): Period {
  const now = new Date();
  const days = (since: Date, until: Date): Period => {
    const isLong = until.getTime() - since.getTime() > 70 * STEP_HOURS.day * HOUR_MS;
    return { since, until, stepName: isLong ? "week" : "day" };
  };
  const lastDays = (count: number) => days(midnight(now, 1 - count), midnight(now, 1));
  const monthStart = (later: number) => new Date(now.getFullYear(), now.getMonth() + later);
  switch (name) {
    case "day": {
      const intoHour = (now.getMinutes() * 60 + now.getSeconds()) * 1000 + now.getMilliseconds();
      const until = now.getTime() - intoHour + HOUR_MS;
      return { since: new Date(until - 24 * HOUR_MS), until: new Date(until), stepName: "hour" };
    }
    case "week":
      return lastDays(7);
    case "month":
      return lastDays(30);
    case "quarter":
      return lastDays(91);
    case "thisMonth":
      return days(monthStart(0), monthStart(1));
    case "lastMonth":
      return days(monthStart(-1), monthStart(0));
    case "dates":
      return days(new Date(`${dates.first}T00:00`), midnight(new Date(`${dates.last}T00:00`), 1));
  }
}

export function stepParameter(period: Period): string {
  return `${STEP_HOURS[period.stepName]}h`;
}

/** Gives the time at which each step begins. Days and weeks follow the calendar, as the daemon's do. */
export function stepStarts({ since, until, stepName }: Period): number[] {
  const startOf = (index: number) => {
    const hours = index * STEP_HOURS[stepName];
    return stepName === "hour"
      ? since.getTime() + hours * HOUR_MS
      : midnight(since, hours / STEP_HOURS.day).getTime();
  };
  const starts: number[] = [];
  while (startOf(starts.length) < until.getTime()) starts.push(startOf(starts.length));
  return starts;
}

export function stepLabel(period: Period, start: number): string {
  return period.stepName === "hour" ? formatClock(new Date(start)) : formatDay(new Date(start));
}

export function describeDates({ since, until }: Period): string {
  return `${dateText(since)}-to-${dateText(new Date(until.getTime() - 1))}`;
}

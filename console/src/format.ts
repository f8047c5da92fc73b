const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const CLOCK = new Intl.DateTimeFormat("en-GB", { hour: "2-digit", minute: "2-digit" });
const DAY = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });

export function formatNumber(value: number): string {
  return value > 0 && value < 0.05 ? "<0.1" : NUMBER.format(value);
}

export function formatCount(count: number, noun: string): string {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatMemory(mib: number): string {
  return `${formatNumber(mib / 1024)} GB`;
}

export function formatDuration(seconds: number): string {
  if (seconds < 60) return `${Math.max(0, Math.round(seconds))} s`;
  const minutes = Math.round(seconds / 60);
  const parts = [
    { amount: Math.floor(minutes / 1440), unit: "d" },
    { amount: Math.floor(minutes / 60) % 24, unit: "h" },
    { amount: minutes % 60, unit: "min" },
  ];
  return parts
    .filter((part) => part.amount > 0)
    .slice(0, 2)
    .map((part) => `${part.amount} ${part.unit}`)
    .join(" ");
}

export function formatClock(time: Date): string {
  return CLOCK.format(time);
}

export function formatDay(time: Date): string {
  return DAY.format(time);
}

/** The time is in the browser's zone, and has its day unless that is today. */
export function formatTime(time: string | number): string {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? formatClock(date) : `${formatDay(date)}, ${formatClock(date)}`;
}

export function formatFromNow(time: string): string {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  return seconds < 0 ? `${formatDuration(-seconds)} ago` : `in ${formatDuration(seconds)}`;
}

/** Joins the facts that are known. */
export function joinFacts(...facts: (string | false | null | undefined)[]): string {
  return facts.filter(Boolean).join(" · ");
}

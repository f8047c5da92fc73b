import { scaleTime } from "d3-scale";
import { useState } from "preact/hooks";
import type { PoolRequest } from "../api/types";
import { SelectField } from "../components/Field";
import { Paged } from "../components/Paged";
import { useWidth } from "../components/width";
import { formatClock, formatDay, formatTime } from "../format";

const HOUR_MS = 3_600_000;
const PIXELS_PER_TICK = 130;
/** Each value is the most hours that the timeline shows. */
const RANGES = [
  { value: "12", label: "Next 12 hours" },
  { value: "72", label: "Next 3 days" },
  { value: "336", label: "Next 2 weeks" },
  { value: "Infinity", label: "Everything" },
];

interface Span {
  kind: "hold" | "overdue" | "promised" | "estimated";
  start: number;
  end: number;
}

function spanOf(request: PoolRequest, now: number): Span | undefined {
  const length = request.duration_seconds * 1000;
  if (request.state === "queued") {
    if (!request.estimated_start) return undefined;
    const start = Date.parse(request.estimated_start);
    return { kind: request.promised ? "promised" : "estimated", start, end: start + length };
  }
  const start = request.started ? Date.parse(request.started) : now;
  if (request.state === "overdue") return { kind: "overdue", start, end: now };
  const end = request.stop_at ?? request.expires;
  return { kind: "hold", start, end: end ? Date.parse(end) : start + length };
}

function tickLabel(tick: Date): string {
  return tick.getHours() === 0 && tick.getMinutes() === 0 ? formatDay(tick) : formatClock(tick);
}

function TimelineRows({
  requests,
  now,
  hours,
}: {
  requests: PoolRequest[];
  now: number;
  hours: number;
}) {
  const { ref, width } = useWidth();
  const rows = requests.map((request) => ({ request, span: spanOf(request, now) }));
  const isInRange = (span?: Span): span is Span =>
    span !== undefined && span.start < now + hours * HOUR_MS;
  const ends = rows.map(({ span }) => (isInRange(span) ? span.end - now : 0));
  const ahead = Math.min(hours * HOUR_MS, Math.max(HOUR_MS, ...ends));
  const x = scaleTime([now - ahead * 0.08, now + ahead * 1.02], [0, 100]).clamp(true);
  const isClearOfEdges = (tick: Date) =>
    ((x(tick) - x(now)) * width) / 100 > 44 && ((100 - x(tick)) * width) / 100 > 20;
  const ticks = x.ticks(Math.max(3, width / PIXELS_PER_TICK)).filter(isClearOfEdges);
  return (
    <div class="timeline">
      <div class="timeline-axis" ref={ref} aria-hidden="true">
        <span class="now" style={{ left: `${x(now)}%` }}>
          Now
        </span>
        {ticks.map((tick) => (
          <span key={tick.getTime()} style={{ left: `${x(tick)}%` }}>
            {tickLabel(tick)}
          </span>
        ))}
      </div>
      <ol>
        {rows.map(({ request, span }) => {
          const noBar = span ? `Later, from ${formatTime(span.start)}` : "No estimate yet";
          const words =
            span && `${span.kind}, ${formatTime(span.start)} to ${formatTime(span.end)}`;
          return (
            <li key={request.id}>
              <span class="timeline-name">
                <strong>{request.id}</strong> {request.owner}
              </span>
              <div class="track">
                {ticks.map((tick) => (
                  <i key={tick.getTime()} style={{ left: `${x(tick)}%` }} />
                ))}
                <i class="now" style={{ left: `${x(now)}%` }} />
                {isInRange(span) ? (
                  <span
                    class={`bar ${span.kind}`}
                    role="img"
                    aria-label={words}
                    title={words}
                    style={{ left: `${x(span.start)}%`, width: `${x(span.end) - x(span.start)}%` }}
                  />
                ) : (
                  <small>{noBar}</small>
                )}
              </div>
            </li>
          );
        })}
      </ol>
    </div>
  );
}

export function Timeline({ requests, now }: { requests: PoolRequest[]; now: number }) {
  const [range, setRange] = useState("72");
  return (
    <>
      <div class="controls">
        <SelectField label="Range" value={range} onChange={setRange} choices={RANGES} />
      </div>
      <Paged items={requests} size={15} what="bars">
        {(shown) => <TimelineRows requests={shown} now={now} hours={Number(range)} />}
      </Paged>
      <ul class="legend">
        <li>
          <span class="swatch hold" />
          Hold
        </li>
        <li>
          <span class="swatch promised" />
          Promised start
        </li>
        <li>
          <span class="swatch estimated" />
          Estimated start
        </li>
        {requests.some((request) => request.state === "overdue") && (
          <li>
            <span class="swatch overdue" />
            Overdue
          </li>
        )}
      </ul>
    </>
  );
}

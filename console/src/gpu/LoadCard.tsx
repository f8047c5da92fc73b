import { scaleLinear } from "d3-scale";
import { useEffect, useState } from "preact/hooks";
import type { GpuMap } from "../api/types";
import { Card } from "../components/Card";
import { Empty } from "../components/Empty";

const KEPT_MS = 5 * 60_000;

interface Reading {
  time: number;
  percent: number;
}

/** The API has only the present load, so the line is of what this page has read. */
export function LoadCard({ map, readAt }: { map?: GpuMap; readAt: number }) {
  const percent = map?.load_percent;
  const [readings, setReadings] = useState<Reading[]>([]);
  useEffect(() => {
    if (percent == null) return;
    setReadings((earlier) => [
      ...earlier.filter(({ time }) => time > readAt - KEPT_MS),
      { time: readAt, percent },
    ]);
  }, [percent, readAt]);
  if (percent == null) {
    return (
      <Card title="Load">
        <Empty title="There is no reading">
          {map && "The driver gives none in MIG mode, or for a GPU that is passed through."}
        </Empty>
      </Card>
    );
  }
  const x = scaleLinear([readings[0]?.time ?? readAt, readAt], [0, 100]);
  const points = readings.map((reading) => `${x(reading.time)},${100 - reading.percent}`);
  const line = readings.length > 1 ? points.join(" ") : `0,${100 - percent} 100,${100 - percent}`;
  return (
    <Card title="Load" aside={<span class="figure">{percent}%</span>}>
      <svg class="sparkline" viewBox="0 0 100 100" preserveAspectRatio="none" aria-hidden="true">
        <polygon points={`0,100 ${line} 100,100`} />
        <polyline points={line} />
      </svg>
      <small>From 0 to 100%, while this page has been open, for up to 5 minutes</small>
    </Card>
  );
}

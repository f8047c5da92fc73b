import { scaleBand, scaleLinear } from "d3-scale";
import { useWidth } from "../components/width";
import { formatNumber } from "../format";
import type { Series } from "./totals";

const MARGIN = { top: 10, right: 16, bottom: 24, left: 46 };
const PIXELS_PER_LABEL = 70;

interface BarChartProps {
  description: string;
  labels: string[];
  series: Series[];
  height: number;
  /** The axis then goes from 0 to 100. */
  isPercent?: boolean;
}

/** Stacks the series in their order, which is also that of the legend. */
export function BarChart({ description, labels, series, height, isPercent }: BarChartProps) {
  const { ref, width } = useWidth();
  const below = (count: number, step: number) =>
    series.slice(0, count).reduce((sum, { values }) => sum + (values[step] ?? 0), 0);
  const highest = isPercent
    ? 100
    : Math.max(1, ...labels.map((_, step) => below(series.length, step)));
  const right = Math.max(MARGIN.left, width - MARGIN.right);
  const x = scaleBand(labels.keys(), [MARGIN.left, right]).padding(0.25);
  const y = scaleLinear([0, highest], [height - MARGIN.bottom, MARGIN.top]).nice(4);
  const labelEvery = Math.ceil(PIXELS_PER_LABEL / Math.max(1, x.step()));
  const unit = isPercent ? "%" : "";
  return (
    <div ref={ref} class={isPercent ? "chart percent" : "chart"}>
      <svg width="100%" height={height} role="img" aria-label={description}>
        {y.ticks(isPercent ? 2 : 4).map((tick) => (
          <g key={tick} transform={`translate(0 ${y(tick)})`}>
            <line x1={MARGIN.left} x2={right} />
            <text x={MARGIN.left - 8} dy="0.32em" text-anchor="end">
              {y.tickFormat(4, highest < 1000 ? "~f" : "~s")(tick)}
              {unit}
            </text>
          </g>
        ))}
        {labels.map((label, step) => (
          <g key={step} transform={`translate(${x(step) ?? 0} 0)`}>
            {series.map(({ name, values }, index) => {
              const top = y(below(index + 1, step));
              return (
                <rect
                  key={index}
                  class={`series-${index}`}
                  y={top}
                  width={x.bandwidth()}
                  height={y(below(index, step)) - top}
                >
                  <title>{`${label}, ${name}: ${formatNumber(values[step] ?? 0)}${unit}`}</title>
                </rect>
              );
            })}
            {(labels.length - 1 - step) % labelEvery === 0 && (
              <text x={x.bandwidth() / 2} y={height - 6} text-anchor="middle">
                {label}
              </text>
            )}
          </g>
        ))}
      </svg>
    </div>
  );
}

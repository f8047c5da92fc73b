import type { UsageGrouping, UsageRow } from "../api/types";
import { Card } from "../components/Card";
import { Empty } from "../components/Empty";
import { Meter } from "../components/Meter";
import { Paged } from "../components/Paged";
import { Stats } from "../components/Stats";
import { Table, type Column } from "../components/Table";
import { formatNumber } from "../format";
import { BarChart } from "./BarChart";
import { stepLabel, type Period } from "./period";
import {
  MEASURES,
  seriesOf,
  totalOf,
  totalsByName,
  totalsByStep,
  type Measure,
  type NamedTotal,
} from "./totals";

export const GROUPINGS: Record<UsageGrouping, string> = {
  user: "User",
  project: "Project",
  pool: "Pool",
  host: "Host",
  gpu: "GPU",
};

interface UsageViewProps {
  rows: UsageRow[];
  starts: number[];
  period: Period;
  by: UsageGrouping;
  measure: Measure;
}

function formatLoad(percent: number | null): string {
  return percent === null ? "No reading" : `${Math.round(percent)}%`;
}

export function UsageView({ rows, starts, period, by, measure }: UsageViewProps) {
  if (rows.length === 0)
    return (
      <div class="card">
        <Empty title="No usage in this period">
          A device counts while a request, a partition, a share or a guest has it.
        </Empty>
      </div>
    );
  const all = totalOf(rows);
  const totals = totalsByName(rows, by, measure);
  const series = seriesOf(totals, starts, measure);
  const labels = starts.map((start) => stepLabel(period, start));
  const loads = totalsByStep(rows, starts).map((total) => total.meanLoad ?? 0);
  const title = `${MEASURES[measure]} by ${period.stepName}`;
  const loadTitle = `Mean load by ${period.stepName}`;
  const columns: Column<NamedTotal>[] = [
    { title: GROUPINGS[by], cell: (total) => <strong>{total.name}</strong> },
    {
      title: "Part of all",
      cell: (total) => (
        <>
          {Math.round((100 * total[measure]) / all[measure]) || 0}%
          <Meter value={total[measure]} total={all[measure]} />
        </>
      ),
    },
    {
      title: MEASURES.device_hours,
      align: "end",
      cell: (total) => formatNumber(total.device_hours),
    },
    { title: MEASURES.gb_hours, align: "end", cell: (total) => formatNumber(total.gb_hours) },
    { title: "Mean load", align: "end", cell: (total) => formatLoad(total.meanLoad) },
  ];
  return (
    <>
      <Stats
        stats={[
          {
            label: MEASURES.device_hours,
            value: formatNumber(all.device_hours),
            detail: "devices × time held",
          },
          {
            label: MEASURES.gb_hours,
            value: formatNumber(all.gb_hours),
            detail: "memory × time held",
          },
          { label: "Mean load", value: formatLoad(all.meanLoad), detail: "where it was measured" },
          {
            label: `${GROUPINGS[by]}s`,
            value: formatNumber(totals.length),
            detail: "with any usage",
          },
        ]}
      />
      <Card title={title}>
        <BarChart
          description={`${title}. The totals are in the table below.`}
          labels={labels}
          series={series}
          height={240}
        />
        <ul class="legend">
          {series.map(({ name }, index) => (
            <li key={index}>
              <span class={`swatch series-${index}`} />
              {name}
            </li>
          ))}
        </ul>
      </Card>
      {all.meanLoad !== null && (
        <Card title={loadTitle}>
          <BarChart
            description={loadTitle}
            labels={labels}
            series={[{ name: "mean load", values: loads }]}
            height={130}
            isPercent
          />
        </Card>
      )}
      <Card title="Totals">
        <Paged items={totals} size={20} what="rows">
          {(shown) => <Table columns={columns} rows={shown} keyOf={(total) => total.key} />}
        </Paged>
      </Card>
    </>
  );
}

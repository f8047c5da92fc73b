import { useMutation, useQuery } from "@tanstack/preact-query";
import { useState } from "preact/hooks";
import { api, documentOf } from "../api/client";
import { POLL } from "../api/polling";
import type { Caller, Usage, UsageGrouping } from "../api/types";
import { SelectField, type Choice } from "../components/Field";
import { Page } from "../components/Page";
import { ErrorNote, ProblemNotes } from "../components/ProblemNote";
import { QueryView } from "../components/QueryView";
import { PERIODS, stepStarts, type PeriodName } from "./period";
import { MEASURES, type Measure } from "./totals";
import { GROUPINGS, UsageView } from "./UsageView";

const PERIOD_CHOICES = Object.entries(PERIODS).map(([value, { label }]) => ({
  value: value as PeriodName,
  label,
}));

function labelled<T extends string>(labels: Record<T, string>): Choice<T>[] {
  return Object.entries<string>(labels).map(([value, label]) => ({ value: value as T, label }));
}

/** A plain link would not carry the token. */
function saveFile(name: string, content: Blob) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(content);
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function UsagePage({ caller }: { caller: Caller }) {
  const [periodName, setPeriodName] = useState<PeriodName>("month");
  const [by, setBy] = useState<UsageGrouping>("user");
  const [measure, setMeasure] = useState<Measure>("device_hours");
  const [scope, setScope] = useState(caller.cluster ? "cluster" : "host");
  const period = PERIODS[periodName];
  const step = `${period.stepHours}h`;
  const parametersOf = (starts: number[]) => ({
    since: new Date(starts[0] ?? 0).toISOString(),
    by: by === "gpu" ? "host,gpu" : by,
    cluster: scope === "cluster",
  });
  const query = useQuery({
    queryKey: ["usage", periodName, by, scope],
    async queryFn() {
      const starts = stepStarts(period);
      const report = await documentOf(
        api.GET("/v1/usage", { params: { query: { ...parametersOf(starts), step } } }),
      );
      return { starts, report: report as Usage };
    },
    // Every host answers a query of the cluster.
    refetchInterval: scope === "cluster" ? POLL.slow : POLL.fleet,
  });
  const download = useMutation({
    async mutationFn(hasSteps: boolean) {
      const parameters = {
        ...parametersOf(stepStarts(period)),
        step: hasSteps ? step : undefined,
        format: "csv" as const,
      };
      const csv = await documentOf(
        api.GET("/v1/usage", { params: { query: parameters }, parseAs: "blob" }),
      );
      saveFile(`usage-by-${by}${hasSteps ? `-and-${period.stepName}` : ""}.csv`, csv);
    },
  });
  const actions = (
    <>
      <button onClick={() => download.mutate(false)}>CSV of totals</button>
      <button onClick={() => download.mutate(true)}>CSV by {period.stepName}</button>
    </>
  );
  return (
    <Page
      title="Usage"
      subtitle={
        caller.reader
          ? "Who has held what, and for how long"
          : "What you have held, and for how long"
      }
      actions={actions}
    >
      <div class="controls">
        <SelectField
          label="Period"
          value={periodName}
          onChange={setPeriodName}
          choices={PERIOD_CHOICES}
        />
        <SelectField label="Group by" value={by} onChange={setBy} choices={labelled(GROUPINGS)} />
        <SelectField
          label="Measure"
          value={measure}
          onChange={setMeasure}
          choices={labelled(MEASURES)}
        />
        {caller.cluster && (
          <SelectField
            label="Hosts"
            value={scope}
            onChange={setScope}
            choices={labelled({ cluster: `All of ${caller.cluster}`, host: `Only ${caller.host}` })}
          />
        )}
      </div>
      <ErrorNote error={download.error} heading="Could not download the CSV." />
      <QueryView query={query} what="the usage">
        {({ starts, report }) => (
          <>
            <ProblemNotes problems={report.problems} />
            <UsageView
              rows={report.rows}
              starts={starts}
              period={period}
              by={by}
              measure={measure}
            />
          </>
        )}
      </QueryView>
    </Page>
  );
}

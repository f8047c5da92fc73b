import { useMutation, useQuery } from "@tanstack/preact-query";
import { useState } from "preact/hooks";
import { api, documentOf } from "../api/client";
import { POLL } from "../api/polling";
import type { Caller, Usage, UsageGrouping } from "../api/types";
import { SelectField, TextField, type Choice } from "../components/Field";
import { Page } from "../components/Page";
import { ErrorNote, Note, ProblemNotes } from "../components/ProblemNote";
import { QueryView } from "../components/QueryView";
import {
  areValid,
  dateText,
  describeDates,
  PERIOD_NAMES,
  periodOf,
  stepParameter,
  stepStarts,
  type Period,
  type PeriodName,
} from "./period";
import { MEASURES, type Measure } from "./totals";
import { GROUPINGS, UsageView } from "./UsageView";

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

/** The daemon refuses a zone that is a bare offset, or newer than itself. Each day then has 24 hours. */
async function inBrowserZone<Answer extends { response: Response }>(
  ask: (zone?: string) => Promise<Answer>,
): Promise<Answer> {
  const answer = await ask(Intl.DateTimeFormat().resolvedOptions().timeZone);
  return answer.response.status === 422 ? ask() : answer;
}

export function UsagePage({ caller }: { caller: Caller }) {
  const [periodName, setPeriodName] = useState<PeriodName>("month");
  const [by, setBy] = useState<UsageGrouping>("user");
  const [measure, setMeasure] = useState<Measure>("device_hours");
  const [scope, setScope] = useState(caller.cluster ? "cluster" : "host");
  const [dates, setDates] = useState({ first: dateText(new Date()), last: dateText(new Date()) });
  const hasPeriod = periodName !== "dates" || areValid(dates);
  const parametersOf = (period: Period) => ({
    since: period.since.toISOString(),
    until: period.until.toISOString(),
    by: by === "gpu" ? "host,gpu" : by,
    cluster: scope === "cluster",
  });
  const query = useQuery({
    queryKey: ["usage", periodName, dates, by, scope],
    async queryFn() {
      const period = periodOf(periodName, dates);
      const parameters = { ...parametersOf(period), step: stepParameter(period) };
      const report = await documentOf(
        inBrowserZone((time_zone) =>
          api.GET("/v1/usage", { params: { query: { ...parameters, time_zone } } }),
        ),
      );
      return { period, report: report as Usage };
    },
    enabled: hasPeriod,
    // Every host answers a query of the cluster.
    refetchInterval: scope === "cluster" ? POLL.slow : POLL.fleet,
  });
  const download = useMutation({
    async mutationFn(hasSteps: boolean) {
      const period = periodOf(periodName, dates);
      const parameters = {
        ...parametersOf(period),
        step: hasSteps ? stepParameter(period) : undefined,
        format: "csv" as const,
      };
      const csv = await documentOf(
        inBrowserZone((time_zone) =>
          api.GET("/v1/usage", {
            params: { query: { ...parameters, time_zone } },
            parseAs: "blob",
          }),
        ),
      );
      const steps = hasSteps ? `-and-${period.stepName}` : "";
      saveFile(`usage-${describeDates(period)}-by-${by}${steps}.csv`, csv);
    },
  });
  const actions = hasPeriod && (
    <>
      <button onClick={() => download.mutate(false)}>CSV of totals</button>
      <button onClick={() => download.mutate(true)}>
        CSV by {periodOf(periodName, dates).stepName}
      </button>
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
          choices={labelled(PERIOD_NAMES)}
        />
        {periodName === "dates" && (
          <>
            <TextField
              label="First day"
              type="date"
              value={dates.first}
              onChange={(first) => setDates({ ...dates, first })}
            />
            <TextField
              label="Last day"
              type="date"
              value={dates.last}
              onChange={(last) => setDates({ ...dates, last })}
            />
          </>
        )}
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
      {!hasPeriod && (
        <Note tone="info" message="Choose a first day, and a last day that is not before it." />
      )}
      {hasPeriod && (
        <QueryView query={query} what="the usage">
          {({ period, report }) => (
            <>
              <ProblemNotes problems={report.problems} />
              <UsageView
                rows={report.rows}
                starts={stepStarts(period)}
                period={period}
                by={by}
                measure={measure}
              />
            </>
          )}
        </QueryView>
      )}
    </Page>
  );
}

import { useQuery } from "@tanstack/preact-query";
import { api, documentOf } from "../api/client";
import { Badge } from "../components/Badge";
import { Card } from "../components/Card";
import { Empty } from "../components/Empty";
import { Paged } from "../components/Paged";
import { ProblemNotes } from "../components/ProblemNote";
import { QueryView } from "../components/QueryView";
import { formatCount, formatTime } from "../format";
import { queryOptionsOf, type GpuTarget } from "./target";

const MAX_ENTRIES = 50;

function Changes({ changes }: { changes: string[] }) {
  const list = (
    <ul class="mono muted">
      {changes.map((change, index) => (
        <li key={index}>{change}</li>
      ))}
    </ul>
  );
  if (changes.length <= 2) return list;
  return (
    <details>
      <summary>{formatCount(changes.length, "change")}</summary>
      {list}
    </details>
  );
}

export function HistoryCard({ target, isQuiet }: { target: GpuTarget; isQuiet: boolean }) {
  const params = { query: { gpu: target.address, limit: MAX_ENTRIES } };
  const query = useQuery({
    ...queryOptionsOf(target, "history"),
    queryFn: () => documentOf(api.GET("/v1/history", { params, headers: target.headers })),
  });
  return (
    <Card title="History">
      <QueryView query={query} what="the history" isQuiet={isQuiet}>
        {({ value }) =>
          value.length === 0 ? (
            <Empty title="Nothing has changed this GPU yet" />
          ) : (
            <Paged items={value} size={10} what="entries">
              {(entries) => (
                <ol class="history">
                  {entries.map((entry) => (
                    <li key={entry.id}>
                      <time class="muted" dateTime={entry.time}>
                        {formatTime(entry.time)}
                      </time>
                      <div class="stack tight">
                        <p>
                          <strong>{entry.why}</strong> by {entry.who}
                          {entry.cause && `: ${entry.cause}`}{" "}
                          {entry.outcome !== "done" && (
                            <Badge tone={entry.outcome === "failed" ? "bad" : "waiting"}>
                              {entry.outcome}
                            </Badge>
                          )}
                        </p>
                        <Changes changes={entry.changes} />
                        <ProblemNotes problems={entry.problems} />
                      </div>
                    </li>
                  ))}
                </ol>
              )}
            </Paged>
          )
        }
      </QueryView>
    </Card>
  );
}

import { Card } from "../components/Card";
import { Paged } from "../components/Paged";
import { Note } from "../components/ProblemNote";
import { gpuLink } from "../route";
import type { Concern } from "./attention";

function Subject({ concern: { host, gpu } }: { concern: Concern }) {
  if (host && gpu)
    return (
      <a href={gpuLink(host, gpu)}>
        {host} · {gpu}
      </a>
    );
  return <>{host ?? "The cluster"}</>;
}

export function AttentionCard({ concerns }: { concerns: Concern[] }) {
  return (
    <Card title="Needs attention">
      {concerns.length === 0 && <Note tone="good" message="Nothing needs attention." />}
      <Paged items={concerns} size={5} what="problems">
        {(shown) => (
          <ul class="stack tight">
            {shown.map((concern, index) => (
              <li key={index}>
                <Note {...concern} heading={<Subject concern={concern} />} />
              </li>
            ))}
          </ul>
        )}
      </Paged>
    </Card>
  );
}

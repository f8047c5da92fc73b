export interface Stat {
  label: string;
  value: string;
  detail: string;
}

export function Stats({ stats }: { stats: Stat[] }) {
  return (
    <dl class="stats">
      {stats.map((stat) => (
        <div key={stat.label}>
          <dt>{stat.label}</dt>
          <dd class="figure">{stat.value}</dd>
          <dd class="muted">{stat.detail}</dd>
        </div>
      ))}
    </dl>
  );
}

import type { GpuMap } from "../api/types";
import { Empty } from "../components/Empty";

export function SliceMap({ map }: { map: GpuMap }) {
  if (map.cells.length === 0)
    return <Empty title="There is no map">The driver does not say enough about this GPU.</Empty>;
  return (
    <ol class="slices">
      {map.cells.map((cell) => (
        <li
          key={cell.start}
          class={cell.use ?? "room"}
          style={{ width: `calc(${(100 * cell.size) / map.total}% - 4px)` }}
        >
          <strong>{cell.label}</strong>
          <span>{cell.users}</span>
          {(cell.use === "held" || cell.use === "claimed") && <small>{cell.use}</small>}
        </li>
      ))}
    </ol>
  );
}

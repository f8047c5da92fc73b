/** The bar only repeats a figure that stands beside it. */
export function Meter({ value, total }: { value: number; total: number }) {
  const percent = total > 0 ? Math.min(100, (100 * value) / total) : 0;
  return (
    <span class="meter" aria-hidden="true">
      <span style={{ width: `${percent}%` }} />
    </span>
  );
}

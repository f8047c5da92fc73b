const CIRCLE = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5";

/** Each tone has a shape of its own, so that colour never speaks alone. */
const PATHS = {
  good: `${CIRCLE}M5.3 8.2l1.9 1.9 3.5-3.9`,
  warning: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.01",
  bad: "M5.4 1.75h5.2l3.65 3.65v5.2l-3.65 3.65H5.4L1.75 10.6V5.4zM6 6l4 4M10 6l-4 4",
  info: `${CIRCLE}M8 7.5V11M8 5v.01`,
  waiting: `${CIRCLE}M8 4.5V8l2.3 1.5`,
  neutral: `${CIRCLE}M5.5 8h5`,
};

export type Tone = keyof typeof PATHS;

export function Icon({ tone }: { tone: Tone }) {
  return (
    <svg class="icon" viewBox="0 0 16 16" aria-hidden="true">
      <path d={PATHS[tone]} />
    </svg>
  );
}

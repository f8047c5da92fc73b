import type { ComponentChildren } from "preact";
import { ApiError } from "../api/error";
import type { Problem } from "../api/types";
import { Icon, type Tone } from "./Icon";

export const PROBLEM_TONES: Record<Problem["kind"], Tone> = {
  failed: "bad",
  invalid: "bad",
  blocked: "warning",
  difference: "warning",
  warning: "warning",
};

/** The daemon's messages put commands between backticks. */
export function Prose({ text }: { text: string }) {
  const parts = text.split(/`([^`]+)`/);
  return <>{parts.map((part, index) => (index % 2 ? <code key={index}>{part}</code> : part))}</>;
}

interface NoteProps {
  tone: Tone;
  heading?: ComponentChildren;
  message: string;
  remedy?: string;
}

export function Note({ tone, heading, message, remedy }: NoteProps) {
  return (
    <div class={`note ${tone}`}>
      <Icon tone={tone} />
      <div>
        {heading && <p class="note-heading">{heading}</p>}
        <p>
          <Prose text={message} />
        </p>
        {remedy && (
          <p class="remedy">
            <strong>Remedy:</strong> <Prose text={remedy} />
          </p>
        )}
      </div>
    </div>
  );
}

export function ProblemNotes({ problems }: { problems: Problem[] }) {
  return (
    <>
      {problems.map((problem, index) => (
        <Note
          key={index}
          tone={PROBLEM_TONES[problem.kind]}
          message={problem.message}
          remedy={problem.remedy}
        />
      ))}
    </>
  );
}

interface ErrorNoteProps {
  error: Error | null;
  heading?: string;
  tone?: Tone;
}

export function ErrorNote({ error, heading, tone = "bad" }: ErrorNoteProps) {
  if (!error) return null;
  const remedy = error instanceof ApiError ? error.remedy : "load the page again";
  return (
    <div role="alert">
      <Note tone={tone} heading={heading} message={error.message} remedy={remedy} />
    </div>
  );
}

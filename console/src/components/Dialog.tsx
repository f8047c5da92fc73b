import type { ComponentChildren } from "preact";
import { useId, useLayoutEffect, useRef } from "preact/hooks";
import { Form, SubmitButton } from "./Form";
import { focusHeading } from "./Page";
import { ErrorNote } from "./ProblemNote";

export interface DialogAction {
  label: string;
  isReady: boolean;
  isDestructive?: boolean;
  run: () => void;
}

interface DialogProps {
  title: string;
  /** Without one, the dialog can only be closed. */
  action?: DialogAction;
  /** Like the error, this stays in view beside the buttons. */
  outcome?: ComponentChildren;
  error?: Error | null;
  onClose: () => void;
  children: ComponentChildren;
}

/** The browser's own modal dialog keeps the focus inside, closes on Escape, and gives the focus back. */
export function Dialog({ title, action, outcome, error = null, onClose, children }: DialogProps) {
  const ref = useRef<HTMLDialogElement>(null);
  const closeButton = useRef<HTMLButtonElement>(null);
  const titleId = useId();
  useLayoutEffect(() => {
    const dialog = ref.current;
    const opener = document.activeElement;
    dialog?.showModal();
    return () => {
      dialog?.close();
      if (!opener?.isConnected) focusHeading();
    };
  }, []);
  // A second press of Enter must not confirm a step that has only just appeared.
  useLayoutEffect(() => {
    if (!action || action.isDestructive) closeButton.current?.focus();
  }, [action?.label]);
  return (
    <dialog ref={ref} aria-labelledby={titleId} onClose={onClose}>
      <Form isReady={action?.isReady ?? false} onSubmit={() => action?.run()}>
        <h2 id={titleId}>{title}</h2>
        {children}
        <div class="dialog-foot stack tight">
          {outcome}
          <ErrorNote error={error} />
          <div class="actions">
            <button ref={closeButton} type="button" onClick={onClose}>
              {action ? "Cancel" : "Close"}
            </button>
            {action && (
              <SubmitButton isDestructive={action.isDestructive}>{action.label}</SubmitButton>
            )}
          </div>
        </div>
      </Form>
    </dialog>
  );
}
